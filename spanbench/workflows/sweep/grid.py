"""`sweep`: runs each unfinished cell of a grid, and updates `sweep.json` after each one."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from spanbench.conf.choices import TraceLevel
from spanbench.conf.registry import require
from spanbench.conf.sweep import SweepRequest, build_grid
from spanbench.errors import InputError, RunError
from spanbench.models.reference import declared_scenario, resolve_reference
from spanbench.store.atomic import remove
from spanbench.store.sweep import CellRecord, SweepState, cell_folder, claimed, write_state
from spanbench.workflows.run.plan import plan_run
from spanbench.workflows.run.quantizing import on_shared_terms
from spanbench.workflows.sweep.estimate import expected_s, remaining_s
from spanbench.workflows.sweep.lengths import check_length, with_declared_inputs
from spanbench.workflows.sweep.resume import (
    SourceFiles,
    cell_record,
    default_folder,
    is_finished,
    latest_attempt,
    new_state,
    next_attempt,
    ran_another_model,
    resume,
)
from spanbench.workflows.trials.machines import Candidate, CandidateListener, Machines, ThisMachine
from spanbench.workflows.trials.peak import require_searchable


class SweepListener(CandidateListener, Protocol):
    def began(self, folder: Path, state: SweepState, waiting: int, estimate_s: float) -> None: ...

    def cell_finished(self, record: CellRecord, waiting: int, estimate_s: float) -> None: ...


class Sweep:
    """A grid of runs. Creating it checks the settings, and `run` creates the folder."""

    def __init__(self, request: SweepRequest) -> None:
        self._grid = build_grid(_with_defaults(request), declared_scenario(_models_of(request)))
        if self._grid.shared.find_peak:
            require_searchable(self._grid.shared)
        shared = on_shared_terms([cell.settings for cell in self._grid.cells])
        self._candidates = [
            Candidate(cell.values, settings, cell_folder(cell.values))
            for cell, settings in zip(self._grid.cells, shared, strict=True)
        ]
        self._expected_s = _plan_cells(self._candidates)
        self._sources = SourceFiles(self._grid.cells)
        self._state = new_state(self._grid, self._sources)
        self.folder = self._grid.out or default_folder(self._state)
        self._is_served = _has_a_server({cell.settings.model for cell in self._grid.cells})
        self.has_begun = False
        """Whether `folder` holds this sweep yet. If so, an interrupted command shows it."""

    def run(self, listener: SweepListener, *, retry: bool, ray_address: str | None) -> None:
        state = self._state
        if self._is_served and not self._grid.out:
            # A client cannot see that a server has changed, so a repeated command measures anew.
            first = default_folder(state)
            self.folder = latest_attempt(first)
            if not retry and is_finished(self.folder, state):
                self.folder = next_attempt(first)
        with ExitStack() as stack:
            machines: Machines = ThisMachine(listener)
            if ray_address is not None:
                require(["ray"], extra="ray", needed_by="--ray")
                from spanbench.workflows.trials.ray_cluster import connected

                machines = stack.enter_context(connected(ray_address, self._candidates, listener))
            stack.enter_context(claimed(self.folder))
            resume(self.folder, state, retry)
            write_state(self.folder, state)
            self.has_begun = True
            waiting = self._waiting()
            at_once = machines.capacity(self._candidates[0])
            listener.began(self.folder, state, len(waiting), self._remaining_s(at_once))
            if self._is_served and len(waiting) < len(self._candidates):
                listener.note(
                    "the earlier cells show the server as it was then; "
                    "if it has changed since, give a new --out"
                )
            for finished, (cell, outcome) in enumerate(machines.run(waiting, self.folder), 1):
                self._keep(record := cell_record(cell.values, outcome))
                listener.cell_finished(record, len(waiting) - finished, self._remaining_s(at_once))

    def _waiting(self) -> list[Candidate]:
        finished = {record.folder for record in self._state.cells}
        return [cell for cell in self._candidates if cell.folder not in finished]

    def _keep(self, record: CellRecord) -> None:
        """Save a finished cell, unless the model has changed since the sweep began."""
        if name := self._sources.changed():
            remove(self.folder / record.folder)
            raise RunError(
                f"the files of the sweep's {name} changed while it ran; undo that and run it "
                "again to resume, or start again in a new folder"
            )
        if ran_another_model(self.folder, record, self._state.cells):
            remove(self.folder / record.folder)
            if _has_a_server([record.values.get("model", self._grid.shared.model)]):
                raise RunError(
                    "the server has another model than when the earlier cells ran; "
                    "start again in a new folder with --out"
                )
            raise RunError(
                "the model on the hub has changed since the earlier cells ran; "
                "pin its revision, and start again in a new folder"
            )
        self._state.cells.append(record)
        write_state(self.folder, self._state)

    def _remaining_s(self, cells_at_once: int) -> float:
        waiting_s, overruns_s = dict(self._expected_s), []
        for record in self._state.cells:
            expected = waiting_s.pop(record.folder, None)
            if expected and record.took_s and record.status in ("ok", "invalid"):
                overruns_s.append(record.took_s - expected)
        return remaining_s(list(waiting_s.values()), overruns_s, cells_at_once)


def _plan_cells(cells: Sequence[Candidate]) -> dict[str, float]:
    """Return the expected seconds of each cell that can run, by its folder.

    A value that can run in no cell is a mistake, and is refused here. A value that works in only
    some cells, such as an option of one backend, makes the other cells fail when they run.
    """
    expected: dict[str, float] = {}
    problems: dict[tuple[str, str], InputError] = {}
    usable: set[tuple[str, str]] = set()
    for cell in cells:
        try:
            expected[cell.folder] = expected_s(plan_run(cell.settings))
        except InputError as problem:
            problems = dict.fromkeys(cell.values.items(), problem) | problems
        else:
            usable |= cell.values.items()
    for (key, value), found in problems.items():
        if (key, value) not in usable:
            # A URL that was refused may hold a password.
            named = key if "://" in value else f"{key}={value}"
            raise InputError(f"--vary {named}: {found}") if expected else found
    return expected


def _has_a_server(models: Iterable[str]) -> bool:
    return any(resolve_reference(model).main_source.url for model in models)


def _models_of(request: SweepRequest) -> Sequence[str]:
    return request.axes.get("model") or [request.given["model"]]


def _with_defaults(request: SweepRequest) -> SweepRequest:
    request = with_declared_inputs(request)
    models = _models_of(request)
    check_length(models, request.axes, request.given)
    if _has_a_server(models) and not request.given.keys() & {"trace_queries", "trace_scored"}:
        # A sweep traces to list the top operators, which no client can see.
        return replace(request, given={"trace_level": TraceLevel.NONE} | request.given)
    return request
