"""Takes a search from its request to its results, in a new folder or one that it resumes."""

import json
import re
from contextlib import ExitStack, suppress
from pathlib import Path

from spanbench.analysis.tuning import standings
from spanbench.conf.choices import Scenario, TraceLevel
from spanbench.conf.registry import require
from spanbench.conf.settings import DEFAULT_CALIBRATION_COUNT, RunSettings
from spanbench.conf.vary import apply_values, describe_values
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.errors import InputError, TooFewItemsError
from spanbench.report.units import rough_duration
from spanbench.store import layout
from spanbench.store.cache import fingerprint
from spanbench.store.outputs import read_outputs
from spanbench.store.result import setting
from spanbench.store.run_folder import DEFAULT_PARENT
from spanbench.store.sweep import claimed
from spanbench.store.tuning import STATE, Tuning, is_tuning, load_tuning, write_tuning
from spanbench.workflows.run.listeners import OutOfTimeError
from spanbench.workflows.run.plan import plan_run
from spanbench.workflows.sweep.resume import (
    SourceFiles,
    identifying_settings,
    latest_attempt,
    next_attempt,
    setting_differences,
)
from spanbench.workflows.trials.machines import Candidate, Machines, ThisMachine
from spanbench.workflows.tune.bench import Bench, Entrant
from spanbench.workflows.tune.budget import Budget
from spanbench.workflows.tune.confirmation import confirm
from spanbench.workflows.tune.delivery import deliver
from spanbench.workflows.tune.explaining import check_other_builds, explain_result
from spanbench.workflows.tune.request import TuneRequest
from spanbench.workflows.tune.search import Search
from spanbench.workflows.tune.space import Space, may_calibrate
from spanbench.workflows.tune.trials import Trials, TuneListener

_ACCURACY_SHARE = 0.08
"""The baseline's accuracy pass may take this share of the budget."""
_MAX_LOGGED_BYTES = 200_000_000
_FEWEST_SAMPLES = 8
_FIRST = "baseline"


