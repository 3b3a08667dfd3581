"""Each PyTorch operator's FLOPs and allocations, from one more call with a batch of its shape.

Counting FLOPs would slow the traced calls, and Kineto reports no allocation at all while it
records every thread.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from spanbench.agents.base import Predict
from spanbench.agents.kineto_events import HostEvent, host_events, kineto_profile
from spanbench.datasets.base import Array
from spanbench.tracer.recording import Attributes
from spanbench.tracer.tree import nest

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
            self._costs[shape] = _costs(host_events(profile))
        return self._costs[shape]


def _costs(events: Sequence[HostEvent]) -> dict[Occurrence, Attributes]:
    """An allocation counts for the innermost operator that was running."""
    places = np.array([event[1:4] for event in events], dtype=np.int64).reshape(-1, 3)
    allocated: Counter[int] = Counter()
    for event, operator in zip(events, nest(*places.T).tolist(), strict=True):
        if event.name == _MEMORY and event.allocated_bytes > 0:
            allocated[operator] += event.allocated_bytes
    seen: Counter[tuple[str, str]] = Counter()
    costs: dict[Occurrence, Attributes] = {}
    for number, event in enumerate(events):
        seen[event.name, event.shapes] += 1
        found = (("op.flops", event.flops), ("op.allocated_bytes", allocated[number]))
        occurrence = (event.name, event.shapes, seen[event.name, event.shapes])
        costs[occurrence] = tuple(pair for pair in found if pair[1])
    return costs
