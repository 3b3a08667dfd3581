"""Define, read and write `comparison.json`. A figure that was not measured is null."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, JsonValue, computed_field

from spanbench.errors import RunError
from spanbench.store import layout
from spanbench.store.result import Accuracy, Status
from spanbench.store.run_folder import read_versioned, write_json

FORMAT_VERSION = 1

Verdict = Literal["faster", "slower", "inconclusive"]
CheckName = Literal["slower", "less_accurate", "more_memory", "different"]


class Agreement(BaseModel):
    """This says how a contender's answers differ from the baseline's on the same samples."""

    differs: bool
    why: str | None
    largest_difference: float | None
    """This is the largest absolute difference between two raw output values."""
    equal_predictions: float | None
    """This is the share of predictions that are equal, from 0 to 1."""
    predictions: int
    non_finite: bool = False
    """One side's answers hold NaN or infinity, so the two cannot agree."""
    notes: list[str] = Field(default_factory=list)
    """These say what the check could not cover, and what else it noticed."""
    as_text: bool = False
    """A server answered with text, so each prediction is a whole text and there are no numbers."""


class Contender(BaseModel):
    """A contender is one of the configurations or stored runs that are compared."""

    name: str
    folder: str
    """The path is relative to the comparison's folder if the run is inside it."""
    status: Status
    error: str | None
    rounds_ns: list[float | None]
    """This has each round's time, or null for a round that was INVALID."""
    time_ns: float | None
    """This is the rounds' geometric mean. The figures below are medians of the VALID rounds."""
    p99_ns: float | None
    samples_per_second: float | None
    tokens_per_second: float | None
    load_s: float | None
    peak_memory_bytes: float | None
    peak_qps: float | None
    """This is a geometric mean, as `time_ns` is."""
    accuracy: Accuracy | None
    agreement: Agreement | None
    busy_rounds: int = 0
    """In this many rounds, other processes took enough of the CPU to slow the contender."""
    metrics_ns: dict[str, float] = Field(default_factory=dict)
    """These are the scenario's own metrics, as geometric means of the VALID rounds."""
    rounds_memory_bytes: list[int] = Field(default_factory=list)
    """This has the peak memory of each VALID round."""
    queries: float | None = None
    samples: float | None = None
    other_data: str | None = None
    """If the contender's data is not the baseline's, this says how it differs."""
    served: bool = False
    """A served contender has no load time or peak memory, because only the client's are known."""
    first_token_ns: dict[str, float] = Field(default_factory=dict)
    per_output_token_ns: dict[str, float] = Field(default_factory=dict)
    """These two have each percentile's median over the VALID rounds."""
    goodput_per_second: float | None = None
    errors: dict[str, int] = Field(default_factory=dict)
    """This counts the failed requests of all the rounds, VALID or not, by cause."""
    rounds_with_errors: int = 0
    client_limited_rounds: int = 0
    """In this many rounds, our client was the limit and not the server."""


class FigureRatio(BaseModel):
    """This compares a candidate with a baseline on one figure, such as the p90 latency."""

    name: str
    ratio: float
    low: float | None
    high: float | None
    verdict: Verdict


class OtherLoad(BaseModel):
    """Other processes may have slowed each side by this factor more than they slowed the other."""

    baseline_slowdown: float
    candidate_slowdown: float


class ServingCost(BaseModel):
    """This is a served contender's time minus that of one in process, with a 95% interval."""

    added_ns: float
    low_ns: float | None
    high_ns: float | None


class Pair(BaseModel):
    baseline: str
    candidate: str
    ratio: float
    """This is the candidate's time divided by the baseline's."""
    low: float | None
    high: float | None
    """The intervals from `low` to `high` have 95% confidence for all pairs and figures at once."""
    verdict: Verdict
    """The scenario's own metric decides this, so it can go against `ratio`."""
    why: str | None = None
    """If the verdict is inconclusive for a cause other than noise, this names the cause."""
    figures: list[FigureRatio] = Field(default_factory=list)
    """The first is the figure of `ratio`, and the others are the scenario's own metrics."""
    different_work: list[str] = Field(default_factory=list)
    other_load: OtherLoad | None = None
    """This is None unless the machine was busy."""
    token_figures: list[FigureRatio] = Field(default_factory=list)
    """These token times do not decide the verdict. Each interval holds by itself."""
    serving_cost: ServingCost | None = None
    """This is None unless exactly one of the two is served, and they did the same work."""

    def as_figure(self, name: str) -> FigureRatio:
        """Return the only figure of a pair that was saved without `figures`."""
        return FigureRatio(
            name=name, ratio=self.ratio, low=self.low, high=self.high, verdict=self.verdict
        )


class Check(BaseModel):
    """This is the result of one `--fail-if-...` flag for one contender."""

    check: CheckName
    contender: str
    outcome: Literal["passed", "failed", "undecided"]
    limit: float
    figure: str | None = None
    """This names the figure or metric that came out worst."""
    change: float | None = None
    """The contender is worse than the baseline by this share of the baseline's value."""
    up_to: float | None = None
    """This is the upper end of the change's interval."""
    why: str | None = None

    @property
    def flag(self) -> str:
        return f"--fail-if-{self.check.replace('_', '-')}"


class BlockTimes(BaseModel):
    path: str
    times_ns: dict[str, float | None]
    """This has each contender's time for one sample, or null if it has no span with this path."""


class Difference(BaseModel):
    setting: str
    values: list[JsonValue]
    """The values are in the order of the contenders."""


class Comparison(BaseModel):
    format_version: int = FORMAT_VERSION
    status: Status
    baseline: str
    metric: str
    """This names the figure that is taken as a round's time."""
    interleaved: bool
    shared: dict[str, JsonValue]
    """These are the main settings that all the contenders share."""
    environment: dict[str, JsonValue]
    """These are the facts that are the same in every contender's environment."""
    contenders: list[Contender]
    pairs: list[Pair]
    differences: list[Difference]
    blocks: list[BlockTimes]
    warnings: list[str]
    checks: list[Check] = Field(default_factory=list)
    folder: Path | None = Field(default=None, exclude=True)
    """This is None if stored runs were compared without a folder to write to."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether every contender ended well and every check passed, so the command exits 0."""
        return self.status == "ok" and all(each.outcome == "passed" for each in self.checks)

    def __repr__(self) -> str:
        where = f" {self.folder.name}" if self.folder else ""
        names = ", ".join(each.name for each in self.contenders)
        return f"<Comparison{where} of {names}: {'passed' if self.passed else 'not passed'}>"

    __str__ = __repr__


def is_comparison(folder: Path) -> bool:
    return (folder / layout.COMPARISON).is_file()


def write_comparison(folder: Path, comparison: Comparison) -> None:
    try:
        write_json(folder / layout.COMPARISON, comparison)
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror}") from None


def load_comparison(folder: Path) -> Comparison:
    path = folder / layout.COMPARISON
    return read_versioned(path, Comparison, FORMAT_VERSION, folder=folder.absolute())
