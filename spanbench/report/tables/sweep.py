"""A sweep's tables, and the cautions that go with them, for the terminal, CSV and HTML."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from spanbench.analysis.load_curves import load_curves
from spanbench.analysis.sweep import (
    CLOSE_SHARE,
    MISSING,
    NOT_POSSIBLE,
    SweepCell,
    SweepResults,
    Workload,
)
from spanbench.analysis.table import Cell, Column, Figure, Row, Table, Unit
from spanbench.conf.choices import Quantize, Scenario
from spanbench.conf.vary import BOUNDS, describe_values
from spanbench.report.findings.capacity import FIGURE_NAMES, capacity_notices
from spanbench.report.units import counted, duration_ns
from spanbench.report.wording import names_by_reason
from spanbench.store.result import setting
from spanbench.store.run_folder import Run

STATUS_WORDS = {
    "ok": "ok",
    "invalid": "INVALID",
    "failed": "failed",
    "out_of_memory": "out of memory",
    NOT_POSSIBLE: "not possible",
    MISSING: "missing",
}
_PEAK_COLUMN = Column("peak_qps", "Peak queries/s", Unit.NUMBER)
_SPEED_COLUMNS = (
    Column("samples_per_second", "Samples/s", Unit.NUMBER),
    Column("p50_ns", "p50", Unit.NS),
    Column("p99_ns", "p99", Unit.NS),
    Column("peak_memory_bytes", "Peak memory", Unit.BYTES),
)
_OVER_BOUND = "over a bound"
_TOKEN_COLUMNS = (
    Column("first_token_p99_ns", "TTFT p99", Unit.NS),
    Column("per_output_token_p99_ns", "TPOT p99", Unit.NS),
    Column("first_token_p50_ns", "TTFT p50", Unit.NS, optional=True),
    Column("per_output_token_p50_ns", "TPOT p50", Unit.NS, optional=True),
)
_REQUEST_COLUMNS = (
    Column("failed_requests", "Failed", Unit.COUNT),
    Column("goodput_per_second", "Goodput/s", Unit.NUMBER, optional=True),
    Column("requests", "Requests", Unit.COUNT, optional=True),
)
_READ_FIRST_WITH_TOKENS = (
    *("status", "peak_qps", "samples_per_second", "tokens_per_second"),
    *("first_token_p99_ns", "per_output_token_p99_ns", "failed_requests", "goodput_per_second"),
    *("first_token_p50_ns", "per_output_token_p50_ns"),
)
_SHOWN_SETTINGS = ("backend", "device", "dtype", "quantize", "scenario", "dataset")


def cells_table(sweep: SweepResults) -> Table:
    axes = sweep.state.axes
    numeric = {key for key in axes if all(map(_is_whole_number, axes[key]))}
    metrics = dict.fromkeys(
        name for run in sweep.runs if run.accuracy for name in run.accuracy.metrics
    )
    columns = [
        *(Column(key, key, Unit.COUNT if key in numeric else Unit.TEXT) for key in axes),
        Column("status", "Status"),
        *[_PEAK_COLUMN] * sweep.finds_peak,
        *_SPEED_COLUMNS,
        Column("tokens_per_second", "Tokens/s", Unit.NUMBER),
        *(Column(name, name, Unit.NUMBER) for name in metrics),
        Column("top_operator", "Top operator", optional=True),
        Column("top_operator_share", "Share", Unit.SHARE, optional=True),
        Column("node", "Node", optional=True),
        Column("mean_batch_size", "Mean batch", Unit.NUMBER, optional=True),
        Column("frontier", "Frontier", optional=True),
        Column("best", "Best", optional=True),
        Column("error", "Error", optional=True),
        Column("folder", "Folder", optional=True),
        Column("competing_cores", "Competing cores", Unit.NUMBER, optional=True),
        *_TOKEN_COLUMNS,
        *_REQUEST_COLUMNS,
        Column("client_was_the_limit", "Client was the limit", optional=True),
        Column("within_bounds", "Within the bounds", optional=True),
    ]
    workloads, curves = sweep.workloads() if sweep.choices else [], load_curves(sweep)
    frontier = {cell for workload in workloads for cell, _ in workload.frontier}
    best = {cell for workload in workloads for cell, _ in workload.ranked[:1]}
    if curves and not sweep.has_settings_to_rank:
        best = {curve.best.cell for curve in curves if curve.best}
    within = {point.cell: point.is_within for curve in curves for point in curve.points}
    rows = []
    for cell in sweep.cells:
        row: Row = {key: int(v) if key in numeric else v for key, v in cell.values.items()}
        if (workloads or curves) and (cell.speed or cell.speed_over_bound):
            row |= {"frontier": cell in frontier, "best": cell in best}
        if cell.speed or cell.speed_over_bound or cell.failed_requests:
            row["within_bounds"] = within.get(cell)
        rows.append(row | _measurements(cell))
    title = f"Sweep of {sweep.state.model_name}"
    figures = [Figure("folder", "Folder", Unit.TEXT, str(sweep.folder))]
    if len(curves) == 1:
        highest = curves[0].highest_within
        load = highest.load if highest and curves[0].bounds.given else None
        figures.append(Figure("most_load_within_bounds", "Most load", Unit.NUMBER, load))
    answers = [f"{each.title}. {each.text}".strip() for each in capacity_notices(sweep)]
    notes = [*cautions(sweep), *answers]
    return Table("sweep", title, columns, rows, describe_shared(sweep), figures, notes)


def _is_whole_number(text: str) -> bool:
    return text.isdecimal() and str(int(text)) == text


def _measurements(cell: SweepCell) -> Row:
    row: dict[str, Cell] = {"status": cell.status, "error": cell.error}
    row["competing_cores"] = cell.competing_cores
    row["failed_requests"] = cell.failed_requests
    row["client_was_the_limit"] = cell.client_was_the_limit
    if cell.record:
        row |= {"node": cell.record.node, "folder": cell.record.folder}
    if speed := cell.speed or cell.speed_over_bound:
        row |= vars(speed)
    if cell.run and cell.run.accuracy:
        row |= cell.run.accuracy.metrics
    for operator in cell.operators[:1]:
        row |= {"top_operator": operator.name, "top_operator_share": operator.share}
    return row


def readable_cells_table(sweep: SweepResults) -> Table:
    """Return the cells' table without the errors and the best cells, which are shown separately."""
    table = cells_table(sweep)
    hidden = ["error", "folder", "frontier", "best", "competing_cores"]
    hidden += ["client_was_the_limit", "within_bounds", *["requests"] * (not sweep.load_key)]
    columns = [column for column in table.columns if column.key not in hidden]
    rows = [
        row | {"status": describe_status(cell), "failed_requests": cell.failed_requests or None}
        for row, cell in zip(table.rows, sweep.cells, strict=True)
    ]
    notes = []
    if any(row.get("first_token_p99_ns") for row in rows):
        first = [*sweep.state.axes, *_READ_FIRST_WITH_TOKENS, *sweep.bounds.given]
        columns = _with_tokens_first(columns, first)
        notes.append("TTFT is the time to the first token, and TPOT is the time per later token.")
    return Table(table.name, table.title, columns, rows, table.source, notes=notes)


