"""Runs each kind of trial for a search, and records its result or its failure in `tuning.json`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from spanbench.analysis.tuning.kept_accuracy import kept_accuracy
from spanbench.analysis.tuning.metric import estimated_peak_ns, short_trial_ns, tuned_figure
from spanbench.conf.choices import Scenario
from spanbench.conf.settings import RunSettings, check_settings
from spanbench.conf.vary import apply_values
from spanbench.errors import RunError, SpanbenchError
from spanbench.store.run_folder import Run, load
from spanbench.store.tuning import Tried, Tuning, write_tuning
from spanbench.workflows.run.listeners import OutOfTimeError
from spanbench.workflows.trials.machines import (
    Candidate,
    CandidateListener,
    CandidateOutcome,
    Machines,
)
from spanbench.workflows.tune.bench import Bench, Entrant, new_run_folder
from spanbench.workflows.tune.budget import Budget
from spanbench.workflows.tune.space import Space, Values

_ONLY_IN_SERVER = ("qps", "max_latency_ms", "max_ttft_ms", "max_tpot_ms", "max_batch_delay_ms")


class TuneListener(CandidateListener, Protocol):
    def measured(self, tuning: Tuning, candidate: Tried, stage: str) -> None:
        """Show a candidate's latest result."""


class Trials:
    def __init__(
        self,
        tuning: Tuning,
        folder: Path,
        shared: RunSettings,
        space: Space,
        bench: Bench,
        machines: Machines | None,
        budget: Budget,
        listener: TuneListener,
    ) -> None:
        """With `machines`, first trials are whole runs there, and not trials on the bench."""
        self.tuning, self.folder, self.space, self.bench = tuning, folder, space, bench
        self.budget, self.listener = budget, listener
        self._shared, self._machines = shared, machines

    def settings_of(self, values: Values) -> RunSettings:
        return apply_values(self._shared, values)

    def save(self) -> None:
        self.tuning.spent_s = round(self.budget.spent_s, 1)
        write_tuning(self.folder, self.tuning)

    def at_once(self) -> int:
        """Return how many first trials can run at the same time."""
        baseline = Candidate({}, self.settings_of(self.space.baseline), "")
        return self._machines.capacity(baseline) if self._machines else 1

    def screen(self, wave: Sequence[Values], limit_s: float) -> None:
        """Give each of these new candidates a first, short trial."""
        new = [Tried(name=self.space.name(values), settings=values) for values in wave]
        if self._machines:
            self._screen_on(self._machines, new, limit_s)
            return
        for candidate in new:
            with self.attempt(candidate, limit_s) as entrant:
                if entrant:
                    self._read_first(candidate, entrant.short_trial(self.budget.first_trial_s))
            self._add(candidate)

    def race(self, candidate: Tried, limit_s: float) -> None:
        """Give a candidate one more trial, which is longer than its first."""
        with self.attempt(candidate, limit_s, may_run_out=True) as entrant:
            if entrant and entrant.is_server:
                if peak_ns := entrant.peak_ns():
                    candidate.race_ns.append(peak_ns)
                elif not candidate.race_ns:
                    candidate.status, candidate.error = "failed", "no rate met the latency bound"
            elif entrant:
                candidate.race_ns.append(
                    short_trial_ns(entrant.short_trial(self.budget.round_s))[0]
                )
        self._show(candidate, "race")

    def check_accuracy(self, candidate: Tried, limit_s: float, is_needed: bool = True) -> None:
        tuning, baseline = self.tuning, self.tuning.candidates[0]
        assert tuning.accuracy_samples
        with self.attempt(candidate, limit_s, may_run_out=not is_needed) as entrant:
            if entrant:
                answers = entrant.answer(tuning.accuracy_samples)
                candidate.answers_folder = self._relative(answers)
                assert baseline.answers_folder
                generates = entrant.plan.manifest.generation is not None
                candidate.accuracy = kept_accuracy(
                    self.folder / baseline.answers_folder, answers, tuning.min_accuracy, generates
                )
        if is_needed or candidate.accuracy:
            self._show(candidate, "accuracy")

    @contextmanager
    def attempt(
        self, candidate: Tried, limit_s: float, may_run_out: bool = False
    ) -> Iterator[Entrant | None]:
        """Yield the prepared candidate, or None if it fails to prepare. A failure is recorded.

        The baseline's failure is raised, because nothing can be judged without it. With
        `may_run_out`, running out of time is not held against the candidate.
        """
        has_yielded = False
        try:
            settings = self.settings_of(candidate.settings)
            with self.bench.using(candidate.name, settings, limit_s) as entrant:
                candidate.folder = self._relative(entrant.runner.writer.folder)
                has_yielded = True
                yield entrant
                candidate.notes = list(entrant.runner.writer.result.notes)
        except SpanbenchError as error:
            ran_out = isinstance(error, OutOfTimeError)
            if not (ran_out and may_run_out):
                if candidate.settings == self.space.baseline:
                    raise
                candidate.status = "out_of_time" if ran_out else "failed"
                candidate.error = str(error)
                candidate.folder = self._relative(error.folder) if error.folder else None
            if not has_yielded:
                yield None

    def _screen_on(self, machines: Machines, new: list[Tried], limit_s: float) -> None:
        by_folder = {
            new_run_folder(self.folder, each.name, place): each for place, each in enumerate(new)
        }
        runs = [
            Candidate(each.settings, self._first_run_settings(each), folder, limit_s)
            for folder, each in by_folder.items()
        ]
        for ran, outcome in machines.run(runs, self.folder):
            self._read_outcome(candidate := by_folder[ran.folder], ran.folder, outcome)
            self._add(candidate)

    def _first_run_settings(self, candidate: Tried) -> RunSettings:
        duration_s = self.budget.first_trial_s
        given = self.settings_of(candidate.settings).given()
        given |= {"duration": duration_s, "max_duration": 1.5 * duration_s, "out": None}
        if self.tuning.scenario == Scenario.SERVER:
            given |= {"scenario": Scenario.OFFLINE} | dict.fromkeys(_ONLY_IN_SERVER)
        return check_settings(**given)

    def _read_outcome(self, candidate: Tried, folder: str, outcome: CandidateOutcome) -> None:
        candidate.node = outcome.node
        candidate.folder = folder if (self.folder / folder).is_dir() else None
        if outcome.status in ("ok", "invalid"):
            self._read_first(candidate, run := load(self.folder / folder))
            self._note_other_hardware(run)
        elif candidate.settings == self.space.baseline:
            raise RunError(f"the baseline's first trial failed: {outcome.error}")
        else:
            candidate.status = "out_of_time" if outcome.out_of_time else "failed"
            candidate.error = outcome.error

    def _read_first(self, candidate: Tried, trial: Run) -> None:
        if self.tuning.scenario == Scenario.SERVER:
            bound_ms = self.tuning.latency_bound_ms
            candidate.first_ns = estimated_peak_ns(trial, 1e6 * bound_ms if bound_ms else math.inf)
        else:
            self.tuning.metric = tuned_figure(trial).name
            candidate.first_ns, candidate.first_median_ns = short_trial_ns(trial)

    def _note_other_hardware(self, run: Run) -> None:
        here = self.tuning.environment
        if any(getattr(run.environment, key) != here.get(key) for key in ("cpu", "gpu")):
            self.note(
                f"the Ray node {run.environment.node} has other hardware than this machine, which "
                "makes the final measurements; its first trials may have favoured other settings"
            )

    def note(self, text: str) -> None:
        if text not in self.tuning.notes:
            self.tuning.notes.append(text)
            self.listener.note(text)

    def _add(self, candidate: Tried) -> None:
        self.tuning.candidates.append(candidate)
        self._show(candidate, "first trial")

    def _show(self, candidate: Tried, stage: str) -> None:
        self.save()
        self.listener.measured(self.tuning, candidate, stage)

    def _relative(self, folder: Path) -> str:
        return str(folder.absolute().relative_to(self.folder.absolute()))
