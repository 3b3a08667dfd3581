"""What a traced pass hands to the parent: flat events, with no tree and no ids."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

EVENT_WIDTH = 3
"""Site, start and end."""
GPU_WIDTH = 5
"""Site, start, end, thread or stream, and correlation id."""

BLOCK_PREFIX = "block:"
"""Marks a block among an operator's scopes."""

_AS_JSON = ("dropped", "gpu_origin", "batch_readings")

Column = NDArray[np.int64]
Attributes = tuple[tuple[str, str | int | float], ...]


@dataclass(frozen=True)
class Site:
    """A place in the code that makes spans, and all that those spans share."""

    name: str
    kind: str
    level: str
    layer: str | None = None
    attributes: Attributes = ()
    scopes: tuple[str, ...] = ()
    """For an operator of a graph: the layers and blocks around it, outermost first."""


@dataclass(frozen=True)
class Recording:
    """Times are Unix time. On each thread, events are in the order in which they ended."""

    sites: tuple[Site, ...]
    site: Column
    start_ns: Column
    end_ns: Column
    thread: Column
    call_ns: Column
    """For an operator of a graph, a moment within its `predict` call. Otherwise 0."""
    # One entry for each event of kind `batch`, in the same order.
    batch_size: Column
    batch_query_count: Column
    # The queries of each batch in turn, oldest first.
    query_issued_ns: Column
    query_sample_index: Column
    dropped: int
    gpu: Column = field(default_factory=lambda: np.empty((0, GPU_WIDTH), dtype=np.int64))
    """Calls of the runtime, and the device's work: a row each."""
    gpu_origin: dict[str, Any] = field(default_factory=dict)
    """The fields of `GpuTrace` that only the recording process knows."""
    batch_readings: list[dict[str, float]] = field(default_factory=list)
    """Each batch's hardware counters, if any were read."""

    def save(self, path: Path) -> None:
        arrays = {part.name: getattr(self, part.name) for part in fields(self)}
        arrays["sites"] = json.dumps([list(vars(site).values()) for site in self.sites])
        arrays |= {name: json.dumps(arrays[name]) for name in _AS_JSON}
        np.savez(path, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Recording":
        with np.load(path) as file:
            arrays = dict(file)
        sites = tuple(
            Site(name, kind, level, layer, tuple(map(tuple, attributes)), tuple(scopes))
            for name, kind, level, layer, attributes, scopes in json.loads(str(arrays.pop("sites")))
        )
        arrays |= {name: json.loads(str(arrays[name])) for name in _AS_JSON}
        return cls(sites=sites, **arrays)


def layer_site(path: str, layer: object) -> Site:
    kind = type(layer).__name__
    return Site(path or kind, "layer", "framework", path, (("layer.type", kind),))
