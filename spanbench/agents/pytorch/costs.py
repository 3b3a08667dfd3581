"""Measuring each PyTorch operator's costs and allocations, in an extra call for each batch shape.

They need a call of their own because counting FLOPs would slow the traced calls, and Kineto reports
no allocations while it records every thread.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from spanbench.agents.base import Predict, private_api
from spanbench.agents.operator_costs import Cost, cost_attributes
from spanbench.agents.pytorch.cost_rules import on_gpu, operator_cost
from spanbench.agents.pytorch.kineto_events import HostEvent, host_events, kineto_profile
from spanbench.datasets.base import Array
from spanbench.tracer.allocations import Allocation, memory_attributes
from spanbench.tracer.recording import Attributes
from spanbench.tracer.tree import NO_PARENT

_MEMORY = "[memory]"

BatchShape = tuple[tuple[int, ...], ...]
_Place = tuple[int, str, str, int]
"""Where an operator is in a call's tree: its parent's place number, its name, its input shapes, and
its rank among the siblings that have the same name and shapes."""


class OperatorCosts:
    def __init__(self, predict: Predict) -> None:
        self._predict = predict
        self._examples: dict[BatchShape, Sequence[Array]] = {}
        self._costs: dict[object, dict[int, Attributes]] = {}
        self._places: dict[_Place, int] = {}

    def remember(self, shape: BatchShape, inputs: Sequence[Array]) -> None:
        """Keep the latest batch of each shape. The first may be a made-up one, from the probe."""
        self._examples[shape] = inputs

    def of_call(self, shape: BatchShape, operators: Sequence[HostEvent]) -> list[Attributes]:
        """Return the costs of one traced call's operators, which are given in order of start."""
        inputs = self._examples[shape]
        # The layout of its inputs decides which operators a convolution runs.
        layout = (shape, *(getattr(array, "strides", ()) for array in inputs))
        if layout not in self._costs:
            self._costs[layout] = self._measure(inputs)
        return [self._costs[layout].get(place, ()) for place in self._places_of(operators)]

    def _measure(self, inputs: Sequence[Array]) -> dict[int, Attributes]:
        with kineto_profile(profile_memory=True) as profile:
            self._predict(inputs)
        operators = host_events(profile)
        allocations = _allocations(profile)
        memory = memory_attributes(operators, allocations)
        with private_api(f"PyTorch {torch.__version__}"):
            costs = _outermost_costs(profile, operators, allocations)
        return {
            place: (*cost_attributes(costs.get(number)), *memory.get(number, {}).items())
            for number, place in enumerate(self._places_of(operators))
        }

    def _places_of(self, operators: Sequence[HostEvent]) -> list[int]:
        """Return a number for each operator that identifies it in every call.

        Name and shapes are not enough, as most allocations are an `aten::empty` with no shapes.
        The number follows the tree, so an operator that runs in only one call can displace only
        its siblings of the same name.
        """
        places: list[int] = []
        seen: Counter[tuple[int, str, str]] = Counter()
        around: list[tuple[int, int]] = []
        for event in operators:
            while around and around[-1][0] < event.end_ns:
                around.pop()
            seen[kin := (around[-1][1] if around else NO_PARENT, event.name, event.shapes)] += 1
            places.append(self._places.setdefault((*kin, seen[kin]), len(self._places)))
            around.append((event.end_ns, places[-1]))
        return places


def _outermost_costs(
    profile: Any, operators: Sequence[HostEvent], allocations: Sequence[Allocation]
) -> dict[int, Cost]:
    """Return the known costs by operator number. What runs inside a counted operator has none."""
    events = {(event.name(), event.start_ns()): event for event in profile.kineto_results.events()}
    times_ns = [each.time_ns for each in allocations]
    held_bytes = [0, *accumulate(each.size_bytes for each in allocations)]
    uses_gpu = not all(each.on_host for each in allocations)
    costs: dict[int, Cost] = {}
    counted_until_ns = 0
    for number, operator in enumerate(operators):
        if operator.end_ns <= counted_until_ns:
            continue
        kept_bytes = (
            held_bytes[bisect_right(times_ns, operator.end_ns)]
            - held_bytes[bisect_left(times_ns, operator.start_ns)]
        )
        cost = operator_cost(events[operator.name, operator.start_ns], max(0, kept_bytes))
        if cost is None:
            continue
        if cost.moved_bytes:
            counted_until_ns = operator.end_ns
        # Users know a convolution by its wrapper, such as `aten::conv2d`, so that gets the cost.
        caller = operators[number - 1]
        is_wrapped = caller.name.startswith("aten::conv") and caller.end_ns >= operator.end_ns
        owner = number - 1 if number and cost.flops and is_wrapped else number
        costs[owner] = on_gpu(cost, operator.name) if uses_gpu else cost
    return costs


def _allocations(profile: Any) -> list[Allocation]:
    """Return the profile's allocations and frees, in order of time."""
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
