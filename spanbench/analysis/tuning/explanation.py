"""Split the difference between two traced candidates by layer and by operator."""

from collections.abc import Mapping

from spanbench.analysis.comparison.block_differences import block_differences, time_by_layer
from spanbench.analysis.views.registry import RunViews
from spanbench.store.run_folder import Run
from spanbench.store.tuning import Explanation, OperatorTime

_SHOWN_OPERATORS = 4


def explain(runs: Mapping[str, Run]) -> Explanation | None:
    """Compare the second run with the first. Return None if the traces show nothing to compare."""
    sides = {name: side for name, run in runs.items() if (side := time_by_layer(run))}
    blocks = block_differences(sides, one_model=True) if len(sides) == len(runs) else []
    operators = {name: found for name, run in runs.items() if (found := _slowest_operators(run))}
    if not (blocks or operators):
        return None
    reference, candidate = runs
    return Explanation(reference=reference, candidate=candidate, blocks=blocks, operators=operators)


def _slowest_operators(run: Run) -> list[OperatorTime]:
    if not (run.trace and (table := RunViews(run).table_if_any("op"))):
        return []
    rows = table.sorted_by("self_ns").rows[:_SHOWN_OPERATORS]
    total_ns = table.figure("model_ns")
    return [OperatorTime(name=row["name"], share=row["self_ns"] / total_ns) for row in rows]
