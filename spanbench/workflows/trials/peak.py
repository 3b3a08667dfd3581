"""`--find-peak`: searches for the highest Server rate that is VALID under the latency bound.

LoadGen's own search is not used. It judges by the percentile alone, gives up if its first rate
fails, and never ends if no rate fails.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from spanbench.analysis.statistics import peak
from spanbench.conf.choices import Mode, Scenario
from spanbench.conf.settings import RunSettings
from spanbench.errors import InputError
from spanbench.harness.rules.load_settings import QUICK_DURATION_MS
from spanbench.harness.rules.server_load import MIN_UTILISATION
from spanbench.report.tables.repeats_and_probes import describe_probe
from spanbench.store import layout
from spanbench.store.result import Setting, setting
from spanbench.store.run_folder import Run, load, write_result
from spanbench.workflows.run.listeners import RunListener
from spanbench.workflows.run.plan import Plan, plan_run
from spanbench.workflows.trials.runner import Conclusion, TrialRunner, conclude_by_median, copy_pass

USUAL_PROBES = 7
"""A typical search takes this many trials, including the one that confirms the peak."""
PEAK_CONFIG = {"find_peak": Setting(value=True, source="flag")}
"""This marks a run whose score is the result of a search. Its probes do not have it."""


def require_searchable(settings: RunSettings) -> None:
    if settings.scenario is not Scenario.SERVER:
        raise InputError("--find-peak searches Server's arrival rate; add --scenario Server")
    if settings.mode is Mode.ACCURACY:
        raise InputError("--find-peak needs performance passes; use --mode both")


@dataclass(frozen=True)
class FindPeak:
    """The policy that runs one candidate's `PeakSearch` to its end, once or `repeat` times."""

    repeat: int | None = None

    def start(self, settings: RunSettings, listener: RunListener) -> TrialRunner:
        require_searchable((plan := plan_run(settings)).settings)
        config = {"repeat": Setting(value=self.repeat, source="flag")} if self.repeat else {}
        return TrialRunner(plan, listener, "peak", PEAK_CONFIG | config)

    def time(self, runner: TrialRunner, listener: RunListener) -> Conclusion:
        search = RepeatedSearch(runner, "repeat") if self.repeat else PeakSearch(runner)
        estimates_s, count = runner.passes.estimates_s(), self.repeat or 1
        search_s = count * USUAL_PROBES * estimates_s.pop("performance")
        listener.planned(runner.writer.result, {"search": search_s} | estimates_s)
        for repeat in range(1, count + 1):
            label = f"Repeat {repeat} of {count}, probe" if self.repeat else "Probe"
            for number, probe in enumerate(search.probes(), 1):
                listener.say(f"{label} {number}: {describe_probe(probe)}")
        return search.conclusion()


class RepeatedSearch:
    """Whole searches for one candidate's peak. Each is a repeat, with a run folder of its own.

    The probes of one search depend on each other, so only several searches show the noise.
    """

    def __init__(self, runner: TrialRunner, noun: str) -> None:
        """Size the runner for the first probe. `noun` is what a message calls one search."""
        self._runner, self._plan, self._noun = runner, runner.plan, noun
        self.finished: list[Run] = []
        self._search = PeakSearch(runner)

    def probes(self) -> Iterator[peak.Probe]:
        """Run one more search, yielding each probe as it ends, and then save it as a repeat."""
        subfolder = f"{layout.REPEATS}/{len(self.finished) + 1}"
        self._search = PeakSearch(self._runner, self._plan, f"{subfolder}/{layout.PROBES}")
        yield from self._search.probes()
        found, folder = self._search.conclusion(), self._runner.writer.folder / subfolder
        assert found.trial
        copy_pass(found.trial, folder)
        config = {"out": Setting(value=str(folder.absolute()), source="default"), **PEAK_CONFIG}
        outcome = {
            "status": "invalid" if found.faults else "ok",
            "error": "; ".join(found.faults) or None,
            "config": found.trial.config | config,
        }
        write_result(folder, found.trial.model_copy(update=outcome))
        self.finished.append(load(folder))

    def conclusion(self) -> Conclusion:
        """Choose the median search, and set its rate for the accuracy and traced passes."""
        conclusion = conclude_by_median(self.finished, self._noun)
        if conclusion.trial:
            self._search.size(setting(conclusion.trial, "qps"), confirming=True)
        return conclusion


