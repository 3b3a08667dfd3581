"""Read and write a sweep folder: its progress in `sweep.json`, and a run folder for each cell."""

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue

from spanbench.errors import InputError, RunError
from spanbench.store.cache import fingerprint
from spanbench.store.run_folder import read_versioned, write_json

FORMAT_VERSION = 1
STATE = "sweep.json"
CELLS = "cells"
CSV = "sweep.csv"
REPORT = "report.html"
_LOCK = ".lock"

CellStatus = Literal["ok", "invalid", "failed", "out_of_memory"]


class CellRecord(BaseModel):
    """This records one finished cell (one combination of values), whether or not it succeeded."""

    values: dict[str, str]
    folder: Annotated[str, Field(pattern=rf"^{CELLS}/\w[\w.-]*$")]
    status: CellStatus
    error: str | None = None
    bad_input: bool = False
    """This is true if a wrong setting or file made it fail, and not a fault in the model."""
    took_s: float | None = None
    node: str | None = None
    lost_on: list[str] = Field(default_factory=list)
    """These Ray nodes were lost while they ran the cell."""


class SweepState(BaseModel):
    format_version: int = FORMAT_VERSION
    model_name: str
    settings: dict[str, JsonValue]
    """These are the settings that all cells share, except those that cannot affect a result."""
    fingerprints: dict[str, str]
    """These identify the local files behind each `model`, `user_conf` and `data_dir`."""
    axes: dict[str, Annotated[list[str], Field(min_length=1)]]
    bound_ms: float | None = None
    ttft_bound_ms: float | None = None
    tpot_bound_ms: float | None = None
    """These bound the p99 of the latency, the time to the first token and the time per token."""
    cells: list[CellRecord] = Field(default_factory=list)
    """This includes the cells of earlier grids in this folder, which a later grid can reuse."""

    def grid(self) -> list[tuple[dict[str, str], CellRecord | None]]:
        """Return each combination of values, with its record if it has finished."""
        records = {frozenset(cell.values.items()): cell for cell in self.cells}
        combinations = (
            dict(zip(self.axes, values, strict=True))
            for values in itertools.product(*self.axes.values())
        )
        return [(values, records.get(frozenset(values.items()))) for values in combinations]


def cell_folder(values: Mapping[str, str]) -> str:
    """Return the name of a cell's folder, which does not depend on the order of the axes.

    The name ends in a hash, because its readable part is shortened and may not be unique.
    """
    pairs = sorted(values.items())
    readable = "-".join(f"{key}-{value[-24:]}" for key, value in pairs)
    return f"{CELLS}/{re.sub(r'[^A-Za-z0-9_.-]+', '-', readable)[:100]}-{fingerprint(pairs)[:8]}"


def is_sweep(folder: Path) -> bool:
    return (folder / STATE).is_file()


@contextmanager
def claimed(folder: Path, state: str = STATE, noun: str = "sweep") -> Iterator[None]:
    """Lock a folder that is new, is empty or has the file `state`.

    The lock is released even if the process is killed.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        if folder.exists() and not (folder / state).is_file() and not _is_unused(folder, state):
            raise InputError(
                f"--out: {folder} exists and is not a {noun}'s folder; choose a new one"
            )
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"another {noun} is running in {folder}; wait for it, or choose another with --out"
        ) from None
    except OSError as error:
        raise InputError(
            f"cannot create {folder}: {error.strerror}; choose another with --out"
        ) from None
    try:
        yield
    finally:
        lock.release()


def _is_unused(folder: Path, state: str) -> bool:
    """Return whether a folder is empty but for what a sweep leaves before its first write."""
    return folder.is_dir() and all(
        path.name == _LOCK or path.match(f".partial-*-{state}") for path in folder.iterdir()
    )


def write_state(folder: Path, state: SweepState) -> None:
    try:
        write_json(folder / STATE, state)
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror}") from None


def read_state(folder: Path) -> SweepState:
    return read_versioned(folder / STATE, SweepState, FORMAT_VERSION)
