"""A comparison's tables, with a column for each contender."""

import json
import re
from collections.abc import Callable, Sequence

from pydantic import JsonValue

from spanbench.analysis.comparison.figures import TIME_PER_TOKEN
from spanbench.analysis.table import Cell, Column, Table, Unit
from spanbench.report.findings.comparison import (
    cost_interval_text,
    figures_of,
    interval_text,
    ratio_text,
)
from spanbench.report.findings.summary import describe_scores
from spanbench.report.units import counted, format_cell
from spanbench.store.comparison import Comparison, Contender, FigureRatio

_FINGERPRINT_DIGITS = 12


def contenders_table(comparison: Comparison) -> Table:
    """Return the main table. Rows that have no values are left out.

    The cells are formatted text, because each row has a different unit.
    """
    everyone = comparison.contenders
    pairs = {p.candidate: p for p in comparison.pairs if p.baseline == comparison.baseline}
    ratios = {name: ratio_text(pair.ratio) for name, pair in pairs.items()}
    intervals = {name: interval_text(pair.low, pair.high) for name, pair in pairs.items()}

    listed = [each.values for each in comparison.differences if each.setting == "backend"]
    backends = dict(zip((each.name for each in everyone), listed[0], strict=True)) if listed else {}

    def backend(each: Contender) -> Cell:
        return value_text("backend", backends[each.name])

    def figure(field: str, unit: Unit) -> Callable[[Contender], Cell]:
        return lambda each: format_cell(getattr(each, field), unit)

    def verdict(each: Contender) -> Cell:
        if pair := pairs.get(each.name):
            return pair.verdict
        if each.name == comparison.baseline and pairs:
            return "baseline"
        return "INVALID" if each.rounds_ns and not each.time_ns else _ending(each)

    def valid_rounds(each: Contender) -> Cell:
        return f"{sum(map(bool, each.rounds_ns))} of {len(each.rounds_ns)}"

    def ratios_in(name: str) -> dict[str, FigureRatio]:
        return {
            who: each
            for who, pair in pairs.items()
            for each in (*pair.figures, *pair.token_figures)
            if each.name == name
        }

    def serving_cost(each: Contender) -> Cell:
        if not (cost := pairs[each.name].serving_cost if each.name in pairs else None):
            return None
        span = cost_interval_text(cost)
        return format_cell(cost.added_ns, Unit.NS) + (f" ({span})" if span else "")

    def token_rate_ratio(each: Contender) -> Cell:
        if not (time := ratios_in(TIME_PER_TOKEN).get(each.name)):
            return None
        return _with_interval(
            1 / time.ratio, time.high and 1 / time.high, time.low and 1 / time.low
        )

    def metric_rows(name: str) -> dict[str, Callable[[Contender], Cell]]:
        texts = {who: _with_interval(f.ratio, f.low, f.high) for who, f in ratios_in(name).items()}
        label = re.sub("^time", "Time", name)
        return {
            label: lambda each: format_cell(each.metrics_ns.get(name), Unit.NS),
            f"{label} ratio": lambda each: texts.get(each.name),
        }

    metrics = dict.fromkeys(name for each in everyone for name in each.metrics_ns)
    uneven = len({len(each.rounds_ns) for each in everyone}) > 1 or not comparison.interleaved
    lost = any(None in each.rounds_ns for each in everyone)
    is_server = comparison.shared.get("scenario") == "Server"
    measures: dict[str, Callable[[Contender], Cell] | None] = {
        "Backend": None if set(backends.items()) <= {(n, n) for n in backends} else backend,
        comparison.metric.replace("time", "Time"): figure("time_ns", Unit.NS),
        "Time ratio": lambda each: ratios.get(each.name),
        "95% interval": lambda each: intervals.get(each.name),
        "Served minus local, mean": serving_cost,
        **{label: cell for name in metrics for label, cell in metric_rows(name).items()},
        "Verdict": verdict,
        "VALID rounds": valid_rounds if uneven or lost else None,
        **({} if "p99 latency" in metrics else {"p99 latency": figure("p99_ns", Unit.NS)}),
        # In Server, throughput is only the rate that the run was given.
        "Samples/s": None if is_server else figure("samples_per_second", Unit.NUMBER),
        "Tokens/s": None if is_server else figure("tokens_per_second", Unit.NUMBER),
        "Tokens/s ratio": token_rate_ratio,
        "Goodput/s": figure("goodput_per_second", Unit.NUMBER),
        "Failed requests": lambda each: f"{sum(each.errors.values()):,}" if each.errors else None,
        "Peak queries/s": figure("peak_qps", Unit.NUMBER),
        "Accuracy": _scores,
        "Scored on": _scored_on,
        "Equal predictions": _equal_predictions,
        "Largest difference": _largest_difference,
        "Load time": lambda each: each.load_s and format_cell(each.load_s * 1e9, Unit.NS),
        "Peak memory": figure("peak_memory_bytes", Unit.BYTES),
    }
    rows = [(name, [cell(each) for each in everyone]) for name, cell in measures.items() if cell]
    names = [each.name for each in everyone]
    return _side_by_side("Contenders", "", names, [row for row in rows if any(row[1])])


