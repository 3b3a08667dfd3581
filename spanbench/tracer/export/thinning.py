"""Leaving whole levels or short spans out of an export."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanbench.tracer.tree import NO_PARENT, roots

_ALWAYS_KEPT = ("query", "batch", "failure")
"""These are the roots of the traces, and the spans that other queries link to."""


@dataclass(frozen=True)
class Thinning:
    """The spans to leave out."""

    levels: tuple[str, ...] = ()
    shorter_than_us: float = 0

    def __bool__(self) -> bool:
        return bool(self.levels or self.shorter_than_us)

    def flags(self) -> list[str]:
        flags = [word for level in self.levels for word in ("--skip-level", level)]
        return flags + ["--min-span-us", f"{self.shorter_than_us:g}"] * bool(self.shorter_than_us)


def thinned(table: pa.Table, thinning: Thinning) -> pa.Table:
    """Return the remaining spans. Each one's parent is its nearest ancestor that remains."""
    if not thinning:
        return table

    def among(column: str, values: tuple[str, ...]) -> np.ndarray:
        return np.asarray(pc.is_in(table[column], pa.array(values, pa.string())))

    duration_ns = table["end_ns"].to_numpy() - table["start_ns"].to_numpy()
    is_short = np.maximum(duration_ns, 0) < thinning.shorter_than_us * 1000
    kept = among("kind", _ALWAYS_KEPT) | ~(is_short | among("level", thinning.levels))
    parent = pc.index_in(table["parent_id"], value_set=table["span_id"]).fill_null(NO_PARENT)
    parent = parent.to_numpy().astype(np.int64)
    # Cutting the tree above each kept span makes a span's nearest kept one its root.
    above = roots(np.where(kept, NO_PARENT, parent))[parent]
    parent_ids = table["span_id"].take(pa.array(above, mask=(parent == NO_PARENT) | ~kept[above]))
    position = table.schema.get_field_index("parent_id")
    return table.set_column(position, "parent_id", parent_ids).filter(pa.array(kept))
