"""Read operator events from ONNX Runtime's profiler."""

import itertools
import json
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from spanbench.agents.base import LevelUnavailableError, Predict
from spanbench.agents.onnxruntime.costs import OnnxCosts
from spanbench.agents.onnxruntime.layers import OnnxLayers, load_graph
from spanbench.agents.onnxruntime.sessions import BatchSizeOf, SessionPool
from spanbench.datasets.base import Array
from spanbench.errors import InputError
from spanbench.tracer.clocks import Interval, offset_within_calls_ns, wall_clock_offset_ns
from spanbench.tracer.operators import Capture, Operator, shapes_text
from spanbench.tracer.recording import HAS_BODY, Attributes

_NODE_SUFFIX = "_kernel_time"
_WITH_BODY = (
    "Loop",
    "If",
    "Scan",
    "SequenceMap",
    "BeamSearch",
    "GreedySearch",
    "Sampling",
    "WhisperBeamSearch",
)


@dataclass
class _ProfilingSession:
    session: Any
    optimized_path: Path
    calls_ns: dict[int, list[Interval]] = field(default_factory=dict)
    """The start and end of each call on `perf_counter_ns`, by the thread that made it."""


class OnnxRuntimeProfiler:
    """Profiles a model in sessions of its own.

    A session profiles from the moment it opens, and its profile can be read only once.
    """

    def __init__(
        self,
        open_session: Callable[[Path], Any],
        run: Callable[[Any, Sequence[Array]], Sequence[Array]],
        size_of: BatchSizeOf | None,
        model_path: str,
        scratch: Path,
    ) -> None:
        self._open_session, self._run, self._size_of = open_session, run, size_of
        self._model_path = model_path
        self._prefixes = (scratch / f"ort-{number}" for number in itertools.count())
        self._pool: SessionPool[_ProfilingSession] | None = None

    @contextmanager
    def capture(self) -> Iterator[Predict]:
        if self._pool is None:
            try:
                self._pool = SessionPool(self._open(), self._open, self._size_of)
            except InputError as problem:
                raise LevelUnavailableError(f"in the profiling session, {problem}") from problem
        pool = self._pool

        def predict(inputs: Sequence[Array]) -> Sequence[Array]:
            profiling = pool.for_batch(inputs)
            start_ns = perf_counter_ns()
            outputs = self._run(profiling.session, inputs)
            call_ns = (start_ns, perf_counter_ns())
            profiling.calls_ns.setdefault(threading.get_native_id(), []).append(call_ns)
            return outputs

        yield predict

    def results(self) -> Capture:
        assert self._pool
        captures = [self._read(profiling) for profiling in self._pool.sessions]
        self._pool = None
        return Capture(
            [operator for capture in captures for operator in capture.operators],
            sum(capture.dropped for capture in captures),
        )

    def _open(self) -> _ProfilingSession:
        prefix = next(self._prefixes)
        return _ProfilingSession(self._open_session(prefix), prefix.with_suffix(".onnx"))

    def _read(self, profiling: _ProfilingSession) -> Capture:
        path = Path(profiling.session.end_profiling())
        events = json.loads(path.read_bytes())
        layers, costs = _read_graphs(Path(self._model_path), profiling.optimized_path)
        scopes = cache(layers.scopes)
        path.unlink()
        profiling.optimized_path.unlink(missing_ok=True)

        runs_ns: dict[int, list[Interval]] = defaultdict(list)
        for event in events:
            if event["name"] == "model_run":
                runs_ns[event["tid"]].append(_times_ns(event))
        # The nth run on a thread is the nth call on it.
        pairs = [
            pair
            for thread, runs in runs_ns.items()
            for pair in zip(profiling.calls_ns.get(thread, ()), runs, strict=False)
        ]
        # The profile's own start time is accurate only to about 100 µs.
        shift_ns = offset_within_calls_ns(pairs) + wall_clock_offset_ns()

        operators, dropped = [], 0
        for event in events:
            if event["name"] == "profile_truncated":
                dropped += int(event["args"]["dropped_event_count"])
            elif event["cat"] == "Node" and event["name"].endswith(_NODE_SUFFIX):
                node, kind = event["name"].removesuffix(_NODE_SUFFIX), event["args"]["op_name"]
                thread, (start_ns, end_ns) = event["tid"], _times_ns(event)
                number = bisect_right(runs_ns[thread], start_ns, key=lambda run: run[0]) - 1
                call_ns = (
                    profiling.calls_ns[thread][number][0] + wall_clock_offset_ns()
                    if number >= 0
                    else start_ns + shift_ns
                )
                times_ns = (start_ns + shift_ns, end_ns + shift_ns, call_ns)
                attributes = _attributes(node, event["args"]) + costs.of(node, event["args"])
                operators.append(Operator(kind, thread, *times_ns, scopes(node, kind), attributes))
        return Capture(operators, dropped)


def _read_graphs(original_path: Path, optimized_path: Path) -> tuple[OnnxLayers, OnnxCosts]:
    original = load_graph(original_path)
    optimized = load_graph(optimized_path) if optimized_path.exists() else None
    layers = OnnxLayers(original, optimized)
    return layers, OnnxCosts(original, optimized or original, layers.source)


def _times_ns(event: dict[str, Any]) -> Interval:
    """Return an event's start and end, counted from the start of the profile."""
    return event["ts"] * 1000, (event["ts"] + event["dur"]) * 1000


def _attributes(node: str, details: dict[str, Any]) -> Attributes:
    found = {"op.type": details["op_name"], "op.node": node, "op.provider": details.get("provider")}
    for side in ("input", "output"):
        typed_shapes = details.get(f"{side}_type_shape", ())
        found[f"op.{side}_shapes"] = shapes_text(s for each in typed_shapes for s in each.values())
    found["op.output_bytes"] = int(details.get("output_size", 0))
    found["op.allocated_bytes"] = max(0, int(details.get("mem_in_use_delta", 0)))
    known = tuple((key, value) for key, value in found.items() if value)
    return (*known, HAS_BODY) if details["op_name"] in _WITH_BODY else known
