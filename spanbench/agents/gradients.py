"""Sharing a backward pass's time among trainable tensors, by the forward graph alone.

`t_dw` is work that freezing the tensor would save. `t_dy` is work that earlier layers need all the
same. Agents describe their graph in these terms, and say which step each measured time is for.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from spanbench.datasets.base import Array
from spanbench.errors import InputError
from spanbench.store.gradients import Gradients, TensorTimes

WARM_UP_PASSES = 2
_UNUSED = "the outputs do not depend on them"


@dataclass(frozen=True)
class GradientJob:
    passes: int
    model_call: Callable[[], AbstractContextManager[None]]
    """To be held around each use of the model, so that a hang is noticed."""


@runtime_checkable
class TimesGradients(Protocol):
    def time_gradients(self, inputs: Sequence[Array], job: GradientJob) -> Gradients:
        """It may leave the model in training mode, with its running statistics changed."""


class Trainable(NamedTuple):
    name: str
    shape: tuple[int, ...]


class LayerCall(NamedTuple):
    """One call of a layer that calls no other."""

    name: str
    number: int


class Step(NamedTuple):
    """An operator of the forward pass. Steps are numbered in the order in which they ran."""

    inputs: Sequence[int]
    tensor: int | None = None
    """Set if this step only stands for that trainable tensor."""
    reads_data: bool = False
    layer: LayerCall | None = None


class LayerCalls:
    """Which layer made each step, from a counter of steps read as each layer starts and ends."""

    def __init__(self, counter: Callable[[], int]) -> None:
        self._counter = counter
        self._calls = 0
        self._innermost_start: int | None = None
        self.at: dict[int, LayerCall] = {}

    def enter(self) -> None:
        self._innermost_start = self._counter()

    def leave(self, name: str) -> None:
        if self._innermost_start is not None:
            self._calls += 1
            made = range(self._innermost_start, self._counter())
            self.at |= dict.fromkeys(made, LayerCall(name, self._calls))
        self._innermost_start = None


class Ledger:
    def __init__(self, tensors: Sequence[Trainable], steps: Sequence[Step]) -> None:
        self._tensors, self._steps = tensors, steps
        self.on_data: list[bool] = []
        """Whether each step's result depends on the model's inputs."""
        self.tensors_of: list[frozenset[int]] = []
        """The tensors that each step takes, directly or through steps that are not on data."""
        for step in steps:
            own = frozenset(() if step.tensor is None else (step.tensor,))
            taken = (self.tensors_of[before] for before in step.inputs if not self.on_data[before])
            self.tensors_of.append(own.union(*taken))
            self.on_data.append(step.reads_data or any(self.on_data[n] for n in step.inputs))
        self._owners = self._find_owners()
        self._t_dw_ns = [0.0] * len(tensors)
        self._t_dy_ns = [0.0] * len(tensors)
        self._unassigned_ns: Counter[str] = Counter()
        self._unmeasured: dict[int, str] = {}

    def size(self, tensors: Collection[int]) -> int:
        return sum(math.prod(self._tensors[tensor].shape) for tensor in tensors)

    def mark_unused(self, tensor: int) -> None:
        self._unmeasured[tensor] = _UNUSED

    def mark_opaque(self, step: int, operator: str) -> None:
        """Call before any charge: its gradients come from code that cannot be looked into."""
        for tensor in self.tensors_of[step]:
            self._unmeasured.setdefault(
                tensor, f"{operator} computes their gradients together with others"
            )

    def charge_t_dw(self, tensors: Collection[int], time_ns: float, operator: str) -> None:
        """Work that serves several tensors is shared equally."""
        if not tensors or not self._unmeasured.keys().isdisjoint(tensors):
            self.leave_unassigned(time_ns, operator)
            return
        for tensor in tensors:
            self._t_dw_ns[tensor] += time_ns / len(tensors)

    def charge_t_dy(self, step: int, time_ns: float, operator: str) -> None:
        if (owner := self._owners[step]) is None or owner in self._unmeasured:
            self.leave_unassigned(time_ns, operator)
        else:
            self._t_dy_ns[owner] += time_ns

    def leave_unassigned(self, time_ns: float, operator: str) -> None:
        self._unassigned_ns[operator] += round(time_ns)

    def result(self, passes: int, backward_ns: float) -> Gradients:
        """`backward_ns` is summed apart from the charges, so that a lost one would show."""
        added = self._weightless_layers()
        rows = [
            TensorTimes(
                name=self._tensors[tensor].name,
                shape=list(self._tensors[tensor].shape),
                t_dw_ns=None if tensor in self._unmeasured else round(self._t_dw_ns[tensor]),
                t_dy_ns=None if tensor in self._unmeasured else round(self._t_dy_ns[tensor]),
                added_layers=list(added.get(tensor, ())),
                why_unmeasured=self._unmeasured.get(tensor),
            )
            for tensor in self._in_order_of_use()
        ]
        return Gradients(
            passes=passes,
            backward_ns=round(backward_ns),
            tensors=rows,
            unassigned_ns=dict((+self._unassigned_ns).most_common()),
        )

    def _applies(self, step: int) -> frozenset[int]:
        return self.tensors_of[step] if self.on_data[step] else frozenset()

    def _find_owners(self) -> list[int | None]:
        """For each step on data, the tensor whose `t_dy` its backward work belongs to.

        That is the largest tensor that it applies, or else the last one applied on the way to it.
        """
        owners: list[int | None] = []
        last_applied: list[tuple[int, int] | None] = []
        first_in_layer: dict[LayerCall, tuple[int, int]] = {}
        for number, step in enumerate(self._steps):
            if applied := self._applies(number):
                largest = max(sorted(applied), key=lambda tensor: self.size([tensor]))
                owners.append(largest)
                last_applied.append((number, max(applied)))
                if step.layer:
                    first_in_layer.setdefault(step.layer, (number, largest))
            else:
                last = max(filter(None, (last_applied[n] for n in step.inputs)), default=None)
                owners.append(last[1] if last else None)
                last_applied.append(last)
        # What a layer does before it applies its weights, as a normalisation does, is its own.
        for number, step in enumerate(self._steps):
            if step.layer in first_in_layer and number < first_in_layer[step.layer][0]:
                owners[number] = first_in_layer[step.layer][1]
        return owners

    def _in_order_of_use(self) -> list[int]:
        used = [
            tensor for step in range(len(self._steps)) for tensor in sorted(self._applies(step))
        ]
        return list(dict.fromkeys([*used, *range(len(self._tensors))]))

    def _weightless_layers(self) -> dict[int | None, dict[str, None]]:
        numbered = list(enumerate(self._steps))
        weighted = {step.layer for number, step in numbered if self.tensors_of[number]}
        added: dict[int | None, dict[str, None]] = {}
        for number, step in numbered:
            if step.layer and step.layer not in weighted and self._owners[number] is not None:
                added.setdefault(self._owners[number], {})[step.layer.name] = None
        return added


def no_trainable_tensors(hint: str) -> InputError:
    return InputError(f"--backward: the model has no trainable tensors; {hint}")


def no_gradient() -> InputError:
    return InputError(
        "--backward: no gradient leads from the model's outputs to its weights; "
        "return scores, not labels, and do not stop or detach them"
    )
