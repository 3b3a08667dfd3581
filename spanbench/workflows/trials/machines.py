"""Runs many candidates from start to end. A candidate's failure does not stop the others."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic, perf_counter
from typing import Protocol

from spanbench.conf.choices import Mode
from spanbench.conf.settings import RunSettings
from spanbench.errors import InputError, SpanbenchError, exhausted_resource
from spanbench.store.run_folder import Run, load
from spanbench.store.sweep import CellStatus
from spanbench.workflows.run.listeners import OutOfTimeError, RunListener, TimeLimitedListener
from spanbench.workflows.trials.policies import run_model


@dataclass(frozen=True)
class Candidate:
    values: dict[str, str]
    """The settings that tell it from the other candidates, as the user would write them."""
    settings: RunSettings
    folder: str
    """The path of its run folder, relative to the folder that all the candidates share."""
    limit_s: float = math.inf
    """Its run is stopped after this long."""


@dataclass
class CandidateOutcome:
    """How a candidate's run ended. The fields mean what they do in a sweep's `CellRecord`."""

    status: CellStatus
    error: str | None = None
    bad_input: bool = False
    took_s: float | None = None
    node: str | None = None
    lost_on: list[str] = field(default_factory=list)
    out_of_time: bool = False


class CandidateListener(RunListener, Protocol):
    def cell_started(self, values: dict[str, str], node: str | None) -> None:
        """Show that a candidate has started, on the Ray node `node` or else on this machine."""


class Machines(Protocol):
    """The place where candidates run: `ThisMachine` or a `RayCluster`.

    All the trials of one candidate run on one machine, so it is prepared only once.
    """

    def capacity(self, candidate: Candidate) -> int:
        """Return how many candidates like this one can run at the same time."""

    def run(
        self, candidates: Sequence[Candidate], parent: Path
    ) -> Iterator[tuple[Candidate, CandidateOutcome]]:
        """Yield each candidate with its outcome, as soon as its run folder is in `parent`."""


@dataclass(frozen=True)
class ThisMachine:
    """Runs candidates one after another, so that no two timings disturb each other."""

    listener: CandidateListener

    def capacity(self, candidate: Candidate) -> int:
        return 1

    def run(
        self, candidates: Sequence[Candidate], parent: Path
    ) -> Iterator[tuple[Candidate, CandidateOutcome]]:
        for candidate in candidates:
            self.listener.cell_started(candidate.values, None)
            folder = parent / candidate.folder
            yield (
                candidate,
                run_to_outcome(candidate.settings, folder, self.listener, candidate.limit_s),
            )


def run_to_outcome(
    settings: RunSettings, folder: Path, listener: RunListener, limit_s: float = math.inf
) -> CandidateOutcome:
    """Run a candidate into `folder`. A failure is returned as an outcome, and is not raised."""
    start_s, listener = perf_counter(), TimeLimitedListener(listener, monotonic() + limit_s)
    try:
        outcome = outcome_of_run(run_model(settings.resolved("flag", out=folder), listener))
    except SpanbenchError as error:
        outcome = _outcome_of_error(error)
        if error.folder and _only_the_trace_failed(settings, error.folder):
            outcome = CandidateOutcome("ok", f"it has no trace: {error}")
    outcome.took_s = round(perf_counter() - start_s, 3)
    return outcome


def outcome_of_run(run: Run) -> CandidateOutcome:
    status: CellStatus = "ok" if run.status == "ok" else "invalid"
    return CandidateOutcome(status, run.error, node=run.environment.node)


def _outcome_of_error(error: SpanbenchError) -> CandidateOutcome:
    status: CellStatus = "out_of_memory" if exhausted_resource(error) == "memory" else "failed"
    return CandidateOutcome(
        status,
        str(error),
        bad_input=isinstance(error, InputError),
        out_of_time=isinstance(error, OutOfTimeError),
    )


def _only_the_trace_failed(settings: RunSettings, folder: Path) -> bool:
    """Return whether a failed run has all its scores, and they are all valid."""
    if settings.repeat:
        # The run's own score does not show whether its other trials were valid.
        return False
    try:
        run = load(folder)
    except InputError:
        return False
    scored = settings.mode is Mode.ACCURACY or bool(run.performance and run.performance.valid)
    if settings.find_peak:
        scored = bool(run.performance and run.performance.peak_qps)
    if settings.mode is Mode.PERFORMANCE:
        return scored
    return scored and bool(run.accuracy and (not run.accuracy.target or run.accuracy.target.met))
