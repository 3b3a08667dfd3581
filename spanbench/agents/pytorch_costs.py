"""Each PyTorch operator's FLOPs and allocations, from one more call with a batch of its shape.

Counting FLOPs would slow the traced calls, and Kineto reports no allocation at all while it
records every thread.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from spanbench.agents.base import Predict, private_api
from spanbench.agents.kineto_events import HostEvent, host_events, kineto_profile
from spanbench.datasets.base import Array
from spanbench.tracer.recording import Attributes
from spanbench.tracer.tree import NO_PARENT, nest

_MEMORY = "[memory]"

BatchShape = tuple[tuple[int, ...], ...]
Occurrence = tuple[str, str, int]
"""An operator's name and shapes, and which such operator of its call it is."""


class Allocation(NamedTuple):
    thread: int
    time_ns: int
    size_bytes: int
    """Negative when memory is freed."""
    on_host: bool


class OperatorCosts:
    def __init__(self, predict: Predict) -> None:
        self._predict = predict
        self._examples: dict[BatchShape, Sequence[Array]] = {}
        self._costs: dict[BatchShape, dict[Occurrence, Attributes]] = {}

    def remember(self, shape: BatchShape, inputs: Sequence[Array]) -> None:
        self._examples.setdefault(shape, inputs)

    def of(self, shape: BatchShape) -> dict[Occurrence, Attributes]:
        if shape not in self._costs:
            with kineto_profile(with_flops=True, profile_memory=True) as profile:
                self._predict(self._examples[shape])
            self._costs[shape] = costs_in(profile)
        return self._costs[shape]


def costs_in(profile: Any) -> dict[Occurrence, Attributes]:
    """From a finished profile of one call, made with `with_flops` and `profile_memory`."""
    operators = [event for event in host_events(profile) if event.name != _MEMORY]
    memory = memory_attributes(operators, _allocations(profile))
    seen: Counter[tuple[str, str]] = Counter()
    costs: dict[Occurrence, Attributes] = {}
    for number, event in enumerate(operators):
        seen[event.name, event.shapes] += 1
        flops = {"op.flops": event.flops} if event.flops else {}
        occurrence = (event.name, event.shapes, seen[event.name, event.shapes])
        costs[occurrence] = tuple((flops | memory.get(number, {})).items())
    return costs


def memory_attributes(
    operators: Sequence[HostEvent], allocations: Sequence[Allocation]
) -> dict[int, dict[str, int]]:
    """For each operator that allocates while it is the innermost one running, by its position.

    `in_use_bytes` is the level as it starts and `peak_bytes` the highest that it reaches, both
    counted from the start of the call. So a spike shows, however soon it is freed. Beside an
    accelerator's allocator, the host's has names that start with `op.host_`.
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


def _allocations(profile: Any) -> list[Allocation]:
    """In order of time."""
    with private_api(f"PyTorch {torch.__version__}"):
        allocations = [
            Allocation(
                event.device_resource_id(),
                event.start_ns(),
                event.nbytes(),
                event.device_type().name in ("CPU", "MKLDNN", "IDEEP"),
            )
            for event in profile.kineto_results.events()
            if event.name() == _MEMORY
        ]
    return sorted(allocations, key=lambda each: each.time_ns)
