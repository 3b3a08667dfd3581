"""The schema of `trace` in `result.json`."""

from pydantic import BaseModel

NOISE = 1.05
"""An interval that reaches past this could hide a cost that matters."""


class Overhead(BaseModel):
    """Traced over untraced predict time, with its 95% interval."""

    ratio: float
    low: float
    high: float
    pairs: int
    batch_size: int

    def in_words(self) -> str:
        if not self.low <= 1 <= self.high:
            return f"{self.ratio:.2f}x predict time"
        return "within noise" if self.high <= NOISE else f"uncertain, up to {self.high:.2f}x"


class GpuLimits(BaseModel):
    """What bounds a kernel's occupancy. All but the first are for one multiprocessor."""

    multiprocessors: int
    threads: int
    registers: int
    shared_memory_bytes: int
    blocks: int | None = None
    warp_size: int


class GpuTrace(BaseModel):
    source: str
    """cupti, kineto, xla or import."""
    kernels: int
    unlaunched: int
    """Kernels, copies and memsets whose launch was not recorded, and which so have no parent."""
    clock_offset_ns: int | None = None
    """What was added to the source's times, as measured. None if they were kept."""
    limits: GpuLimits | None = None


class Reading(BaseModel):
    """One hardware figure: its value, or why it has none."""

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
    """None where it was not measured, as for an imported trace."""
    unavailable: dict[str, str]
    """Each level asked for that could not be had, with why."""
    scored: bool
    """Whether the spans are of the scored pass, and not of a pass of their own."""
    server_qps: float | None = None
    gpu: GpuTrace | None = None
    hardware: dict[str, Reading] | None = None
