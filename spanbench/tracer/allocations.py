"""From an allocator's events to each operator's memory attributes."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from spanbench.tracer.tree import NO_PARENT, nest


class Allocation(NamedTuple):
    thread: int
    time_ns: int
    size_bytes: int
    """Negative when memory is freed."""
    on_host: bool


class Timed(Protocol):
    @property
    def thread(self) -> int: ...
    @property
    def start_ns(self) -> int: ...
    @property
    def end_ns(self) -> int: ...


def memory_attributes(
    operators: Sequence[Timed], allocations: Sequence[Allocation]
) -> dict[int, dict[str, int]]:
    """For each operator that allocates while it is the innermost one running, by its position.

    `in_use_bytes` is the level as it starts and `peak_bytes` the highest that it reaches, both
    counted from the start of the call. So a spike shows, however soon it is freed. Beside an
    accelerator's allocator, the host's has names that start with `op.host_`.

    Both lists are in order of start, with outer operators first.
    """
    # Of equal spans the later is the outer, so the operators go last, and outermost last.
    places = [(each.thread, each.time_ns, each.time_ns) for each in allocations]
    places += [(each.thread, each.start_ns, each.end_ns) for each in reversed(operators)]
    around = nest(*np.array(places, dtype=np.int64).reshape(-1, 3).T).tolist()
    has_accelerator = not all(each.on_host for each in allocations)
    found: dict[int, dict[str, int]] = defaultdict(dict)
    for on_host in (False, True):
        prefix = "op.host_" if on_host and has_accelerator else "op."
        own = [n for n, each in enumerate(allocations) if each.on_host == on_host]
        times_ns = [allocations[n].time_ns for n in own]
        levels = [0, *accumulate(allocations[n].size_bytes for n in own)]
        for number, level in zip(own, levels[1:], strict=True):
            place, size_bytes = around[number], allocations[number].size_bytes
            while NO_PARENT < place < len(allocations):
                place = around[place]
            if size_bytes <= 0 or place == NO_PARENT:
                continue
            operator = len(places) - 1 - place
            before = levels[bisect_left(times_ns, operators[operator].start_ns)]
            known = found[operator]
            known |= {
                f"{prefix}allocated_bytes": known.get(f"{prefix}allocated_bytes", 0) + size_bytes,
                f"{prefix}in_use_bytes": before,
                f"{prefix}peak_bytes": max(known.get(f"{prefix}peak_bytes", level), level),
            }
    return found
