"""Keeps the candidates that are prepared on this machine, and runs their passes."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from spanbench.analysis.statistics.peak import first_rate
from spanbench.conf.choices import Mode, Scenario, TraceLevel
from spanbench.conf.registry import registered
from spanbench.conf.settings import RunSettings
from spanbench.harness.protocol.preparation import Prepared
from spanbench.store import layout
from spanbench.store.atomic import remove
from spanbench.store.result import Setting
from spanbench.store.run_folder import Run, load, write_json
from spanbench.store.tuning import ANSWERS, RUNS, Scores
from spanbench.workflows.run.listeners import ProgressOnlyListener, RunListener, TimeLimitedListener
from spanbench.workflows.run.plan import Plan, plan_run
from spanbench.workflows.trials.peak import PEAK_CONFIG, USUAL_PROBES, PeakSearch, RepeatedSearch
from spanbench.workflows.trials.runner import TrialRunner, conclude_by_median

_SEARCH_TRIALS = "trials"
_TRIAL_OVERRUN = 1.5
_OVERLOAD = 4
_TRACED_S = 0.5
_TRACED_QUERIES = (8, 200)


def new_run_folder(parent: Path, name: str, skipped: int = 0) -> str:
    """Return an unused path for a candidate's run, relative to the search's folder."""
    taken = (path.name.partition("-")[0] for path in (parent / RUNS).glob("*"))
    number = 1 + skipped + max((int(each) for each in taken if each.isdecimal()), default=0)
    return f"{RUNS}/{number}-{re.sub(r'[^A-Za-z0-9_.]+', '-', name).strip('-')[:80]}"


class Bench:
    """Prepares candidates, each at most once, and stops any pass that outlasts its time."""

    def __init__(self, folder: Path, listener: RunListener, round_s: float) -> None:
        self._folder, self._round_s = folder, round_s
        self._listener = TimeLimitedListener(ProgressOnlyListener(listener), math.inf)
        # This shared id shows `compare` that the finalists' folders hold the same rounds.
        self._config = {"comparison": Setting(value=os.urandom(8).hex(), source="comparison")}
        self.prepared: dict[str, Entrant] = {}
        self._runners: list[TrialRunner] = []
        self.server_bound_ns: int | None = None
        """All the candidates get the bound that was calibrated for the first."""

    @contextmanager
    def using(self, name: str, settings: RunSettings, limit_s: float) -> Iterator["Entrant"]:
        """Yield a prepared candidate. An error in the block ends its run as `failed`."""
        self._listener.deadline_s = monotonic() + limit_s
        if name not in self.prepared or self.prepared[name].runner.writer.has_ended:
            self.prepared[name] = self._prepare(name, settings)
        with self.prepared[name].runner.writer.recording():
            yield self.prepared[name]

    def discard_all(self) -> None:
        for runner in self._runners:
            remove(runner.writer.folder)
        self.prepared, self._runners = {}, []

    def close(self, interrupted: bool) -> None:
        for entrant in self.prepared.values():
            if not (interrupted or entrant.runner.writer.has_ended):
                entrant.finish()
        for runner in self._runners:
            if not runner.writer.has_ended:
                runner.writer.end("interrupted", "the search was stopped")

    def _prepare(self, name: str, settings: RunSettings) -> "Entrant":
        start_s, out = monotonic(), self._folder / new_run_folder(self._folder, name)
        plan = plan_run(settings.resolved("flag", out=out))
        plan.loadgen.fill("default", min_duration_ms=round(1000 * self._round_s))
        is_server = plan.settings.scenario is Scenario.SERVER
        config = self._config | (PEAK_CONFIG if is_server else {})
        self._runners.append(runner := TrialRunner(plan, self._listener, extra_config=config))
        runner.writer.stage = name
        with runner.writer.recording():
            runner.prepare()
            prepared = runner.prepared
            self.server_bound_ns = self.server_bound_ns or prepared.calibration.server_bound_ns
            calibration = replace(prepared.calibration, server_bound_ns=self.server_bound_ns)
            entrant = Entrant(runner, plan, prepare_s=monotonic() - start_s)
            entrant.size(plan, replace(prepared, calibration=calibration))
        return entrant


@dataclass
class Entrant:
    """A prepared candidate."""

    runner: TrialRunner
    plan: Plan
    """The plan of a fresh round. Other passes change the runner's."""
    prepare_s: float
    start_s: float | None = None
    """A trial takes this much longer than its timed part. It is known after the first."""
    latest: Run | None = None

    def __post_init__(self) -> None:
        self.rounds: list[Run] = []
        self._peaks: RepeatedSearch | None = None
        self._is_settled = False
        self._round_estimates_s: tuple[float, float] | None = None

    @property
    def is_server(self) -> bool:
        return self.plan.settings.scenario is Scenario.SERVER

    def size(self, plan: Plan, prepared: Prepared | None = None) -> None:
        result = self.runner.writer.result
        config = result.config
        # Notes on the length of a pass are for a user who has chosen it.
        with self.runner.writer.muting_notes():
            self.runner.size(plan, prepared)
        if self._is_settled:
            result.config = config

    def short_trial(self, duration_s: float) -> Run:
        """Time it for about this long, even if that is too few queries to be VALID."""
        loadgen = self.plan.loadgen.copy()
        loadgen.set("default", min_duration_ms=round(1000 * duration_s))
        settings = self.plan.settings.resolved("default", max_duration=_TRIAL_OVERRUN * duration_s)
        self.size(replace(self.plan, settings=settings, loadgen=loadgen))
        return self._time(_SEARCH_TRIALS)

    def peak_ns(self) -> float | None:
        """Search for the peak rate, and return its inverse. It is None if no rate passed."""
        search = PeakSearch(self.runner, self.plan, _SEARCH_TRIALS)
        for _probe in search.probes():
            pass
        self.latest = trial = search.conclusion().trial
        peak_qps = trial and trial.performance and trial.performance.peak_qps
        return 1e9 / peak_qps if peak_qps else None

    def fresh_round(self) -> Run:
        self.size(self.plan)
        if self.is_server:
            self._peaks = self._peaks or RepeatedSearch(self.runner, "round")
            for _probe in self._peaks.probes():
                pass
        self.rounds.append(self._peaks.finished[-1] if self._peaks else self._time(layout.REPEATS))
        return self.rounds[-1]

    def round_s(self) -> float:
        """Return about how long a fresh round will take."""
        if self._round_estimates_s is None:
            plan = replace(self.plan, loadgen=self.plan.loadgen.copy())
            if self.is_server:
                qps = first_rate(self.runner.prepared.calibration.samples_per_second)
                plan.loadgen.set("search", server_target_qps=qps)
            self.size(plan)
            passes = self.runner.passes
            self._round_estimates_s = passes.estimates_s()["performance"], passes.main.expected_s
        whole_s, timed_s = self._round_estimates_s
        pass_s = whole_s if self.start_s is None else self.start_s + timed_s
        return pass_s * (USUAL_PROBES if self.is_server else 1)

    def answering_s(self, count: int) -> float:
        """Return about how long an accuracy pass of `count` samples will take."""
        prepared = self.runner.prepared
        sample_s = 1 / prepared.calibration.samples_per_second + prepared.sample_load_s
        return (self.start_s or prepared.load_s + 1) + count * sample_s

    def answer(self, count: int) -> Path:
        """Run the accuracy pass once, and return the run folder that holds it."""
        runner, folder = self.runner, self.runner.writer.folder
        if (folder / ANSWERS).exists():
            return folder
        loadgen = self.plan.loadgen.copy()
        loadgen.set("default", accuracy_sample_count_override=count)
        if self.is_server:
            # Only a queue fills the batches, as it does at the peak.
            capacity_qps = runner.prepared.calibration.samples_per_second
            loadgen.set("search", server_target_qps=_OVERLOAD * capacity_qps)
        settings = self.plan.settings.resolved("default", mode=Mode.ACCURACY, max_duration=None)
        self.size(replace(self.plan, settings=settings, loadgen=loadgen))
        is_scored = runner.prepared.has_labels and self.plan.dataset in registered("scorer")
        with runner.writer.muting_notes():
            score = runner.passes.answer_samples(is_scored)
        if is_scored:
            runner.writer.result.accuracy = runner.passes.judged(score)
        scores = Scores(samples=score.samples, metrics=score.metrics, by_item=score.by_item)
        write_json(folder / ANSWERS, scores)
        runner.writer.save()
        return folder

    def trace(self, level: TraceLevel, queries: int | None) -> Run:
        """Run a short traced pass, unless there has been one."""
        writer, prepared = self.runner.writer, self.runner.prepared
        if writer.result.trace is None:
            self.settle()
            fewest, most = _TRACED_QUERIES
            affordable = round(_TRACED_S * prepared.calibration.samples_per_second)
            per_query = self.plan.loadgen.values.get("multi_stream_samples_per_query", 1)
            queries = queries or min(most, max(fewest, affordable // per_query))
            if self.plan.settings.scenario.in_loadgen is Scenario.OFFLINE:
                at_once = prepared.system.serving.samples_at_once
                queries = at_once * max(2, queries // at_once)
            settings = self.plan.settings.resolved(
                "default", trace_level=level, trace_queries=queries
            )
            self.size(replace(self.plan, settings=settings))
            writer.result.config["trace_level"] = Setting(value=str(level), source="default")
            writer.result.trace = self.runner.passes.trace()
            writer.save()
        return load(writer.folder)

    def settle(self) -> None:
        """End its trials, and make the median round or the latest trial the run's own score."""
        trial = conclude_by_median(self.rounds, "round").trial or self.latest
        if trial and not self._is_settled:
            self.runner.adopt(trial)
        self._is_settled = True

    def finish(self) -> None:
        self.settle()
        result = self.runner.writer.result
        if result.accuracy:
            mode = Mode.BOTH if result.performance else Mode.ACCURACY
            result.config["mode"] = Setting(value=str(mode), source="default")
        faults = result.performance.reasons if result.performance else []
        self.runner.writer.finish(conclude_by_median(self.rounds, "round").faults or faults)

    def _time(self, subfolder: str) -> Run:
        start_s = monotonic()
        self.latest = trial = self.runner.time(subfolder)
        assert trial.performance
        self.start_s = monotonic() - start_s - trial.performance.duration_s
        return trial
