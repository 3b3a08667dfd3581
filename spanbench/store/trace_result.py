"""Define the schema of `trace` in `result.json`."""

from pydantic import BaseModel

MAX_NOISE_RATIO = 1.05
"""An overhead is called noise only if its interval includes 1 and ends at or below this."""


class Overhead(BaseModel):
    """The overhead is traced predict time divided by untraced, with its 95% interval."""

    ratio: float
    low: float
    high: float
    pairs: int
    batch_size: int

    def in_words(self) -> str:
        if not self.low <= 1 <= self.high:
            return f"{self.ratio:.2f}x predict time"
        return (
            "within noise" if self.high <= MAX_NOISE_RATIO else f"uncertain, up to {self.high:.2f}x"
        )


class GpuLimits(BaseModel):
    """These limit a kernel's occupancy. All but `multiprocessors` are for one multiprocessor."""

    multiprocessors: int
    threads: int
    registers: int
    shared_memory_bytes: int
    blocks: int | None = None
    warp_size: int


class GpuTrace(BaseModel):
    source: str
    """The source is cupti, kineto, xla or import."""
    kernels: int
    unlaunched: int
    """This many kernels, copies and memsets have no recorded launch, and so no parent."""
    clock_offset_ns: int | None = None
    """This measured offset was added to the source's times. It is None if they were not shifted."""
    limits: GpuLimits | None = None


class Reading(BaseModel):
    """A reading is the value of one hardware counter, or the reason that it has none."""

    value: float | None
    unit: str
    scope: str
    unavailable: str | None = None


class Trace(BaseModel):
    level: str
    spans: int
    dropped: int
    orphans: int
    overhead: Overhead | None
    """This is None if the overhead was not measured, as for an imported trace."""
    unavailable: dict[str, str]
    """This gives the reason for each level that was asked for and could not be traced."""
    scored: bool
    """This is true if the spans come from the scored pass, and not from a separate one."""
    queries: int | None = None
    """The traced pass ran this many queries. The counts are None in an older or imported trace."""
    batches: int | None = None
    sampled_batches: int | None = None
    """This many of the batches are in the uniform sample, from which shares of time come."""
    slowest_queries: int | None = None
    """This many of the pass's slowest queries are all in the trace."""
    busy_share: float | None = None
    """A batch was running for this share of Offline's query. It is None if every batch is kept."""
    server_qps: float | None = None
    gpu: GpuTrace | None = None
    hardware: dict[str, Reading] | None = None
    competing_cores: float | None = None
    """Other processes used this many cores. It is None unless that could slow the traced calls."""

    @property
    def is_sampled(self) -> bool:
        """Whether the uniform sample holds only some of the pass's batches."""
        return (self.sampled_batches or 0) < (self.batches or 0)
