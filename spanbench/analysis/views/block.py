"""The time spent in each generation step, and in each region that the user has named."""

from spanbench.analysis.table import Table
from spanbench.analysis.trace.nested_times import Selection, nested_table, to_depth
from spanbench.analysis.trace.span_tree import SpanTree, ViewUnavailableError, unavailable
from spanbench.analysis.views.base import Tab, View, ViewRequest, from_trace
from spanbench.conf.choices import TraceLevel
from spanbench.store.traits import trace_traits
from spanbench.tracer.tree import NO_PARENT


def _table(tree: SpanTree, request: ViewRequest) -> Table:
    chosen, frames = tree.is_kind("block", "step"), tree.model_calls
    # A block can lie outside the model's call: in post-processing, or around a profiled call.
    wider = batches if (batches := tree.is_kind("batch")).any() else tree.outermost(chosen | frames)
    if (chosen & ~tree.in_model & (tree.nearest(wider) != NO_PARENT)).any():
        frames = wider
    chosen &= tree.nearest(frames) != NO_PARENT
    if not chosen.any():
        if request.open_with_slowest().is_kind("block").sum() > tree.is_kind("block").sum():
            raise ViewUnavailableError(
                "this run has blocks only in its slowest queries, which are not part of the "
                "uniform sample; use --by tail"
            )
        # A graph's blocks are derived from its operators, so they need a deeper trace.
        graph = trace_traits(tree.result).blocks_from_operators
        level = TraceLevel.FRAMEWORK if graph else TraceLevel.MODEL
        raise ViewUnavailableError(
            f"{unavailable(tree.result, 'blocks', level)}. "
            'To name a region of the model, wrap it in `with spanbench.block("name"):`'
        )
    chosen = to_depth(tree, chosen, request.depth)
    return nested_table(tree, Selection("block", "block", "Block", chosen, frames, tree.name))


VIEW = View(
    name="block",
    help="What do named regions and generation steps cost?",
    build=from_trace(_table, "blocks", TraceLevel.MODEL),
    aliases=("blocks",),
    groups=("name",),
    depth_groups=("name",),
    tabs=(Tab("Blocks", "self_ns", "Self time in the whole trace"),),
    order=40,
)
