"""Each PyTorch operator's FLOPs and allocations, from one more call with a batch of its shape.

Counting FLOPs would slow the traced calls, and Kineto reports no allocation at all while it
records every thread.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from spanbench.agents.base import Predict, private_api
from spanbench.agents.kineto_events import host_events, kineto_profile
from spanbench.datasets.base import Array
from spanbench.tracer.allocations import Allocation, memory_attributes
from spanbench.tracer.recording import Attributes

_MEMORY = "[memory]"

BatchShape = tuple[tuple[int, ...], ...]
Occurrence = tuple[str, str, int]
"""An operator's name and shapes, and which such operator of its call it is."""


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
