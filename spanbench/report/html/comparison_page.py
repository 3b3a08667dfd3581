"""The page of a comparison."""

from dataclasses import replace
from pathlib import Path

from spanbench.analysis.table import Column, Table, Unit
from spanbench.report.findings import comparison as words
from spanbench.report.html.charts import (
    BAD,
    GOOD,
    NEUTRAL,
    Chart,
    axis,
    bar_chart,
    reference_line,
    shortened,
    time_unit,
)
from spanbench.report.html.page import Block, Facts, Page, Section
from spanbench.report.tables.comparison import (
    blocks_table,
    contenders_table,
    differences_table,
    pairs_table,
    value_text,
)
from spanbench.report.wording import Notice
from spanbench.store.comparison import Comparison, load_comparison

_RATIO_PX = 40
_VERDICT_COLOURS = {"faster": GOOD, "slower": BAD, "inconclusive": NEUTRAL}


def comparison_page(folder: Path) -> Page:
    comparison = load_comparison(folder)
    notices = words.statements(comparison)
    notices += [Notice("Warning", each, "warn") for each in words.warnings(comparison)]
    facts = [(name, value_text(name, value)) for name, value in comparison.environment.items()]
    settings: list[Block | None] = [differences_table(comparison), Facts("Environment", facts)]
    sections = [
        Section("Verdict", notices),
        Section("Side by side", _side_by_side(comparison)),
        Section("Confidence", _certainty(comparison), words.method(comparison)),
        Section("Blocks", _blocks(comparison)),
        Section("Settings and environment", list(filter(None, settings))),
    ]
    others = [each.name for each in comparison.contenders if each.name != comparison.baseline]
    faults: list[str] = [] if comparison.status == "ok" else [comparison.status]
    outcomes = {each.outcome for each in comparison.checks}
    faults += [f"check {each}" for each in ("failed", "undecided") if each in outcomes]
    return Page(
        f"{', '.join(others)} against {comparison.baseline}",
        sections,
        subtitle=words.title(comparison),
        badge=faults[0].upper() if faults else "",
        tone="bad" if faults else "",
    )


def _side_by_side(comparison: Comparison) -> list[Block]:
    """Give the token figures a table of their own, so that the verdict needs no scrolling."""
    table = contenders_table(comparison)
    label = table.columns[0].key
    tokens = [row for row in table.rows if "token" in row[label].lower()]
    others = replace(table, rows=[row for row in table.rows if row not in tokens])
    return (
        [others, replace(table, name="tokens", title="Tokens", rows=tokens)] if tokens else [others]
    )


def _certainty(comparison: Comparison) -> list[Block]:
    if not comparison.pairs:
        return []
    charts: list[Block] = [_ratios(comparison), _rounds(comparison)]
    return [*charts, pairs_table(comparison)] if len(comparison.pairs) > 1 else charts


def _ratios(comparison: Comparison) -> Chart:
    ratios = [
        (f"{pair.candidate}\n{figure.name}" if len(pair.figures) > 1 else pair.candidate, figure)
        for pair in comparison.pairs
        if pair.baseline == comparison.baseline
        for figure in (*words.figures_of(comparison, pair), *pair.token_figures)
    ]
    traces = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": name,
            "x": [figure.ratio],
            "y": [place],
            "marker": {"size": 11, "color": _VERDICT_COLOURS[figure.verdict]},
            "error_x": {
                "symmetric": False,
                "array": [(figure.high or figure.ratio) - figure.ratio],
                "arrayminus": [figure.ratio - (figure.low or figure.ratio)],
                "color": _VERDICT_COLOURS[figure.verdict],
            },
            "customdata": [[name, figure.verdict]],
            "hovertemplate": "%{customdata[0]}: %{x:.3f}x, %{customdata[1]}<extra></extra>",
        }
        for place, (name, figure) in enumerate(ratios)
    ]
    widest = max(1, *(figure.high or figure.ratio for _, figure in ratios))
    layout = {
        "showlegend": False,
        "xaxis": axis(f"time relative to {comparison.baseline}", range=[0, 1.1 * widest]),
        "yaxis": {
            "tickvals": list(range(len(ratios))),
            "ticktext": ["\n".join(map(shortened, name.split("\n"))) for name, _ in ratios],
            "range": [len(ratios) - 0.5, -0.5],
            "zeroline": False,
        },
        "shapes": [reference_line("x", 1, NEUTRAL)],
    }
    note = "Left of the line is faster. A 95% interval that crosses the line is inconclusive."
    height_px = max(Chart.height_px, _RATIO_PX * (len(ratios) + 2))
    return Chart("Time ratio", traces, layout, note, height_px, half_width=True)


def _rounds(comparison: Comparison) -> Chart:
    timed = [each for each in comparison.contenders if each.time_ns]
    unit, unit_ns = time_unit(max(each.time_ns or 0 for each in timed))
    traces = [
        {
            "type": "scatter",
            "mode": "lines+markers",
            "name": each.name,
            "x": list(range(1, len(each.rounds_ns) + 1)),
            "y": [time_ns and time_ns / unit_ns for time_ns in each.rounds_ns],
        }
        for each in timed
    ]
    most = max(len(each.rounds_ns) for each in timed)
    layout = {
        "xaxis": axis("round" if comparison.interleaved else "repeat", dtick=1 + most // 15),
        "yaxis": axis(f"{comparison.metric} ({unit})", rangemode="tozero"),
    }
    note = "Lines that move together show the machine drifting." if comparison.interleaved else ""
    return Chart("Each round", traces, layout, note, half_width=True)


def _blocks(comparison: Comparison) -> list[Block]:
    if not (table := blocks_table(comparison)):
        return []
    blocks = comparison.blocks
    unit, unit_ns = time_unit(max(ns or 0 for block in blocks for ns in block.times_ns.values()))
    series = {
        name: [(ns := block.times_ns[name]) and ns / unit_ns for block in blocks]
        for name in blocks[0].times_ns
    }
    paths = [block.path for block in blocks]
    chart = bar_chart("Time by block", paths, series, f"{unit} per sample", stacked=False)
    return [_with_numbers(table, comparison), chart]


def _with_numbers(table: Table, comparison: Comparison) -> Table:
    """Give each time and each change a column of numbers, which a reader can sort."""
    baseline, *others = comparison.blocks[0].times_ns
    columns = [Column("path", "Block"), Column("0", baseline, Unit.NS)]
    for number, name in enumerate(others, 1):
        change = "Change" if len(others) == 1 else f"Change in {name}"
        columns += [Column(f"{number}", name, Unit.NS), Column(f"{number}+", change, Unit.NS)]
    rows = []
    for block in comparison.blocks:
        first_ns, *others_ns = block.times_ns.values()
        rows.append(row := {"path": block.path, "0": first_ns})
        for number, time_ns in enumerate(others_ns, 1):
            row |= {f"{number}": time_ns, f"{number}+": (time_ns or 0) - (first_ns or 0)}
    notes = [note.replace("'none'", "An empty cell") for note in table.notes]
    return replace(table, columns=columns, rows=rows, notes=notes, sortable=True)
