"""Turn any model that TensorFlow can run into one graph whose weights are constants."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from spanbench.agents.dtypes import commonest_dtype
from spanbench.agents.tensorflow import reader as files
from spanbench.agents.tensorflow.framework import tf
from spanbench.agents.tensorflow.primitives import TensorFlowPrimitives
from spanbench.agents.tensorflow.python_models import (
    intercepting_layers,
    is_keras,
    keras_call,
    load_python_model,
    without_recurrent_dropout,
)
from spanbench.agents.tensorflow.saved_model import load_saved_model
from spanbench.errors import InputError, SpanbenchError, one_line, unknown_name
from spanbench.models.artifact import Artifact
from spanbench.models.calling import bind_inputs, chosen_outputs, find_tensors, output_names
from spanbench.models.definitions import DEFINITIONS
from spanbench.tracer.fusion import GraphNode
from spanbench.tracer.operators import block_named_by, scopes_of


@dataclass(frozen=True)
class FrozenGraph:
    definition: Any
    inputs: list[str]
    outputs: list[str]
    layers: set[str] | None = None
    """The scopes that are layers, or None if that is unknown."""
    output_names: tuple[str, ...] = ()
    """The names of the outputs, if the model gives them names."""
    keras_scopes: dict[str, str] = field(default_factory=dict)
    """The layer that opened each scope. A layer's second call gets a scope with another name."""

    def scopes(self, node: str) -> tuple[str, ...]:
        """Return the paths of the layers around a node, outermost first."""
        names = node.split("/")[:-1]
        if self.keras_scopes:
            names = [
                self.keras_scopes.get(
                    "/".join(names[: depth + 1]), name if block_named_by(name) else ""
                )
                for depth, name in enumerate(names)
            ]
        return scopes_of(names, self.layers)

    def without_weights(self) -> "FrozenGraph":
        """Return a copy with only what tracing needs: names, types, inputs and equations."""
        outline = type(self.definition)()
        for node in self.definition.node:
            kept = {"equation": node.attr["equation"]} if "equation" in node.attr else {}
            outline.node.add(name=node.name, op=node.op, input=node.input, attr=kept)
        return replace(self, definition=outline)

    def nodes(self) -> dict[str, GraphNode]:
        return {
            node.name: GraphNode(node.op, [each.partition(":")[0] for each in node.input])
            for node in self.definition.node
        }

    def equations(self) -> dict[str, str]:
        """Return the equation of each `Einsum` node."""
        nodes = (node for node in self.definition.node if "equation" in node.attr)
        return {node.name: node.attr["equation"].s.decode() for node in nodes}

    def computed_dtype(self) -> str | None:
        """Return the type of most matrix products and convolutions.

        Under mixed precision, that differs from the type of the weights.
        """
        graph = self.definition
        nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
        types = (
            tf.as_dtype(node.attr["T"].type)
            for node in nodes
            if "T" in node.attr and any(part in node.op for part in ("Conv", "MatMul", "Einsum"))
        )
        return commonest_dtype((dtype.name, 1) for dtype in types if dtype.is_floating)


def input_specs(artifact: Artifact) -> list[Any]:
    return [
        tf.TensorSpec(
            [a if isinstance(a, int) else None for a in spec.with_batch(artifact.batch_size)],
            spec.dtype,
        )
        for spec in artifact.inputs
    ]


def frozen_graph(artifact: Artifact, dtype: str | None, outputs: list[str]) -> FrozenGraph:
    """Load or trace the model, and freeze its weights.

    `dtype` applies only to model definitions. `outputs` chooses among the model's named outputs,
    or among the nodes of a stored graph.
    """
    if artifact.format == "graphdef":
        return _stored_graph(artifact, outputs)
    layers, keras_scopes = None, dict[str, str]()
    if artifact.format == "definition":
        table = TensorFlowPrimitives(artifact.path, dtype or "float32")
        call = table.with_casts(DEFINITIONS[artifact.entry].build(table))
        layers = table.paths
    else:
        call = _python_call(artifact, keras_scopes)

    names: list[str] = []

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def chosen(result: Any) -> list[Any]:
        names[:] = output_names(result, outputs)
        # `tf.nest.flatten` would sort the keys, and so change which output is scored.
        return find_tensors(chosen_outputs(result, names), tf.Tensor)

    def flat(*inputs: Any) -> Any:
        return chosen(call(*inputs))

    try:
        traced = tf.function(flat, autograph=artifact.format == "factory")
        function = traced.get_concrete_function(*input_specs(artifact))
    except SpanbenchError:
        raise
    except Exception as error:
        given = ", ".join(map(str, artifact.inputs))
        cause = str(error).strip().rpartition("in user code:")[2]
        raise InputError(
            f"TensorFlow cannot trace the model on {given}: {type(error).__name__}: "
            f"{' '.join(cause.split())[-300:]}"
        ) from error
    if function.captured_inputs:
        function = _with_constant_weights(function)
    return FrozenGraph(
        function.graph.as_graph_def(),
        [tensor.name for tensor in function.inputs],
        [tensor.name for tensor in function.outputs],
        layers,
        tuple(names),
        keras_scopes,
    )


def _stored_graph(artifact: Artifact, outputs: list[str]) -> FrozenGraph:
    graph = files.load_frozen_graph(artifact)
    known = [node.name for node in graph.node]
    for name in outputs:
        if name.partition(":")[0] not in known:
            raise InputError(
                f"--option outputs: {unknown_name('node', name, files.final_nodes(graph))}"
            )
    outputs = outputs or files.final_nodes(graph)
    return FrozenGraph(
        graph,
        [f"{spec.name}:0" for spec in artifact.inputs],
        [name if ":" in name else f"{name}:0" for name in outputs],
        output_names=tuple(outputs),
    )


def _python_call(artifact: Artifact, keras_scopes: dict[str, str]) -> Callable[..., Any]:
    if artifact.format == "savedmodel":
        return load_saved_model(artifact)
    model = load_python_model(artifact)
    if is_keras(model):
        return _recording_scopes(model, keras_scopes)
    return bind_inputs(model, [spec.name for spec in artifact.inputs])


def _recording_scopes(model: Any, scopes: dict[str, str]) -> Callable[..., Any]:
    """Return a call of the Keras model that stores the name scope of each layer in `scopes`.

    TensorFlow adds scopes of its own, such as `batchnorm`, which must not be taken for layers.
    """

    def record(name: str, run_layer: Callable[[], Any]) -> Any:
        scopes.setdefault(tf.get_current_name_scope(), name)
        return run_layer()

    def call_model(*inputs: Any) -> Any:
        with intercepting_layers(model, record), without_recurrent_dropout(model):
            return keras_call(model)(*inputs)

    return call_model


def _with_constant_weights(function: Any) -> Any:
    """Turn variables and captured tensors into constants, so that Grappler can fold them."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    try:
        return convert_variables_to_constants_v2(function, lower_control_flow=False)
    except Exception as error:
        raise InputError(
            f"TensorFlow cannot freeze this model ({one_line(error, 200)}); look-up tables, "
            "variables that change and over 2 GB of weights are not supported"
        ) from error
