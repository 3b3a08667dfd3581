"""A sweep's page: the load curves, the best settings, heat maps, operators and every cell."""

from dataclasses import replace
from pathlib import Path

from spanbench.analysis.load_curves import load_curves
from spanbench.analysis.served import is_served
from spanbench.analysis.sweep import SweepResults, open_sweep
from spanbench.report.findings.capacity import capacity_notices
from spanbench.report.html.load_charts import load_charts
from spanbench.report.html.page import Block, Page, Paragraph, Section, Tabs
from spanbench.report.html.sweep_charts import (
    METRICS,
    PEAK_METRIC,
    frontier_chart,
    heat_maps,
    operators_chart,
)
from spanbench.report.tables.sweep import (
    best_table,
    cautions,
    count_statuses,
    describe_shared,
    errors_in,
    operators_table,
    readable_cells_table,
)
from spanbench.report.wording import Notice


def sweep_page(folder: Path) -> Page:
    return page_for(open_sweep(folder))


def page_for(sweep: SweepResults) -> Page:
    measured = any(cell.speed for cell in sweep.cells)
    only_load_varies = list(sweep.state.axes) == [sweep.load_key]
    has_operators = measured and any(run.trace and not is_served(run) for run in sweep.runs)
    best = best_table(sweep) if sweep.has_settings_to_rank else None
    metrics = (PEAK_METRIC, *METRICS[1:]) if sweep.finds_peak else METRICS
    maps = Tabs({metric.title: heat_maps(sweep, metric) for metric in metrics})
    errors = [Notice(names, error, "bad") for error, names in errors_in(sweep).items()]
    all_ok = measured and all(cell.status == "ok" or cell.speed_over_bound for cell in sweep.cells)
    return Page(
        f"Sweep of {sweep.state.model_name}",
        [
            Section("Load", [*capacity_notices(sweep), *load_charts(load_curves(sweep))]),
            Section("Best settings", [best, frontier_chart(sweep)] if best else []),
            Section(
                "Heat maps",
                [maps] if measured and not only_load_varies else [],
                "A cell that is INVALID, failed or missing has no number and no colour.",
            ),
            Section("Cells", [replace(readable_cells_table(sweep), title="Every cell"), *errors]),
            Section("Operators", _operators(sweep) if has_operators else []),
            Section("Notes", [Paragraph(caution) for caution in cautions(sweep)]),
        ],
        subtitle=describe_shared(sweep),
        badge=count_statuses(sweep),
        tone="good" if all_ok else "warn" if any(c.status == "ok" for c in sweep.cells) else "bad",
    )


def _operators(sweep: SweepResults) -> list[Block]:
    if not any(cell.operators for cell in sweep.cells):
        return [
            Paragraph(
                "No cell's trace has operators. They need --trace-level library, "
                "and a backend that reports them."
            )
        ]
    return [operators_chart(sweep), operators_table(sweep)]
