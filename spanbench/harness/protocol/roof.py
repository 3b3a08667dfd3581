"""The job that measures a device's peak FLOP/s and bandwidth."""

from dataclasses import dataclass

from spanbench.harness.protocol.wire import Job


@dataclass(frozen=True)
class RoofReading:
    flops_per_s: dict[str, float]
    """The peak for each type that could be measured."""
    bytes_per_s: list[tuple[int, float]]
    """Sizes of data in bytes, each with its bandwidth."""


@dataclass(frozen=True)
class RoofJob(Job[RoofReading]):
    backend: str
    device: str
    threads: int
    dtypes: tuple[str, ...]
