"""A sweep folder: `sweep.json`, which says how far it has got, and a run folder for each cell."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue

from spanbench.errors import InputError, RunError
from spanbench.store.atomic import replacing
from spanbench.store.cache import fingerprint
from spanbench.store.run_folder import read_versioned, result_json

FORMAT_VERSION = 1
STATE = "sweep.json"
CELLS = "cells"
CSV = "sweep.csv"
REPORT = "report.html"
_LOCK = ".lock"

CellStatus = Literal["ok", "invalid", "failed", "out_of_memory"]


class CellRecord(BaseModel):
    """A cell that has finished, well or badly."""

    values: dict[str, str]
    folder: Annotated[str, Field(pattern=rf"^{CELLS}/\w[\w.-]*$")]
    status: CellStatus
    error: str | None = None
    bad_input: bool = False
    """Whether it failed for a wrong setting or file, and not for a fault of the model."""
    took_s: float | None = None
    node: str | None = None
    lost_on: list[str] = Field(default_factory=list)
    """The Ray nodes that were lost while they ran it."""


class SweepState(BaseModel):
    format_version: int = FORMAT_VERSION
    model_name: str
    settings: dict[str, JsonValue]
    """What all the cells share, but for the settings that cannot change a measurement."""
    fingerprints: dict[str, str]
    """Of the local files behind each `model`, `user_conf` and `data_dir`."""
    axes: dict[str, Annotated[list[str], Field(min_length=1)]]
    bound_ms: float | None = None
    cells: list[CellRecord] = Field(default_factory=list)
    """Those of earlier grids too, which a later one may use again."""

    def grid(self) -> list[tuple[dict[str, str], CellRecord | None]]:
        """Each combination of values, with its record if it has finished."""
        records = {frozenset(cell.values.items()): cell for cell in self.cells}
        combinations = (
            dict(zip(self.axes, values, strict=True))
            for values in itertools.product(*self.axes.values())
        )
        return [(values, records.get(frozenset(values.items()))) for values in combinations]


def cell_folder(values: Mapping[str, str]) -> str:
    """The same whatever the order of the axes, and different for values that read alike."""
    pairs = sorted(values.items())
    readable = "-".join(f"{key}-{value[-24:]}" for key, value in pairs)
    return f"{CELLS}/{re.sub(r'[^A-Za-z0-9_.-]+', '-', readable)[:100]}-{fingerprint(pairs)[:8]}"


def is_sweep(folder: Path) -> bool:
    return (folder / STATE).is_file()


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold a new, empty or sweep folder. The hold ends with the process, however that ends."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        if folder.exists() and not is_sweep(folder) and not _is_unused(folder):
            raise InputError(f"--out: {folder} exists and is not a sweep's; choose a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"another sweep is running in {folder}; wait for it, or choose another with --out"
        ) from None
    except OSError as error:
        raise InputError(
            f"cannot create {folder}: {error.strerror}; choose another with --out"
        ) from None
    try:
        yield
    finally:
        lock.release()


def _is_unused(folder: Path) -> bool:
    """A sweep that was killed before its first write leaves only these."""
    return folder.is_dir() and all(
        path.name == _LOCK or path.match(f".partial-*-{STATE}") for path in folder.iterdir()
    )


def write_state(folder: Path, state: SweepState) -> None:
    try:
        with replacing(folder / STATE) as partial, partial.open("w", encoding="utf-8") as file:
            file.write(result_json(state))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror}") from None


def read_state(folder: Path) -> SweepState:
    try:
        return read_versioned(folder / STATE, SweepState, FORMAT_VERSION)
    except OSError as error:
        raise InputError(f"cannot read {folder / STATE}: {error.strerror}") from None
