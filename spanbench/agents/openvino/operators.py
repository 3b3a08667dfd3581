"""Operators from OpenVINO's performance counters.

A counter holds only an operator's mean time since the model was compiled, cut to whole µs. So each
call is divided among the operators in the proportions of those means, in the order that they ran.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from time import perf_counter_ns
from typing import NamedTuple

from spanbench.agents.base import Predict
from spanbench.agents.openvino.compiled import PRODUCTS, CompiledModel
from spanbench.agents.openvino.layers import read_outline, scopes_by_node
from spanbench.datasets.base import Array
from spanbench.models.artifact import Artifact
from spanbench.tracer.clocks import wall_clock_offset_ns
from spanbench.tracer.operators import Capture, Operator
from spanbench.tracer.recording import Attributes


class _Call(NamedTuple):
    thread: int
    start_ns: int
    end_ns: int


class _Step(NamedTuple):
    kind: str
    mean_ns: int
    scopes: tuple[str, ...]
    attributes: Attributes


class OpenVinoProfiler:
    """Compiles the model again after each reading, because its counters cannot be reset."""

    def __init__(self, compile_model: Callable[[], CompiledModel], artifact: Artifact) -> None:
        self._compile, self._outline = compile_model, read_outline(artifact)
        self._model: CompiledModel | None = None
        self._calls: list[_Call] = []

    @contextmanager
    def capture(self) -> Iterator[Predict]:
        self._model = model = self._model or self._compile()

        def predict(inputs: Sequence[Array]) -> Sequence[Array]:
            start_ns = perf_counter_ns()
            outputs = model.predict(inputs)
            self._calls.append(_Call(threading.get_native_id(), start_ns, perf_counter_ns()))
            return outputs

        yield predict

    def results(self) -> Capture:
        model, calls, self._model, self._calls = self._model, self._calls, None, []
        if not (model and calls):
            return Capture([])
        steps, offset_ns = self._steps(model), wall_clock_offset_ns()
        mean_call_ns = sum(call.end_ns - call.start_ns for call in calls) / len(calls)
        # The means of one worker's counters can add up to more than the mean of all calls.
        whole_ns = max(mean_call_ns, sum(step.mean_ns for step in steps))
        operators = []
        for thread, start_ns, end_ns in calls:
            scale, call_ns = (end_ns - start_ns) / whole_ns, start_ns + offset_ns
            at_ns = call_ns
            for kind, mean_ns, scopes, attributes in steps:
                until_ns = at_ns + int(mean_ns * scale)
                operators.append(
                    Operator(kind, thread, at_ns, until_ns, call_ns, scopes, attributes)
                )
                at_ns = until_ns
        return Capture(operators)

    def _steps(self, model: CompiledModel) -> list[_Step]:
        nodes, steps = model.nodes(), []
        scopes = scopes_by_node(self._outline, nodes)
        for counter in model.last_request.get_profiling_info():
            mean_ns = counter.real_time // timedelta(microseconds=1) * 1000
            # A mean of 0 is a node that was fused away, or that takes under 1 µs.
            node = nodes.get(name := counter.node_name)
            if node and (mean_ns or node["layerType"] in PRODUCTS):
                kind = node["layerType"]
                details = (("op.type", kind), ("op.node", name), ("op.kernel", counter.exec_type))
                steps.append(_Step(kind, mean_ns, scopes[name], details))
        return steps