class Tune:
    """One search. Creating it checks the settings, and `run` creates the folder."""

    def __init__(self, request: TuneRequest) -> None:
        self._request, settings = request, request.settings
        self._budget = Budget(request.budget_s, given_duration_s=settings.duration)
        self._plan = plan_run(settings)
        self._sources = SourceFiles([Candidate({}, settings, "")])
        identity = dict(identifying_settings(settings, ("out", "backend")))
        self.tuning = Tuning(
            model_name=self._plan.manifest.name,
            scenario=str(self._plan.settings.scenario),
            min_accuracy=request.min_accuracy,
            budget_s=request.budget_s,
            settings=identity
            | {
                "backend": " ".join(request.backends) or "any",
                "min_accuracy": request.min_accuracy,
            },
            fingerprints=self._sources.fingerprints,
        )
        self.folder = settings.out or self._default_folder()
        self.has_begun = False
        """Whether `folder` holds this search yet. If so, an interrupted command shows it."""

    def run(self, listener: TuneListener, ray_address: str | None) -> None:
        with ExitStack() as stack:
            machines: Machines | None = None
            if ray_address is not None:
                require(["ray"], extra="ray", needed_by="--ray")
                from spanbench.workflows.trials.ray_cluster import connected

                baseline = Candidate({}, self._request.settings, "")
                machines = stack.enter_context(connected(ray_address, [baseline], listener))
            elif self.tuning.scenario == Scenario.SERVER:
                machines = ThisMachine(listener)
            stack.enter_context(claimed(self.folder, STATE, "search"))
            self._resume(listener)
            if self.tuning.is_finished:
                return
            write_tuning(self.folder, self.tuning)
            self.has_begun = True
            bench = Bench(self.folder, listener, self._budget.round_s)
            try:
                self._search(self._start(bench, machines, listener))
            except OutOfTimeError as error:
                raise InputError(
                    f"--budget is too small for the baseline alone, as {error}; "
                    "run the same command with a larger one"
                ) from None
            finally:
                bench.close(interrupted=not self.tuning.is_finished)
                self.tuning.spent_s = round(self._budget.spent_s, 1)
                write_tuning(self.folder, self.tuning)

    def _default_folder(self) -> Path:
        """Name a folder after the request, so that the same command resumes an unfinished one."""
        tuning = self.tuning
        identity = json.dumps([tuning.settings, tuning.fingerprints], sort_keys=True)
        name = re.sub(r"[^\w.-]+", "-", tuning.model_name)[:60]
        first = DEFAULT_PARENT / f"tune-{name}-{fingerprint(identity)[:8]}"
        latest = latest_attempt(first)
        is_finished = is_tuning(latest) and load_tuning(latest).is_finished
        return next_attempt(first) if is_finished else latest

    def _resume(self, listener: TuneListener) -> None:
        if not is_tuning(self.folder):
            return
        if not (earlier := load_tuning(self.folder)).candidates:
            # Nothing was measured, so the user may have mended the model or the command.
            return
        if difference := next(setting_differences(earlier, self.tuning), None):
            raise InputError(
                f"{self.folder} holds a different search: {difference}; "
                "choose a new folder with --out"
            )
        self.tuning = earlier
        if earlier.is_finished:
            listener.say("This search finished earlier. To search again, give a new --out")
            return
        if earlier.budget_s < self._request.budget_s:
            earlier.candidates = [e for e in earlier.candidates if e.status != "out_of_time"]
        earlier.budget_s, self._budget.spent_before_s = self._request.budget_s, earlier.spent_s
        # Rounds that were seen before the stop must not count in the claim.
        earlier.finalist = earlier.speedup = earlier.why_no_winner = None
        for candidate in earlier.candidates:
            candidate.final_ns = []
        left = rough_duration(max(0, self._budget.left_s))
        listener.say(f"Resuming after {len(earlier.candidates)} candidates, with {left} left")

    def _start(self, bench: Bench, machines: Machines | None, listener: TuneListener) -> Trials:
        """Prepare the baseline, which shows what else can be tried."""
        tuning = self.tuning
        listener.say(
            f"Tuning {tuning.model_name} in {tuning.scenario} for up to "
            f"{rough_duration(tuning.budget_s)}, into {self.folder}"
        )
        if tuning.latency_bound_ms:
            # A bound that was calibrated before a stop still holds.
            bench.server_bound_ns = round(1e6 * tuning.latency_bound_ms)
        baseline, shared, space = self._prepare_baseline(bench)
        prepared = baseline.runner.prepared
        bench.prepared[name := space.name(space.baseline)] = bench.prepared.pop(_FIRST)
        baseline.runner.writer.stage = name
        # A backend that cannot use the baseline's device should fail, and not move to another.
        shared = apply_values(shared, {"device": prepared.system.model.device})
        trials = Trials(tuning, self.folder, shared, space, bench, machines, self._budget, listener)
        self._describe(baseline)
        if tuning.baseline and tuning.baseline.settings != space.baseline:
            then, now = map(describe_values, (tuning.baseline.settings, space.baseline))
            raise InputError(
                f"the baseline in {self.folder} had {then}, and now has {now}; resume on the same "
                "cores, or choose a new folder with --out"
            )
        tuning.notes = list(dict.fromkeys([*tuning.notes, *baseline.runner.writer.result.notes]))
        for note in tuning.notes:
            listener.note(note)
        return trials

    def _prepare_baseline(self, bench: Bench) -> tuple[Entrant, RunSettings, Space]:
        """Return also the settings that all the candidates share, and the space around them."""
        settings, planned = self._request.settings, self._plan.settings
        calibrates = may_calibrate(self._plan, self._request.backends)

        def prepare(shared: RunSettings) -> tuple[Entrant, RunSettings, Space]:
            with bench.using(_FIRST, shared, self._budget.left_s) as first:
                prepared, backends = first.runner.prepared, self._request.backends
                return first, shared, Space(first.plan, prepared, backends, calibrates)

        if not calibrates or planned.calibration_dir or planned.calibration_count:
            return prepare(settings)
        # Every candidate leaves out the same items, so that all are scored on equal terms.
        held_out = {"calibration_count": str(DEFAULT_CALIBRATION_COUNT)}
        with suppress(TooFewItemsError):
            first, shared, space = prepare(apply_values(settings, held_out))
            # Only now is it known which framework a factory's model belongs to.
            calibrates = space.has_static_builds
            if calibrates and first.runner.prepared.dataset_size >= DEFAULT_CALIBRATION_COUNT:
                return first, shared, space
        bench.discard_all()
        if calibrates:
            self.tuning.notes.append(
                "int8-static is not tried, because the data has too few items to hold out "
                f"{DEFAULT_CALIBRATION_COUNT}; give --calibration-dir or --calibration-count"
            )
        calibrates = False
        return prepare(settings)

    def _describe(self, baseline: Entrant) -> None:
        tuning, result = self.tuning, baseline.runner.writer.result
        environment = result.environment.model_dump(
            include={"cpu", "cpu_count", "gpu", "os", "model_fingerprint", "data_fingerprint"}
        )
        for key in ("cpu", "gpu", "model_fingerprint", "data_fingerprint"):
            if tuning.candidates and tuning.environment.get(key) != environment[key]:
                raise InputError(
                    f"the {key.removesuffix('_fingerprint')} is not the one with which the search "
                    f"in {self.folder} began; choose a new folder with --out"
                )
        tuning.environment, tuning.dataset = environment, baseline.plan.dataset
        tuning.available_samples = baseline.runner.prepared.sample_count
        tuning.accuracy_samples = tuning.accuracy_samples or self._affordable_samples(baseline)
        if baseline.is_server:
            tuning.latency_bound_ms = setting(result, "max_latency_ms") or None

    def _affordable_samples(self, baseline: Entrant) -> int:
        prepared = baseline.runner.prepared
        sample_s = baseline.answering_s(1) - baseline.answering_s(0)
        count = int(_ACCURACY_SHARE * self._budget.total_s / sample_s)
        if not prepared.has_labels or baseline.plan.dataset == SYNTHETIC:
            saved = read_outputs(baseline.runner.writer.folder / layout.OUTPUTS).alone.values()
            answer_bytes = max((each[0].nbytes for each in saved), default=_MAX_LOGGED_BYTES)
            count = min(count, _MAX_LOGGED_BYTES // max(1, answer_bytes))
        return min(prepared.sample_count, max(_FEWEST_SAMPLES, count))

    def _search(self, trials: Trials) -> None:
        tuning, request = self.tuning, self._request
        if not tuning.candidates:
            trials.screen([trials.space.baseline], self._budget.left_s)
        if not tuning.candidates[0].accuracy:
            trials.check_accuracy(tuning.candidates[0], self._budget.left_s)
        search = Search(trials, traces=request.trace_level is not TraceLevel.NONE)
        if finalist := search.find_finalist():
            confirm(trials, finalist, search.affordable_rounds(finalist), search.traces_s())
        else:
            tuning.why_no_winner = self._why_no_finalist(search)
        if name := self._sources.changed():
            raise InputError(f"the files of the {name} changed during the search; start again")
        deliver(trials)
        # The rest only adds to the report, so a stop from here on keeps the verdict.
        tuning.status = "ok"
        trials.save()
        if request.trace_level is not TraceLevel.NONE:
            explain_result(trials, request.trace_level, request.trace_queries)
        check_other_builds(trials)

    def _why_no_finalist(self, search: Search) -> str:
        others = self.tuning.candidates[1:]
        lacked_time = search.has_more_to_try()
        has_judged_one = any(each.accuracy or each.status == "failed" for each in others)
        # Finishing would close the folder, although more time could still confirm a gain.
        if (lacked_time and not has_judged_one) or standings.has_unconfirmed_gain(self.tuning):
            needed_s = self._budget.spent_s + search.least_budget_s()
            raise InputError(
                "--budget is too small to confirm any candidate; run the same command with "
                f"--budget {-(-needed_s // 60):.0f}m or more, and it will resume"
            )
        if lacked_time:
            return "too little budget was left to confirm a candidate that keeps its accuracy"
        if not others:
            return "the settings that were given leave nothing to search"
        return "every other candidate failed, took too long or lost too much accuracy"
