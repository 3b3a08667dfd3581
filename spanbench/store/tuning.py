"""Define, read and write `tuning.json`. A figure that was not measured is null."""

from pathlib import Path
from statistics import geometric_mean, median_low
from typing import Literal

from pydantic import BaseModel, Field, JsonValue, computed_field

from spanbench.errors import RunError
from spanbench.store.comparison import BlockTimes
from spanbench.store.run_folder import read_versioned, write_json

FORMAT_VERSION = 1
STATE = "tuning.json"
BEST = "best.toml"
BASELINE = "baseline.toml"
LOADER = "load_model.py"
RUNS = "candidates"
ANSWERS = "accuracy/scores.json"
"""This file is in the run folder of each candidate whose accuracy was checked."""

AGREEMENT = "agreement"
BATCH_KEY = "max_batch_size"
LOAD_KEYS = ("threads", "workers", BATCH_KEY)
"""These settings spread the work. The others make up a candidate's build."""
MAX_BATCH_SIZE = 1024


class Scores(BaseModel):
    """This is what an accuracy pass scored. It is empty if the data has no labels."""

    format_version: int = FORMAT_VERSION
    samples: int
    metrics: dict[str, float]
    by_item: dict[str, list[float]]


class KeptAccuracy(BaseModel):
    """This compares a candidate's answers with the baseline's, on the same samples."""

    metric: str
    """This is the scorer's metric that came out worst, or `agreement` if there are no labels."""
    value: float
    baseline_value: float
    samples: int
    kept: float
    """This is the share of the baseline's score that the candidate has."""
    low: float | None = None
    high: float | None = None
    """These bound `kept` with 95% confidence, if the metric is a mean over items."""
    met: bool
    why: str | None = None
    """If `met` is false although `kept` is enough, this says why."""


class Tried(BaseModel):
    """This is a candidate that the search has tried: the model, with one choice of settings."""

    name: str
    settings: dict[str, str]
    """These are the searched settings, as `--vary` takes them."""
    status: Literal["ok", "failed", "out_of_time"] = "ok"
    error: str | None = None
    folder: str | None = None
    """This run folder has its trials. The path is relative to the search's folder."""
    node: str | None = None
    first_ns: float | None = None
    """This is the figure of its first, short trial. In Server it is an estimate."""
    first_median_ns: float | None = None
    race_ns: list[float] = Field(default_factory=list)
    final_ns: list[float | None] = Field(default_factory=list)
    """These are the fresh rounds behind the claim. An INVALID round is null."""
    accuracy: KeptAccuracy | None = None
    """This is null unless an accuracy pass ran with exactly these settings."""
    answers_folder: str | None = None
    notes: list[str] = Field(default_factory=list)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def time_ns(self) -> float | None:
        """The best estimate of its time: from the fresh rounds, or else from the search."""
        if valid := list(filter(None, self.final_ns)):
            return geometric_mean(valid)
        # Other work on the machine can only add time, so of two middle trials the lower counts.
        return median_low(self.race_ns) if self.race_ns else self.first_ns

    @property
    def build(self) -> dict[str, str]:
        """Its backend, precision and options, which decide its answers."""
        return build_of(self.settings)

    @property
    def load(self) -> dict[str, str]:
        return {key: value for key, value in self.settings.items() if key in LOAD_KEYS}


def build_of(settings: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in settings.items() if key not in LOAD_KEYS}


class Speedup(BaseModel):
    """This is the baseline's time divided by the finalist's, with a 95% interval."""

    ratio: float
    low: float | None
    high: float | None
    rounds: int


class OperatorTime(BaseModel):
    name: str
    share: float


class Explanation(BaseModel):
    """This splits the difference between two candidates' times for one sample."""

    reference: str
    candidate: str
    blocks: list[BlockTimes]
    operators: dict[str, list[OperatorTime]]
    """These are the slowest operators of each of the two, by their share of the model's time."""


class Tuning(BaseModel):
    format_version: int = FORMAT_VERSION
    status: Literal["ok", "interrupted"] = "interrupted"
    model_name: str
    scenario: str
    metric: str = ""
    """This names the time that the search minimises."""
    min_accuracy: float
    budget_s: float
    spent_s: float = 0
    settings: dict[str, JsonValue]
    """These are the settings that the user gave, which identify the search."""
    fingerprints: dict[str, str]
    environment: dict[str, JsonValue] = Field(default_factory=dict)
    dataset: str = ""
    available_samples: int = 0
    accuracy_samples: int | None = None
    """Each accuracy pass answers this many of the available samples, as the budget allows."""
    latency_bound_ms: float | None = None
    candidates: list[Tried] = Field(default_factory=list)
    """The first is the baseline."""
    untried: list[str] = Field(default_factory=list)
    """The budget left no time for these builds."""
    finalist: str | None = None
    """This names the candidate that met the baseline in the fresh rounds."""
    why_no_winner: str | None = None
    speedup: Speedup | None = None
    explanations: list[Explanation] = Field(default_factory=list)
    model_files: list[str] = Field(default_factory=list)
    run_flags: list[str] = Field(default_factory=list)
    """A manifest cannot hold these flags, so they go on the command line beside it."""
    loader: str | None = None
    """This Python source loads the recommended model."""
    notes: list[str] = Field(default_factory=list)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def baseline(self) -> Tried | None:
        return self.candidates[0] if self.candidates else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def winner(self) -> Tried | None:
        """The finalist, if the fresh rounds showed that it is faster."""
        return None if self.why_no_winner else self.named(self.finalist)

    @property
    def is_finished(self) -> bool:
        return self.status == "ok"

    def named(self, name: str | None) -> Tried | None:
        return next((each for each in self.candidates if each.name == name), None)


def is_tuning(folder: Path) -> bool:
    return (folder / STATE).is_file()


def write_tuning(folder: Path, tuning: Tuning) -> None:
    try:
        write_json(folder / STATE, tuning)
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror}") from None


def load_tuning(folder: Path) -> Tuning:
    return read_versioned(folder / STATE, Tuning, FORMAT_VERSION)


def load_scores(run_folder: Path) -> Scores:
    return read_versioned(run_folder / ANSWERS, Scores, FORMAT_VERSION)