def _with_tokens_first(columns: Sequence[Column], first: Sequence[str]) -> list[Column]:
    """Order the columns so that a narrow terminal keeps the token times."""
    by_key = {column.key: column for column in columns}
    ordered = [by_key.pop(key) for key in first if key in by_key]
    return [*ordered, *(replace(column, optional=True) for column in by_key.values())]


def describe_status(cell: SweepCell) -> str:
    if cell.client_was_the_limit:
        return f"{status_word(cell)} (client)"
    return status_word(cell) + " (machine busy)" * bool(cell.competing_cores)


def status_word(cell: SweepCell) -> str:
    if cell.fell_behind:
        return "falling behind"
    return _OVER_BOUND if cell.speed_over_bound else STATUS_WORDS[cell.status]


def best_table(sweep: SweepResults) -> Table | None:
    """Return each workload's best setting, or None if there is nothing to choose between."""
    if not sweep.choices or not any(cell.speed for cell in sweep.cells):
        return None
    workloads = sweep.workloads()
    columns = [
        *(Column(key, key) for key in workloads[0].values),
        Column("setting", "Setting"),
        *(_PEAK_COLUMN if sweep.finds_peak else _SPEED_COLUMNS[0], _SPEED_COLUMNS[2]),
        *_TOKEN_COLUMNS[:2],
        Column("close", f"Within {CLOSE_SHARE:.0%}"),
    ]
    rows = [workload.values | _best_of(workload) for workload in workloads]
    title, notes = "Highest peak" if sweep.finds_peak else "Highest throughput", []
    if bounds_ns := sweep.bounds.given:
        title += " with " + " and ".join(
            f"{'p99' if figure == 'p99_ns' else f'p99 {FIGURE_NAMES[figure]}'} "
            f"within {duration_ns(bound_ns)}"
            for figure, bound_ns in bounds_ns.items()
        )
    elif not sweep.state.axes.keys() & set(BOUNDS):
        notes.append("--max-latency-ms picks the best setting under a bound.")
    if any(len(w.ranked) > 1 and w.ranked[0][1].ties_with(w.ranked[1][1]) for w in workloads):
        notes.append("Server cells that served the same rate are ranked by their p99.")
    if any(cell.competing_cores for cell in sweep.cells):
        notes.append("The machine was busy, so the best may be another setting when it is idle.")
    if any(row.get("close") for row in rows):
        notes.append("Each cell ran once. Use spanbench compare to tell close settings apart.")
    return Table("best", title, columns, rows, notes=notes)


