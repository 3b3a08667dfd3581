"""The job of a run's first child, which gets the model and data ready, and its outcome."""

from dataclasses import dataclass, field

from spanbench.agents.base import ModelRequest
from spanbench.agents.devices import GpuIdentity
from spanbench.conf.choices import Quantize, Scenario
from spanbench.conf.source import Source
from spanbench.datasets.base import DatasetRequest
from spanbench.harness.protocol.system import Serving, SystemSpec
from spanbench.harness.protocol.wire import Job
from spanbench.models.artifact import Artifact
from spanbench.store.output_checks import OutputChecks

NOT_FETCHED = Artifact(format="", path="")
"""What `ModelRequest.model` holds until the child has fetched the model."""


@dataclass(frozen=True)
class ModelChoice:
    source: Source
    trust_code: bool
    backend: str | None
    """If it is None, the child chooses by the type of object that the model's factory returns."""
    request: ModelRequest
    constants: dict[str, str] = field(default_factory=dict)
    unbatched: bool = False


@dataclass(frozen=True)
class DataChoice:
    dataset: str
    request: DatasetRequest
    """The child completes it with the model's inputs, preprocessor and tokenizer."""
    loaded_count: int | None
    """How many samples LoadGen holds in memory: all with 0, and those that fit with None."""
    is_scored: bool
    """An accuracy pass will follow, so every sample is checked and the data must have labels."""
    sample_seed: int | None = None
    """The seed that draws the loaded samples from the whole. With None, the first are loaded."""


@dataclass(frozen=True)
class QuantizeChoice:
    quantize: Quantize = Quantize.NONE
    calibration_count: int | None = None
    calibration_dir: str | None = None


@dataclass(frozen=True)
class BatchChoice:
    serving: Serving
    fixed_size: int | None
    """The only batch size that the model takes, if its manifest gives one."""
    may_grow: bool
    """Neither the user nor the scenario set the batch size, so it can rise to a fixed size."""
    may_shrink: bool
    """The user did not set the batch size, so it can be lowered if the samples are large."""


@dataclass(frozen=True)
class CalibrationRequest:
    """The load to calibrate for. Calibration chooses whatever is None."""

    scenario: Scenario
    samples_per_query: int
    server_qps: float | None
    server_bound_ns: int | None
    tries_server_rate: bool
    """A performance pass will follow, so a chosen Server rate is tested before it is used."""


@dataclass(frozen=True)
class Calibration:
    """How fast the system is, from a few short LoadGen tests."""

    query_ns: float
    """A typical query's latency. In Server the query is alone, and in Offline it is one batch."""
    samples_per_second: float
    """The throughput when the model is never idle."""
    server_qps: float | None = None
    server_bound_ns: int | None = None


@dataclass(frozen=True)
class Prepared:
    """What the first child found out, from which the parent sizes the passes."""

    system: SystemSpec
    dtype: str | None
    gpu: GpuIdentity
    versions: dict[str, str]
    dataset_size: int
    item_count: int
    """The number of items, which is what `--count` counts. An item can be several samples."""
    sample_count: int
    loaded_count: int
    shape_count: int
    data_fingerprint: str
    load_s: float
    """About how long a later child will take to load the model."""
    sample_load_s: float
    calibration: Calibration
    planned_memory_bytes: int | None = None
    end_token_ids: tuple[int, ...] = ()
    min_new_tokens: int = 0
    """The minimum that the agent applies, which may be the model's own, or 0 if it is unknown."""
    output_checks: OutputChecks | None = None
    held_out_items: tuple[int, ...] = ()
    """The data set's items that are kept for calibration. The counts above leave them out."""
    held_out_samples: tuple[int, ...] = ()
    calibration_fingerprint: str | None = None
    has_labels: bool = True
    """It is False if the data set says that it has nothing to score against."""


@dataclass(frozen=True)
class PrepareJob(Job[Prepared]):
    """Fetch, convert and load the model, check the samples, try the model out, and calibrate."""

    model: ModelChoice
    data: DataChoice
    batches: BatchChoice
    calibration: CalibrationRequest
    outputs_path: str
    scratch: str
    calibrates: bool = True
    quantizing: QuantizeChoice = QuantizeChoice()
