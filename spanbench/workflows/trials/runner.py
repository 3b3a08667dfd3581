"""Prepares one candidate once, and times it on request."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from spanbench.analysis.statistics.repeats import invalid_rounds, median_repeat
from spanbench.conf.choices import Mode
from spanbench.errors import InputError
from spanbench.harness.protocol.preparation import Prepared
from spanbench.harness.supervisor.process import Listener
from spanbench.store import layout
from spanbench.store.atomic import replacing
from spanbench.store.result import Performance, Setting
from spanbench.store.run_folder import Run, create_folder, load, write_result
from spanbench.workflows.run.config import describe_config
from spanbench.workflows.run.passes import Passes, traces_separately
from spanbench.workflows.run.plan import Plan
from spanbench.workflows.run.roof import add_roof
from spanbench.workflows.run.writer import RunWriter, timestamp

_PERFORMANCE_LOG = f"{layout.LOGS}/performance.log"


@dataclass(frozen=True)
class Conclusion:
    """What a policy concludes from a candidate's trials."""

    trial: Run | None = None
    """The trial whose score becomes the run's own. None leaves the run's score as it is."""
    faults: Sequence[str] = ()
    """The reasons why the timing is not valid. Any of them makes the run `invalid`."""


def conclude_by_median(trials: Sequence[Run], noun: str) -> Conclusion:
    """Choose the median trial. An INVALID trial is a fault, whose message calls it a `noun`."""
    return Conclusion(median_repeat(trials) if trials else None, invalid_rounds(trials, noun))


class TrialRunner:
    """Runs the trials of one candidate into its run folder. Each trial is a new process.

    The caller decides how many trials to run, and at what load:

        with runner.writer.recording():
            runner.prepare()
            runner.size()                       # Call this again to change the load.
            trial = runner.time(layout.REPEATS)  # Call this as often as needed.
            run = runner.finish(Conclusion(trial))
    """

    def __init__(
        self,
        plan: Plan,
        listener: Listener,
        purpose: str | None = None,
        extra_config: Mapping[str, Setting] | None = None,
    ) -> None:
        """Create the run folder. `extra_config` is stored for the run, but not for its trials."""
        self.plan = plan
        self._extra_config = dict(extra_config or {})
        config = describe_config(plan, None, plan.loadgen) | self._extra_config
        self.writer = RunWriter(plan, config, listener, purpose)
        self._trial_counts: Counter[str] = Counter()
        self._prepared: Prepared | None = None
        self._passes: Passes | None = None

    @property
    def prepared(self) -> Prepared:
        """What is known about the model, including what the trials so far have shown."""
        prepared = self._passes.prepared if self._passes else self._prepared
        assert prepared, "call prepare() first"
        return prepared

    @property
    def passes(self) -> Passes:
        assert self._passes, "call size() first"
        return self._passes

    def prepare(self) -> None:
        """Fetch, convert and calibrate the model. All the trials reuse this work."""
        self._prepared = self.writer.prepare()

    def size(self, plan: Plan | None = None, prepared: Prepared | None = None) -> None:
        """Work out LoadGen's settings for the next trials. This starts no process.

        Give `plan` to change the mode, rate or duration, and `prepared` to change the calibration.
        """
        self.plan, writer = plan or self.plan, self.writer
        self._passes = Passes(
            self.plan, prepared or self.prepared, writer.supervisor, writer.folder
        )
        writer.result.config = self._config() | self._extra_config
        writer.save()

    def time(self, subfolder: str, trial_config: Mapping[str, Setting] | None = None) -> Run:
        """Run one trial, and return it as a run folder of its own in `subfolder/NUMBER`."""
        started_at, scored = timestamp(), self.passes.performance()
        self._trial_counts[subfolder] += 1
        root = self.writer.folder
        folder = create_folder(root / subfolder / str(self._trial_counts[subfolder]), "")
        traced = [layout.TRACE] if scored.trace else []
        for name in (layout.PERFORMANCE, _PERFORMANCE_LOG, *traced):
            (root / name).rename(folder / name)
        config = {name: at for name, at in self._config().items() if name not in self._extra_config}
        config["out"] = Setting(value=str(folder.absolute()), source="default")
        result = self.writer.result.model_copy(
            update={
                "status": "ok" if scored.performance.valid else "invalid",
                "error": "; ".join(scored.performance.reasons) or None,
                "started_at": started_at,
                "config": config | dict(trial_config or {}),
                "performance": scored.performance,
                "trace": scored.trace,
            }
        )
        write_result(folder, result)
        return load(folder)

    def time_in_place(self) -> Performance:
        """Run the candidate's only trial, directly into the run folder."""
        writer = self.writer

        def save_score(performance: Performance) -> None:
            writer.result.performance = performance
            writer.result.config = self._config() | self._extra_config
            writer.save()

        scored = self.passes.performance(save_score)
        if scored.trace:
            writer.result.trace = scored.trace
            writer.save()
        return scored.performance

    def finish(self, conclusion: Conclusion, accuracy_is_optional: bool = False) -> Run:
        """Adopt the chosen trial, run the accuracy and traced passes, and end the run.

        With `accuracy_is_optional`, data that cannot be scored gives a note and not an error.
        """
        if conclusion.trial:
            self.adopt(conclusion.trial)
        faults = list(conclusion.faults)
        if self.plan.settings.mode is not Mode.PERFORMANCE:
            try:
                faults += self._score_accuracy()
            except InputError as problem:
                if not accuracy_is_optional:
                    raise
                self.writer.note(f"accuracy is not scored: {problem}")
        if traces_separately(self.plan.settings):
            self.writer.result.trace = self.passes.trace()
        add_roof(self.writer.result, self.writer.supervisor, self.writer.folder)
        return self.writer.finish(faults)

    def adopt(self, trial: Run) -> None:
        """Make a trial's score the run's own."""
        folder, result = self.writer.folder, self.writer.result
        copy_pass(trial, folder)
        result.performance, result.trace = trial.performance, trial.trace
        result.config = trial.config | self._extra_config | {"out": result.config["out"]}
        self.writer.save()

    def _score_accuracy(self) -> list[str]:
        """Run the accuracy pass, and return a fault if it was cut short or misses its target."""
        self.writer.result.accuracy = accuracy = self.passes.accuracy()
        self.writer.save()
        if (target := accuracy.target) is None or target.met:
            return self.passes.accuracy_faults()
        score = accuracy.metrics[target.metric]
        return [f"{target.metric} is {score:.3f}, under its target {target.minimum:.3f}"]

    def _config(self) -> dict[str, Setting]:
        return describe_config(self.plan, self.prepared, self.passes.main.loadgen)


def copy_pass(trial: Run, folder: Path) -> None:
    """Copy a trial's logs, timings and trace into another run folder."""
    with replacing(folder / layout.PERFORMANCE) as partial:
        shutil.copytree(trial.folder / layout.PERFORMANCE, partial)
    if trial.trace:
        with replacing(folder / layout.TRACE) as partial:
            shutil.copy(trial.folder / layout.TRACE, partial)
