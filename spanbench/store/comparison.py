"""`comparison.json`: its schema, and reading and writing it. What was not measured is null."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, JsonValue

from spanbench.errors import InputError, RunError
from spanbench.store import layout
from spanbench.store.atomic import replacing
from spanbench.store.result import Accuracy, Status
from spanbench.store.run_folder import read_versioned, result_json

FORMAT_VERSION = 1

Verdict = Literal["faster", "slower", "inconclusive"]


class Agreement(BaseModel):
    """A contender's answers beside the baseline's, for the same samples."""

    differs: bool
    why: str | None
    largest_difference: float | None
    """Between two raw output values."""
    equal_predictions: float | None
    """A share, from 0 to 1."""
    predictions: int


class Contender(BaseModel):
    name: str
    folder: str
    """Relative to the comparison's folder if it is inside it."""
    status: Status
    error: str | None
    rounds_ns: list[float | None]
    """Each round's time, or null where it was INVALID."""
    time_ns: float | None
    """The geometric mean of those. The figures below are medians over the VALID rounds."""
    p99_ns: float | None
    samples_per_second: float | None
    tokens_per_second: float | None
    load_s: float | None
    peak_memory_bytes: float | None
    peak_qps: float | None
    accuracy: Accuracy | None
    agreement: Agreement | None
    busy_rounds: int = 0
    """Those in which other processes took enough of the CPU to slow it."""


class Pair(BaseModel):
    baseline: str
    candidate: str
    ratio: float
    """The candidate's time over the baseline's."""
    low: float | None
    high: float | None
    """The intervals of all pairs hold together, 95 times in 100."""
    verdict: Verdict
    why: str | None = None
    """Why there is no verdict, if the cause is not noise."""


class Block(BaseModel):
    path: str
    times_ns: dict[str, float | None]
    """For one sample, by contender. Null where it has no span with that path."""


class Difference(BaseModel):
    setting: str
    values: list[JsonValue]
    """In the order of the contenders."""


class Comparison(BaseModel):
    format_version: int = FORMAT_VERSION
    status: Status
    baseline: str
    metric: str
    """What a round's time is."""
    interleaved: bool
    shared: dict[str, JsonValue]
    """The main settings on which all contenders agree."""
    environment: dict[str, JsonValue]
    """What does not differ in their environments."""
    contenders: list[Contender]
    pairs: list[Pair]
    differences: list[Difference]
    blocks: list[Block]
    warnings: list[str]
    folder: Path | None = Field(default=None, exclude=True)
    """None for stored runs that were compared with no folder to write to."""


def is_comparison(folder: Path) -> bool:
    return (folder / layout.COMPARISON).is_file()


def write_comparison(folder: Path, comparison: Comparison) -> None:
    try:
        with replacing(folder / layout.COMPARISON) as partial:
            partial.write_text(result_json(comparison), encoding="utf-8")
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror}") from None


def load_comparison(folder: Path) -> Comparison:
    path = folder / layout.COMPARISON
    try:
        return read_versioned(path, Comparison, FORMAT_VERSION, folder=folder.absolute())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
