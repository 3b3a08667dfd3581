"""The jobs that a child can do once the system is prepared, and their outcomes."""

from dataclasses import dataclass, field

from spanbench.accuracy.base import Score
from spanbench.conf.choices import TraceLevel
from spanbench.harness.protocol.events import Phase
from spanbench.harness.protocol.loadgen_test import LoadGenTest
from spanbench.harness.protocol.requests import ClientLog
from spanbench.harness.protocol.system import SystemSpec
from spanbench.harness.protocol.wire import Job
from spanbench.tracer.flight import Retention
from spanbench.tracer.overhead import Ratio
from spanbench.tracer.recorder import LARGE_SAMPLE


@dataclass(frozen=True)
class TraceJob:
    """The part of a timed job or a profile job that asks for a trace."""

    level: TraceLevel
    recording_path: str
    batch_size: int
    """The batch size at which the overhead is measured."""
    scored_batches: int | None
    """The expected number of batches if this is the scored pass, which must not be shortened."""
    retention: Retention = LARGE_SAMPLE
    limit_s: float | None = None
    """The time after which a separate pass ends, unless the user chose its length."""


@dataclass(frozen=True)
class Traced:
    """What tracing cost, and what it could not record. The recording itself is in a file."""

    overhead: Ratio | None
    unavailable: dict[str, str]
    """The reason for each trace level that is missing."""
    max_batches: int | None
    """How many batches the profiler can hold, if one is used."""
    server_qps: float | None = None
    unavailable_counters: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TimedOutcome:
    load_s: float
    peak_memory_bytes: int
    wall_clock_offset_ns: int
    """What to add to the child's `perf_counter_ns` readings to get Unix time."""
    compilations: int | None
    samples_changed: bool
    """The model wrote to the loaded samples during the pass."""
    traced: Traced | None
    client: ClientLog | None = None


@dataclass(frozen=True)
class TimedJob(Job[TimedOutcome]):
    """Run one LoadGen performance test, traced or not."""

    system: SystemSpec
    test: LoadGenTest
    phase: Phase
    timings_path: str
    trace: TraceJob | None = None


@dataclass(frozen=True)
class AccuracyJob(Job[Score]):
    """Answer every sample once, and score LoadGen's log."""

    system: SystemSpec
    test: LoadGenTest
    is_scored: bool = True
    """If it is False, only the log is wanted, and the score has no metrics."""


@dataclass(frozen=True)
class Profiled:
    traced: Traced
    calls: int
    """The number of calls made. It is lower than the job's if the profiler cannot hold them all."""


@dataclass(frozen=True)
class ProfileJob(Job[Profiled]):
    """Trace a few calls of the model, with no LoadGen."""

    system: SystemSpec
    sample_count: int
    calls: int
    trace: TraceJob


@dataclass(frozen=True)
class BackwardJob(Job[None]):
    """Time a few backward passes, and write their times to a file."""

    system: SystemSpec
    sample_count: int
    passes: int
    gradients_path: str


@dataclass(frozen=True)
class Answers:
    """How the responses of a performance test compare with those of the accuracy pass."""

    compared: int
    rounded: int
    """How many differ only as much as floating-point sums in another order do."""
    wrong: int
    first_wrong_sample: int | None
    are_near_ties: bool
    """The wrong responses are so few, and change the score so little, that rounding explains it."""
    scores: tuple[str, ...]
    """Each log's score over the logged samples, if some responses differ and that is harmless."""
    not_finite: int = 0
    """How many hold NaN or infinity, and so cannot be right even if the two logs match."""


@dataclass(frozen=True)
class AnswersJob(Job[Answers]):
    """Compare the responses in two accuracy logs, for TEST01."""

    system: SystemSpec
    reference_log: str
    test_log: str
    output_dtype: str | None
    """The type of the model's output, for a data set that sends it unchanged as the response."""
    compute_dtype: str | None
    scratch: str


@dataclass(frozen=True)
class Repeats:
    """Each batch's time when the model first saw it, and when it saw it again."""

    first_ns: tuple[int, ...]
    again_ns: tuple[int, ...]


@dataclass(frozen=True)
class RepeatJob(Job[Repeats]):
    """Time new samples against repeated ones, to find a cache for TEST04."""

    system: SystemSpec
    loaded_count: int


@dataclass(frozen=True)
class CuptiOutcome:
    problem: str | None


@dataclass(frozen=True)
class CuptiJob(Job[CuptiOutcome]):
    """Launch a known kernel on one GPU and check that CUPTI reports it, for `doctor`."""

    ordinal: int
