"""Read operator events from TensorFlow's `RunMetadata`.

It reports every node, whereas TensorFlow's XPlane profiler omits cheap operators after warm-up.
"""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import time_ns
from typing import Any

import numpy as np

from spanbench.agents.base import Predict
from spanbench.agents.tensorflow.costs import GraphCosts
from spanbench.agents.tensorflow.framework import tf
from spanbench.agents.tensorflow.graph import FrozenGraph
from spanbench.datasets.base import Array
from spanbench.tracer.fusion import main_member
from spanbench.tracer.operators import Capture, Operator, shapes_text
from spanbench.tracer.recording import HAS_BODY, Attributes

_NOT_WORK = ("Const", "NoOp", "_Arg", "_Retval")
_WITH_BODY = re.compile(r"(Stateless)?(While|If|Case)|(Stateful)?PartitionedCall")
_TYPE = re.compile(r" = (\w+)\(")


class RunMetadataProfiler:
    """Profiles the calls of a session. If `graph` is None, the operators get no layers."""

    def __init__(self, traced_call: Callable[..., Any], graph: FrozenGraph | None) -> None:
        self._call = traced_call
        self._graph, self._nodes = graph, graph.nodes() if graph else {}
        self._calls: list[tuple[int, int, Any]] = []

    @contextmanager
    def capture(self) -> Iterator[Predict]:
        self._calls = []
        yield self._predict

    def results(self) -> Capture:
        operators, costs = [], GraphCosts(self._graph.equations() if self._graph else {})
        for thread, call_ns, buffer in self._calls:
            for device in tf.compat.v1.RunMetadata.FromString(buffer).step_stats.dev_stats:
                ran = {node.node_name for node in device.node_stats}
                costs.begin_call(device.node_stats)
                for node in device.node_stats:
                    kind = found[1] if (found := _TYPE.search(node.timeline_label)) else "NoOp"
                    if kind not in _NOT_WORK:
                        member = main_member(kind, node.node_name, self._nodes, ran)
                        cost = costs.of(node, kind)
                        operators.append(self._operator(node, kind, member, thread, call_ns, cost))
        return Capture(operators)

    def _predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        call_ns, metadata = time_ns(), tf.compat.v1.RunMetadata()
        outputs = self._call(*inputs, run_metadata=metadata)
        # Serialized, the metadata takes a tenth of the memory.
        self._calls.append((threading.get_native_id(), call_ns, metadata.SerializeToString()))
        return [np.asarray(output) for output in outputs]

    def _operator(
        self, node: Any, kind: str, member: str, thread: int, call_ns: int, cost: Attributes
    ) -> Operator:
        tensors = [output.tensor_description for output in node.output]
        attributes = {
            "op.type": kind,
            "op.node": node.node_name,
            "op.output_shapes": shapes_text([axis.size for axis in t.shape.dim] for t in tensors),
            "op.allocated_bytes": sum(memory.total_bytes for memory in node.memory),
        }
        known = tuple((key, value) for key, value in attributes.items() if value) + cost
        return Operator(
            kind,
            thread,
            node.all_start_nanos + node.op_start_rel_nanos,
            node.all_start_nanos + node.op_end_rel_nanos,
            call_ns,
            self._graph.scopes(member) if self._graph else (),
            (*known, HAS_BODY) if _WITH_BODY.fullmatch(kind) else known,
        )
