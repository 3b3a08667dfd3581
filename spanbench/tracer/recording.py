"""The flat list of events that a traced pass hands to the parent process, which builds the tree."""

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

EVENT_WIDTH = 3
"""An event is three integers: its site, start and end."""
GPU_WIDTH = 5
"""A GPU event is five integers: its site, start, end, thread or stream, and correlation id."""

BLOCK_PREFIX = "block:"
"""This prefix tells a block from a layer in an operator's scopes."""

HAS_BODY = ("op.has_body", 1)
"""This attribute marks a graph's loop or branch, whose time includes the operators of its body."""

KEPT_AS_SLOWEST = ("query.kept", "slowest")
"""This attribute marks the root of a trace that is not part of the uniform sample."""

_AS_JSON = ("dropped", "gpu_origin", "batch_readings", "counts")

Column = NDArray[np.int64]
Attributes = tuple[tuple[str, str | int | float], ...]


@dataclass(frozen=True)
class Site:
    """A place in the code that makes spans. It holds the fields that all of those spans share."""

    name: str
    kind: str
    level: str
    layer: str | None = None
    attributes: Attributes = ()
    scopes: tuple[str, ...] = ()
    """The layers and blocks around a graph's operator, outermost first."""


@dataclass(frozen=True)
class Recording:
    """The events of a pass, as columns with an entry for each event.

    Times are Unix time. On each thread, events are in the order in which they ended.
    """

    sites: tuple[Site, ...]
    site: Column
    """Each event's index into `sites`."""
    start_ns: Column
    end_ns: Column
    thread: Column
    call_ns: Column
    """A moment within the `predict` call of a graph's operator. Other events have 0."""
    # These two have an entry for each event of kind `batch`, in the same order.
    batch_size: Column
    batch_query_count: Column
    # These two list the queries of each batch in turn, oldest first.
    query_issued_ns: Column
    query_sample_index: Column
    dropped: int
    gpu: Column = field(default_factory=lambda: np.empty((0, GPU_WIDTH), dtype=np.int64))
    """A row for each call of the GPU's runtime, and for each kernel, copy and memset."""
    gpu_origin: dict[str, Any] = field(default_factory=dict)
    """The fields of `GpuTrace` that only the recording process knows."""
    batch_readings: list[dict[str, float]] = field(default_factory=list)
    """Each batch's hardware counters, if any were read."""
    batch_first_query: Column = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    """How many queries of the pass were answered before each batch's own."""
    batch_sampled: Column = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    """This is 1 for a batch of the uniform sample, and 0 for one that was kept for being slow."""
    counts: dict[str, int] = field(default_factory=dict)
    """The fields of `Trace` that count the whole pass, of which the events can be a part."""

    def is_kind(self, kind: str) -> NDArray[np.bool_]:
        """Return a mask of the events that are of this kind."""
        return np.array([site.kind == kind for site in self.sites], dtype=bool)[self.site]

    def with_events(
        self, site: Column, start_ns: Column, end_ns: Column, thread: Column
    ) -> "Recording":
        """Return a copy with these events added at the end."""
        return replace(
            self,
            site=np.concatenate([self.site, site]),
            start_ns=np.concatenate([self.start_ns, start_ns]),
            end_ns=np.concatenate([self.end_ns, end_ns]),
            thread=np.concatenate([self.thread, thread]),
            call_ns=np.concatenate([self.call_ns, np.zeros_like(site)]),
        )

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
    """Return the site of a layer. The model itself has an empty path, and is named by its class."""
    kind = type(layer).__name__
    return Site(path or kind, "layer", "framework", path, (("layer.type", kind),))