class PeakSearch:
    """The search for a prepared candidate's peak rate. A probe is one trial at one rate."""

    def __init__(
        self, runner: TrialRunner, plan: Plan | None = None, subfolder: str = layout.PROBES
    ) -> None:
        """Size the runner for the first probe, so that the caller can estimate the time.

        A search changes the runner's plan, so a later search needs the original `plan`.
        """
        self._runner, self._plan, self._subfolder = runner, plan or runner.plan, subfolder
        self._calibration = runner.prepared.calibration
        self._probes: list[peak.Probe] = []
        self._last_trial: Run | None = None
        self._first_qps = peak.first_rate(self._calibration.samples_per_second)
        if self._plan.loadgen.from_user("server_target_qps"):
            self._first_qps = self._plan.loadgen.values["server_target_qps"]
        self.size(self._first_qps, confirming=False)

    def probes(self) -> Iterator[peak.Probe]:
        """Run one probe for each step of the iteration, so that several searches can take turns."""
        qps: float | None = self._first_qps
        while qps is not None:
            yield self._probe(qps, confirming=False)
            qps = self._next_rate()
        if all(probe.passed for probe in self._probes):
            count = len(self._probes)
            self._runner.writer.note(f"no rate failed in {count} probes, so the peak is higher")
        if any(probe.client_was_the_limit and not probe.passed for probe in self._probes):
            self._runner.writer.note(
                "the client was the limit in a probe that failed, so the server's peak may be "
                "higher; give the client an idle core"
            )
        # The highest rate may have passed by luck, so it has to pass again in a new trial.
        if found_qps := peak.highest_passed(self._probes):
            for share in peak.CONFIRMING_SHARES:
                yield (probe := self._probe(peak.tidy(share * found_qps), confirming=True))
                if probe.passed:
                    return

    def conclusion(self) -> Conclusion:
        """Choose the last probe, which has `peak_qps` if it confirmed a peak."""
        trial, probe = self._last_trial, self._probes[-1]
        assert trial
        assert trial.performance
        if probe.confirming and probe.passed:
            trial.performance.peak_qps = probe.qps
            return Conclusion(trial)
        failure = f"no rate down to {probe.qps:g} queries/s passed"
        if found_qps := peak.highest_passed(self._probes):
            failure = f"{found_qps:g} queries/s passed once, but then {failure}"
        return Conclusion(trial, [f"no peak: {failure}; {trial.error or 'its queue kept growing'}"])

    def _next_rate(self) -> float | None:
        calibration = self._calibration
        bound_ns = self._runner.passes.main.loadgen.values["server_target_latency_ns"]
        if min(calibration.query_ns, self._probes[-1].latency_ns["min"]) > bound_ns > 0:
            # Even a single query exceeds the bound, so no rate can pass.
            return None
        # Below this rate queries rarely overlap, so a lower one would only take longer to fail.
        lowest_qps = MIN_UTILISATION * 1e9 / calibration.query_ns
        return peak.next_rate(self._probes, calibration.samples_per_second, lowest_qps)

    def _probe(self, qps: float, confirming: bool) -> peak.Probe:
        self.size(qps, confirming)
        step = "confirming" if confirming else f"probe {len(self._probes) + 1},"
        self._runner.writer.stage = f"{step} {qps:g} queries/s"
        config = {"confirming": Setting(value=confirming, source="search")}
        self._last_trial = self._runner.time(self._subfolder, config)
        self._probes.append(peak.read_probe(self._last_trial))
        return self._probes[-1]

    def size(self, qps: float, confirming: bool) -> None:
        loadgen = self._plan.loadgen.copy()
        loadgen.set("search", server_target_qps=qps)
        if not confirming and loadgen.values["min_duration_ms"] > QUICK_DURATION_MS:
            loadgen.set("search", min_duration_ms=QUICK_DURATION_MS)
        # Some probes are meant to be INVALID, so the user needs no warning about their rate.
        with self._runner.writer.muting_notes():
            self._runner.size(replace(self._plan, loadgen=loadgen))
