"""The time that the model spends in each layer."""

import numpy as np

from spanbench.analysis.table import Table
from spanbench.analysis.trace.columns import ABSENT, Labels
from spanbench.analysis.trace.grouping import ROLE, as_roles, inherited, layer_paths
from spanbench.analysis.trace.nested_times import Selection, nested_table, operator_shapes
from spanbench.analysis.trace.span_tree import SpanTree, ViewUnavailableError, unavailable
from spanbench.analysis.views.base import Tab, View, ViewRequest, from_trace
from spanbench.conf.choices import TraceLevel
from spanbench.tracer.tree import NO_PARENT

_GROUPS = ("name", "type", "shape", ROLE)


def _table(tree: SpanTree, request: ViewRequest) -> Table:
    group, depth = request.group, request.depth
    chosen = tree.is_kind("layer") & tree.in_model
    if not chosen.any():
        raise unavailable(tree.result, "layers", TraceLevel.FRAMEWORK)
    names, types = layer_paths(tree, depth), tree.text_attribute("layer.type")
    if depth is not None:
        # A deeper layer is counted in the layer above it. If that is a container that is never
        # called, the deeper layer's span stands in for it.
        shallow = np.array([path.count(".") < depth for path in tree.layer.texts])[tree.layer.codes]
        caller = np.append(names.codes, ABSENT)[tree.above(chosen)]
        chosen &= shallow | (caller != names.codes)
        types = inherited(types, np.where(shallow, np.arange(tree.count), NO_PARENT))
    title, shapes = operator_shapes(tree, required=group == "shape")
    # A layer has no shapes of its own, so it shows those of its first operator.
    first = np.where(shapes.codes != ABSENT, np.arange(tree.count), np.inf)
    first = np.nan_to_num(tree.with_descendants(first, np.minimum), posinf=NO_PARENT)
    heading, shapes = "Layer", inherited(shapes, first.astype(np.int64))
    has_types = bool((types.codes[chosen] != ABSENT).any())
    if group == "type" and not has_types:
        raise ViewUnavailableError(
            "these layers have no types, because a graph keeps only their names; try --by op"
        )
    if group == ROLE:
        names = as_roles(tree, names)
    if by_type := group in ("type", "shape") and has_types:
        codes = np.where(types.codes == ABSENT, len(types.texts) + names.codes, types.codes)
        heading, names = "Type", Labels(codes, types.texts + names.texts)
    selection = Selection(
        kind="layer",
        noun="layer",
        heading=heading,
        chosen=chosen,
        frames=tree.model_calls,
        names=names,
        types=None if by_type else types,
        shapes=(title, shapes),
        by_shape=group == "shape",
    )
    return nested_table(tree, selection)


VIEW = View(
    name="layer",
    help="Which layers are slow?",
    build=from_trace(_table, "layers", TraceLevel.FRAMEWORK),
    aliases=("layers",),
    groups=_GROUPS,
    depth_groups=_GROUPS,
    tabs=(
        Tab("Layers", "self_ns", "Self time in the whole trace"),
        Tab("Layer types", "self_ns", "Self time in the whole trace", group="type"),
    ),
    order=20,
)
