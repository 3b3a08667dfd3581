"""Find the layer of a scored tail's cause, if the traced pass had the same stalls."""

import math
from dataclasses import dataclass

import numpy as np

from spanbench.analysis.tail.timing import typical_delay_ns
from spanbench.analysis.tail.traced import TracedBatches
from spanbench.analysis.trace.intervals import Floats, Mask

_LIKE_SIZE = 2
"""A traced stall is like a scored one if neither is this many times the other."""
_LEAST_STALLS, _PLENTY = 3, 20
_LEAST_FREQUENCY = 0.2
_ONE_PLACE = 0.6


@dataclass(frozen=True)
class Place:
    name: str
    kind: str
    trace_ids: list[str]


@dataclass(frozen=True)
class Stalls:
    """The scored batches that one cause slowed by about the same time."""

    size_ns: float
    count: int

    @classmethod
    def among(cls, added_ns: Floats) -> "Stalls":
        size_ns = typical_delay_ns(added_ns)
        return cls(size_ns, int(cls(size_ns, 0).are_like(added_ns).sum()))

    def are_like(self, added_ns: Floats) -> Mask:
        return (added_ns > self.size_ns / _LIKE_SIZE) & (added_ns < self.size_ns * _LIKE_SIZE)

    def resemble(self, other: "Stalls") -> bool:
        return abs(math.log(self.size_ns / other.size_ns)) < math.log(_LIKE_SIZE)


def reproduce(stalls: Stalls, traced: TracedBatches, length_ratio: float) -> bool:
    """Return whether the trace has such stalls, about as often.

    `length_ratio` is the traced pass's length over the scored pass's.
    """
    found = int(stalls.are_like(traced.beyond_ns.sum(axis=1)).sum())
    # The recorder keeps only so many slow queries, so there may have been more than are found.
    often = min(_PLENTY, _LEAST_FREQUENCY * stalls.count * length_ratio)
    # One stall in each of two passes may be two different accidents.
    return found >= max(1 if traced.is_scored else _LEAST_STALLS, often)


def place_of(stalls: Stalls, traced: TracedBatches) -> Place | None:
    """Return the one place in which most of the trace's stalls of this size lost their time."""
    total_ns = traced.beyond_ns.sum(axis=1)
    like = np.flatnonzero(stalls.are_like(total_ns))
    like = like[np.argsort(-total_ns[like])]
    column = int(np.argmax(lost_ns := traced.beyond_ns[like].sum(axis=0)))
    if lost_ns[column] < _ONE_PLACE * total_ns[like].sum() or not traced.is_place(column):
        return None
    there = like[np.argmax(traced.beyond_ns[like], axis=1) == column]
    return Place(traced.names[column], traced.kinds[column], traced.trace_ids(there))