def _best_of(workload: Workload) -> Row:
    if not workload.ranked:
        return {"setting": "none meets the bound" if workload.measured else "none was measured"}
    cell, speed = workload.ranked[0]
    return {
        "setting": workload.setting_of(cell),
        "samples_per_second": speed.samples_per_second,
        "peak_qps": speed.peak_qps,
        "p99_ns": speed.p99_ns,
        "first_token_p99_ns": speed.first_token_p99_ns,
        "per_output_token_p99_ns": speed.per_output_token_p99_ns,
        "close": "; ".join(map(workload.setting_of, workload.close_to_best)) or None,
    }


def operators_table(sweep: SweepResults) -> Table:
    columns = (
        Column("cell", "Cell"),
        Column("rank", "Rank", Unit.COUNT),
        Column("name", "Operator"),
        Column("share", "Share of model time", Unit.SHARE),
        Column("per_sample_ns", "For one sample", Unit.NS),
    )
    rows = [
        {"cell": describe_values(cell.values), "rank": rank} | vars(operator)
        for cell in sweep.cells
        for rank, operator in enumerate(cell.operators, start=1)
    ]
    return Table("operators", "Top operators", columns, rows, "From each cell's trace")


def count_statuses(sweep: SweepResults) -> str:
    counts = Counter(map(status_word, sweep.cells))
    words = dict.fromkeys(("ok", _OVER_BOUND, *STATUS_WORDS.values()))
    parts = [f"{counts[word]} {word}" for word in words if counts[word]]
    return f"{counted(len(sweep.cells), 'cell')}: {', '.join(parts)}"


def describe_shared(sweep: SweepResults) -> str:
    """List the main settings that all the measured cells share."""
    found = [
        {str(setting(run, name) or "") for run in sweep.runs}
        for name in _SHOWN_SETTINGS
        if name not in sweep.state.axes
    ]
    shared = (values.pop() for values in found if len(values) == 1)
    return ", ".join(value for value in shared if value not in ("", Quantize.NONE))


def errors_in(sweep: SweepResults) -> dict[str, str]:
    """Return each distinct error, with the names of the cells that had it.

    A load that is over a bound is what such a sweep looks for, and is no error.
    """
    names = names_by_reason(
        (describe_values(cell.values), cell.error)
        for cell in sweep.cells
        if not cell.speed_over_bound
    )
    return {error: "; ".join(cells) for error, cells in names.items()}


def cautions(sweep: SweepResults) -> Iterator[str]:
    """Yield what a reader must know in order not to misread the numbers."""
    scored = [run for run in sweep.runs if run.performance]
    if any(setting(run, "scenario") == Scenario.OFFLINE for run in scored):
        yield "In Offline, p50 and p99 are the times of a batch."
    servers = [run for run in scored if setting(run, "scenario") == Scenario.SERVER]
    if not sweep.finds_peak and not all(run.config["qps"].is_chosen for run in servers):
        yield "Server ran at a default rate, not at its peak. Add --find-peak, or vary qps."
    if sweep.finds_peak and any(
        r.config["max_latency_ms"].source == "calibration" for r in servers
    ):
        yield (
            "Each cell's peak is under a default bound of its own, which is looser for a slower "
            "cell. Give --max-latency-ms to rank them fairly."
        )
    if any(run.performance and run.performance.traced for run in scored):
        yield "The scored passes were traced, so their times include the trace's cost."
    yield from _unlike_environments(sweep.runs)
    notes = (
        (describe_values(cell.values), note) for cell in sweep.cells for note in _notes_of(cell)
    )
    for note, cells in names_by_reason(notes).items():
        which = cells[0] if len(cells) == 1 else f"{len(cells)} cells"
        yield f"{'Every cell' if len(cells) == len(sweep.cells) else which}: {note}."


def _notes_of(cell: SweepCell) -> Iterator[str]:
    if run := cell.run:
        yield from run.notes
        if run.performance and run.performance.compilations:
            yield "the model compiled while it was timed"
    if cell.client_was_the_limit:
        yield "the client was the limit, so the server may be faster than its figures"
    if cell.competing_cores:
        yield "other processes competed for the CPU, so do not trust its times"


def _unlike_environments(runs: Sequence[Run]) -> Iterator[str]:
    found: dict[str, set[str]] = {}
    for run in runs:
        machine = run.environment
        facts = {"CPUs": f"{machine.cpu} x{machine.cpu_count}", "GPUs": machine.gpu}
        facts |= {f"versions of {name}": version for name, version in machine.versions.items()}
        for what, value in facts.items():
            found.setdefault(what, set()).update([value] if value else [])
    for what, values in found.items():
        if len(values) > 1:
            yield f"Cells ran on different {what} ({', '.join(sorted(values))}); compare with care."
