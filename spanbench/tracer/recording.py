"""What a traced pass hands to the parent: flat events, with no tree and no ids."""

import json
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

EVENT_WIDTH = 3
"""Site, start and end."""

Column = NDArray[np.int64]


@dataclass(frozen=True)
class Site:
    """A place in the code that makes spans, and all that those spans share."""

    name: str
    kind: str
    level: str
    layer: str | None = None
    attributes: tuple[tuple[str, str | int], ...] = ()


@dataclass(frozen=True)
class Recording:
    """Times are Unix time. On each thread, events are in the order in which they ended."""

    sites: tuple[Site, ...]
    site: Column
    start_ns: Column
    end_ns: Column
    thread: Column
    # One entry for each event of kind `batch`, in the same order.
    batch_size: Column
    batch_query_count: Column
    # The queries of each batch in turn, oldest first.
    query_issued_ns: Column
    query_sample_index: Column
    dropped: int

    def save(self, path: Path) -> None:
        arrays = {part.name: getattr(self, part.name) for part in fields(self)}
        arrays["sites"] = json.dumps([astuple(site) for site in self.sites])
        np.savez(path, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Recording":
        with np.load(path) as file:
            arrays = dict(file)
        sites = tuple(
            Site(name, kind, level, layer, tuple(map(tuple, attributes)))
            for name, kind, level, layer, attributes in json.loads(str(arrays.pop("sites")))
        )
        return cls(sites=sites, dropped=int(arrays.pop("dropped")), **arrays)