def _with_interval(ratio: float, low: float | None, high: float | None) -> str:
    return ratio_text(ratio) + (f" ({interval_text(low, high)})" if low else "")


def pairs_table(comparison: Comparison) -> Table:
    columns = [
        Column("candidate", "Candidate"),
        Column("baseline", "Against"),
        Column("name", "Figure"),
        Column("ratio", "Time ratio", Unit.RATIO),
        Column("low", "From", Unit.RATIO),
        Column("high", "To", Unit.RATIO),
        Column("verdict", "Verdict"),
    ]
    rows = [
        {"candidate": pair.candidate, "baseline": pair.baseline} | figure.model_dump()
        for pair in comparison.pairs
        for figure in (*figures_of(comparison, pair), *pair.token_figures)
    ]
    return Table("pairs", "Every pair", columns, rows)


def blocks_table(comparison: Comparison) -> Table | None:
    if not comparison.blocks:
        return None
    names = list(comparison.blocks[0].times_ns)
    rows = []
    for block in comparison.blocks:
        first_ns, *others_ns = block.times_ns.values()
        cells: list[Cell] = [format_cell(first_ns, Unit.NS) or "none"]
        for time_ns in others_ns:
            change = format_cell((time_ns or 0) - (first_ns or 0), Unit.NS)
            signed = change if change.startswith("-") else f"+{change}"
            cells.append(f"{format_cell(time_ns, Unit.NS) or 'none'} ({signed})")
        rows.append((block.path, cells))
    notes = ["Times are for one sample. Each is split by one traced pass, so it has no interval."]
    if any(None in block.times_ns.values() for block in comparison.blocks):
        notes.append("'none' means that the contender has no span with that path.")
    return _side_by_side("Where the difference is", "Block", names, rows, notes)


def differences_table(comparison: Comparison) -> Table | None:
    rows = [
        (each.setting, [value_text(each.setting, value) for value in each.values])
        for each in comparison.differences
    ]
    names = [each.name for each in comparison.contenders]
    return _side_by_side("What differs", "Setting", names, rows) if rows else None


def _side_by_side(
    title: str,
    corner: str,
    names: Sequence[str],
    rows: Sequence[tuple[str, Sequence[Cell]]],
    notes: Sequence[str] = (),
) -> Table:
    columns = [Column(str(number), name) for number, name in enumerate((corner, *names))]
    cells = [
        {str(number): cell or "" for number, cell in enumerate((label, *values))}
        for label, values in rows
    ]
    return Table(title.lower(), title, columns, cells, notes=notes, sortable=False)


def _ending(each: Contender) -> Cell:
    return each.status if each.status in ("failed", "interrupted") else None


def _scores(each: Contender) -> Cell:
    return describe_scores(each.accuracy.metrics) if each.accuracy else None


def _scored_on(each: Contender) -> Cell:
    return counted(each.accuracy.samples, "sample") if each.accuracy else None


def _equal_predictions(each: Contender) -> Cell:
    if not each.agreement or (share := each.agreement.equal_predictions) is None:
        return None
    count = each.agreement.predictions
    return f"{round(share * count):,} of {count:,}"


def _largest_difference(each: Contender) -> Cell:
    if not each.agreement or each.agreement.as_text:
        return None
    largest = each.agreement.largest_difference
    return "not comparable" if largest is None else f"{largest:.2g}"


def value_text(setting: str, value: JsonValue) -> str:
    if setting.endswith("_bytes") and isinstance(value, int):
        return format_cell(value, Unit.BYTES)
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return value[:_FINGERPRINT_DIGITS] if setting.endswith("fingerprint") else value
