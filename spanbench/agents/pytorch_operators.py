"""Operator events from PyTorch's Kineto profiler, and `record_function` regions."""

import re
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.profiler import record_function

from spanbench.agents.base import LevelUnavailableError, Predict, private_api
from spanbench.datasets.base import Array
from spanbench.tracer.operators import Capture, Operator, shapes_text
from spanbench.tracer.recorder import Recorder, wall_clock_offset_ns
from spanbench.tracer.recording import Attributes
from spanbench.tracer.tree import nest

_CLOCK_MARK = "spanbench.clock"
_MEMORY = "[memory]"
# The second form is a call of the CUDA runtime or driver.
_NOT_AN_OPERATOR = re.compile(r"profiler::|cu(da)?[A-Z]")

_BatchShape = tuple[tuple[int, ...], ...]
_Occurrence = tuple[str, str, int]
"""An operator's name and shapes, and which such operator of its call it is."""


class _Call(NamedTuple):
    shape: _BatchShape
    marks_ns: list[int]


class _Event(NamedTuple):
    name: str
    thread: int
    start_ns: int
    end_ns: int
    shapes: str
    flops: int
    allocated_bytes: int


class KinetoProfiler:
    def __init__(self, predict: Predict, compiled: bool) -> None:
        with private_api(f"PyTorch {torch.__version__}"):
            self._mark = torch._C._profiler._RecordFunctionFast
            # By default, only the thread that starts the profiler is recorded.
            self._config = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
            if compiled:
                from torch._inductor import config

                # Or the fused CPU kernels would not appear. It takes effect at compile time.
                config.cpp.enable_kernel_profile = True
        self._predict = predict
        self._profile: Any = None
        self._calls: dict[int, list[_Call]] = {}
        self._examples: dict[_BatchShape, Sequence[Array]] = {}
        self._costs: dict[_BatchShape, dict[_Occurrence, Attributes]] = {}

    @contextmanager
    def capture(self) -> Iterator[Predict]:
        self._calls = {}
        self._profile = _profile(experimental_config=self._config)
        with self._profile:
            yield self._marked_predict

    def results(self) -> Capture:
        events = _events(self._profile)
        to_our_clock = self._clock_map(events)
        events = [event for event in events if event.name != _CLOCK_MARK]
        starts_ns = to_our_clock([event.start_ns for event in events])
        ends_ns = to_our_clock([event.end_ns for event in events])
        seen: Counter[object] = Counter()
        operators = []
        for event, start_ns, end_ns in zip(events, starts_ns, ends_ns, strict=True):
            attributes: Attributes = (("op.type", event.name),)
            if event.shapes:
                attributes += (("op.input_shapes", event.shapes),)
            calls = self._calls.get(event.thread, [])
            moment_ns = start_ns - wall_clock_offset_ns()
            if number := bisect_right(calls, moment_ns, key=lambda call: call.marks_ns[0]):
                seen[place := (event.thread, number, event.name, event.shapes)] += 1
                costs = self._costs_of(calls[number - 1].shape)
                attributes += costs.get((event.name, event.shapes, seen[place]), ())
            operators.append(
                Operator(event.name, event.thread, start_ns, end_ns, 0, (), attributes)
            )
        return Capture(operators)

    def _marked_predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        call = _Call(tuple(array.shape for array in inputs), [])
        self._calls.setdefault(threading.get_native_id(), []).append(call)
        self._examples.setdefault(call.shape, inputs)
        # Twice, because the first is slow from cold caches and so brackets its reading loosely.
        for _ in range(2):
            with self._mark(_CLOCK_MARK):
                call.marks_ns.append(perf_counter_ns())
        outputs = self._predict(inputs)
        with self._mark(_CLOCK_MARK):
            call.marks_ns.append(perf_counter_ns())
        return outputs

    def _clock_map(self, events: Sequence[_Event]) -> Callable[[list[int]], list[int]]:
        """Kineto's clock drifts from ours by tens of µs, more than a small layer lasts.

        Each mark holds one reading of our clock, which pins the two together around every call.
        """
        marks = sorted(
            ((mark.start_ns + mark.end_ns) // 2, ours_ns, mark.end_ns - mark.start_ns)
            for thread, calls in self._calls.items()
            for mark, ours_ns in zip(
                (e for e in events if e.name == _CLOCK_MARK and e.thread == thread),
                (ours_ns for call in calls for ours_ns in call.marks_ns),
                strict=False,
            )
        )
        if len(marks) != sum(
            len(call.marks_ns) for calls in self._calls.values() for call in calls
        ):
            raise LevelUnavailableError("PyTorch's profiler lost events")
        theirs, ours, width = np.array(marks, dtype=np.int64).T
        tight = width <= 2 * np.quantile(width, 0.25)
        theirs, shift = theirs[tight], (ours + wall_clock_offset_ns() - theirs)[tight]

        def to_our_clock(times_ns: list[int]) -> list[int]:
            times = np.array(times_ns, dtype=np.int64)
            shifts = np.interp(times - theirs[0], theirs - theirs[0], shift).astype(np.int64)
            shifted: list[int] = (times + shifts).tolist()
            return shifted

        return to_our_clock

    def _costs_of(self, shape: _BatchShape) -> dict[_Occurrence, Attributes]:
        """FLOPs and allocations, from one more call with a batch of this shape.

        Counting FLOPs would slow the traced calls, and Kineto reports no allocation at all while
        it records every thread.
        """
        if shape not in self._costs:
            with _profile(with_flops=True, profile_memory=True) as profile:
                self._predict(self._examples[shape])
            self._costs[shape] = _costs(_events(profile))
        return self._costs[shape]


def _profile(**settings: Any) -> Any:
    profiler: Any = torch.autograd.profiler.profile
    return profiler(use_kineto=True, record_shapes=True, **settings)


def _events(profile: Any) -> list[_Event]:
    """In order of start, outer ones first. `profile.events()` takes 30 times as long."""
    with private_api(f"PyTorch {torch.__version__}"):
        events = [
            _Event(
                event.name(),
                event.device_resource_id(),
                event.start_ns(),
                event.end_ns(),
                shapes_text(filter(None, event.shapes())),
                event.flops(),
                event.nbytes(),
            )
            for event in profile.kineto_results.events()
            # A `record_function` is recorded at every level, so Kineto's would be a second copy.
            if not event.is_user_annotation() and not _NOT_AN_OPERATOR.match(event.name())
        ]
    return sorted(events, key=lambda event: (event.start_ns, -event.end_ns))


def _costs(events: Sequence[_Event]) -> dict[_Occurrence, Attributes]:
    """An allocation counts for the innermost operator that was running."""
    places = np.array([event[1:4] for event in events], dtype=np.int64).reshape(-1, 3)
    allocated: Counter[int] = Counter()
    for event, operator in zip(events, nest(*places.T).tolist(), strict=True):
        if event.name == _MEMORY and event.allocated_bytes > 0:
            allocated[operator] += event.allocated_bytes
    seen: Counter[tuple[str, str]] = Counter()
    costs: dict[_Occurrence, Attributes] = {}
    for number, event in enumerate(events):
        seen[event.name, event.shapes] += 1
        found = (("op.flops", event.flops), ("op.allocated_bytes", allocated[number]))
        occurrence = (event.name, event.shapes, seen[event.name, event.shapes])
        costs[occurrence] = tuple(pair for pair in found if pair[1])
    return costs


@contextmanager
def recording_record_functions(recorder: Recorder) -> Iterator[None]:
    """Without the profiler, so that these regions also appear at the levels that do not use it."""
    region: Any = record_function
    enter, leave = region.__enter__, region.__exit__
    started_ns: dict[tuple[int, int], list[int]] = {}

    def timed_enter(self: Any) -> Any:
        result = enter(self)
        started_ns.setdefault((threading.get_ident(), id(self)), []).append(perf_counter_ns())
        return result

    def timed_exit(self: Any, *error: Any) -> Any:
        if starts := started_ns.get((threading.get_ident(), id(self))):
            recorder.add_block(self.name, starts.pop())
        return leave(self, *error)

    region.__enter__, region.__exit__ = timed_enter, timed_exit
    try:
        yield
    finally:
        region.__enter__, region.__exit__ = enter, leave
