"""Why the slowest queries took longer than the median one.

Every query's latency is split into causes. Each row is a cause's mean among the slowest queries
minus its mean around the median, so the rows add up to the difference in latency.
"""

import math
from dataclasses import replace

import numpy as np

from spanbench.analysis.table import Column, Figure, Row, Table, Unit
from spanbench.analysis.tail import placement
from spanbench.analysis.tail.recorded import Recorded, read_recorded
from spanbench.analysis.tail.scored import (
    CAUSES,
    COLUMN,
    LEAST_QUERIES,
    UNEXPLAINED,
    ScoredQueries,
    ScoredTail,
)
from spanbench.analysis.tail.timing import when_slow
from spanbench.analysis.tail.traced import (
    COLUMNS,
    TailTable,
    TracedBatches,
    traced_table,
)
from spanbench.analysis.trace.span_tree import SpanTree, ViewUnavailableError
from spanbench.analysis.views.base import SCORED_PASS, Tab, View, ViewRequest, from_trace
from spanbench.conf.choices import Scenario, TraceLevel
from spanbench.errors import InputError
from spanbench.store import layout
from spanbench.store.result import has_latencies
from spanbench.store.run_folder import Run

_IN_THE_MODEL = ("compute", "blocked", "page_faults", "unexplained")
"""Only these can be a layer's doing. A layer that loses its CPU, for example, is innocent."""
_SAMPLES_LISTED = 5
_WORTH_PLACING = 0.2
_SAME_MEDIAN = 0.2
_COLUMNS = (
    *COLUMNS[:4],
    Column("why", "Why", optional=True),
    *COLUMNS[4:],
)


def _build(request: ViewRequest) -> Table:
    run = request.run
    has_score = run.performance and (run.folder / layout.BATCHES).is_file()
    if request.group == "layer" or not (has_score or (run.performance and not run.trace)):
        return from_trace(_of_the_trace, "traced queries", TraceLevel.FRAMEWORK)(request)
    recorded = read_recorded(run)
    queries = ScoredQueries(recorded)
    if queries.count < LEAST_QUERIES:
        raise ViewUnavailableError(
            f"a tail needs {LEAST_QUERIES} {_units(recorded)}, and the scored pass has "
            f"{queries.count}; raise --duration"
        )
    tail = ScoredTail(recorded, queries)
    table = scored_table(tail)
    table = replace(
        table,
        figures=[_as_scored(figure, run) for figure in table.figures],
        notes=[*table.notes, *_notes_on_the_score(tail, run)],
    )
    return _placed(table, tail, request) if table.figure("stands_out") else table


def _of_the_trace(_sample: SpanTree, request: ViewRequest) -> Table:
    return traced_table(_with_slowest(request))


def _with_slowest(request: ViewRequest) -> SpanTree:
    is_sampled = request.run.trace and request.run.trace.is_sampled
    return request.open_with_slowest() if is_sampled else request.open_trace()


def scored_table(tail: ScoredTail) -> Table:
    named, recorded = tail.named(), tail.recorded
    extra_ns = tail.slow_ns - tail.median_ns
    whole_ns = tail.slow_latency_ns - tail.median_latency_ns
    culprit = np.argmax(tail.each_extra_ns, axis=1)
    groups = {int(n): np.arange(len(CAUSES)) == n for n in np.flatnonzero(named)}
    # The causes can add up to more than the whole, if the slow queries were quicker in the rest.
    if extra_ns[~named].sum() >= 0 or not groups:
        groups[UNEXPLAINED] = ~named
    rows: list[Row] = []
    for number, columns in groups.items():
        cause, is_rest = CAUSES[number], number == UNEXPLAINED
        name = "in the server" if is_rest and recorded.is_served else cause.name
        own_ns = float(extra_ns[columns].sum())
        rows.append(
            {
                "cause": name,
                "kind": cause.kind,
                "extra_ns": own_ns,
                "share": own_ns / max(whole_ns, extra_ns[named].sum()) if whole_ns else 1.0,
                "why": None,
                "slow_ns": None if is_rest else float(tail.slow_ns[number]),
                "median_ns": None if is_rest else float(tail.median_ns[number]),
                "behind_ns": float(tail.behind_ns[columns].sum()) or None,
                "queries": int(columns[culprit].sum()),
                "trace_ids": None,
                "name": name,
            }
        )
    stands_out = bool(named.any()) or tail.is_long()
    return TailTable(
        VIEW.name,
        f"The slowest 1% of {_units(recorded)} against the median one",
        _COLUMNS,
        rows,
        SCORED_PASS,
        _figures(tail, stands_out),
        _notes(tail, rows, stands_out),
    ).sorted_by("extra_ns")


def _units(recorded: Recorded) -> str:
    return "batches" if recorded.scenario is Scenario.OFFLINE else "queries"


def _figures(tail: ScoredTail, stands_out: bool) -> list[Figure]:
    figures = [
        Figure("queries", _units(tail.recorded).title(), Unit.COUNT, tail.queries.count),
        Figure("slow_queries", "Slowest 1%", Unit.COUNT, len(tail.slow)),
    ]
    median_ns = float(np.median(tail.queries.latency_ns))
    for key, title, chosen, latency_ns in (
        ("slow", "Slow", tail.slow, tail.slow_latency_ns),
        ("median", "Median", tail.middle, median_ns),
    ):
        size = float(tail.recorded.size[tail.batches_of(chosen)].mean())
        figures.append(Figure(f"{key}_latency_ns", f"{title} latency", Unit.NS, latency_ns))
        figures.append(Figure(f"{key}_batch_size", f"{title} batch size", Unit.NUMBER, size))
    when = when_slow(tail) if stands_out else None
    return [
        *figures,
        Figure("stands_out", "Stands out", Unit.TEXT, stands_out),
        Figure("pattern", "Pattern", Unit.TEXT, when.pattern if when else None),
        Figure("when", "When", Unit.TEXT, when.words if when else None),
    ]


def _notes(tail: ScoredTail, rows: list[Row], stands_out: bool) -> list[str]:
    recorded = tail.recorded
    notes = ["Times are means. Queries counts the slow queries that had this as largest cause."]
    if any(row["behind_ns"] for row in rows):
        notes.append("Behind is the part of Slowest spent queueing because other batches stalled.")
    if recorded.scenario is Scenario.OFFLINE:
        notes.append("Offline is one query, so each batch counts as a query here.")
    if not stands_out:
        return ["No cause stands out from ordinary variation.", *notes]
    if len(tail.slow) < 3:
        notes.append("With so few slow queries, this may be chance. Raise --duration.")
    if tail.named()[COLUMN["samples"]]:
        notes += _slow_samples(tail)
    is_unexplained = any(r["kind"] == "unexplained" and r["share"] >= _WORTH_PLACING for r in rows)
    if recorded.is_served:
        notes.append(
            "A served model has no counters here. What the requests' sizes and lengths do not "
            "explain happened in the server, or on the way to it."
        )
    elif recorded.counters is None:
        notes.append("This run has no counters of the operating system. Run it again to get them.")
    elif recorded.on_accelerator and is_unexplained:
        notes.append(
            "The host's counters cannot tell work on the accelerator from computing or blocking, "
            "so those count as unexplained. --trace-level system records the kernels."
        )
    elif "cpu_wait_ns" not in recorded.counters.totals:
        notes.append("That kernel does not time waits for a CPU, so less can be explained.")
    if recorded.counters and (each := len(recorded.size) / len(recorded.counters.end_ns)) >= 1.5:
        notes.append(
            f"The batches are so quick that the counters were read once in about {each:,.0f}, "
            "and after each batch that took much longer."
        )
    return notes


def _slow_samples(tail: ScoredTail) -> list[str]:
    sample_ns, indices = tail.expected.sample_ns, tail.recorded.dataset_indices
    slowest = np.argsort(-sample_ns, kind="stable")
    slowest = slowest[sample_ns[slowest] >= sample_ns.max() / 2]
    if indices is None or len(indices) < len(sample_ns):
        return []
    listed = ", ".join(map(str, indices[slowest[:_SAMPLES_LISTED]]))
    more = f" and {left:,} more" if (left := len(slowest) - _SAMPLES_LISTED) > 0 else ""
    return [f"Batches are slow whenever they hold these samples, counted from 0: {listed}{more}."]


def _as_scored(figure: Figure, run: Run) -> Figure:
    """Give the score's own median, unless the harness's is so far from it that it needs a name."""
    scored_ns = run.performance and has_latencies(run) and run.performance.latency_ns.get("p50")
    if figure.key != "median_latency_ns" or not scored_ns:
        return figure
    if figure.value and math.isclose(float(figure.value), scored_ns, rel_tol=_SAME_MEDIAN):
        return replace(figure, value=scored_ns)
    return replace(figure, title="Median without LoadGen's part")


def _notes_on_the_score(tail: ScoredTail, run: Run) -> list[str]:
    """Warn if LoadGen scored a longer tail than the harness's own times show."""
    if not run.performance or tail.recorded.scenario.in_loadgen is Scenario.OFFLINE:
        return []
    scored_ns = run.performance.latency_ns.get("p99", 0)
    if scored_ns < 1.5 * tail.slow_latency_ns + 50_000:
        return []
    return [
        f"LoadGen's p99 is {scored_ns / tail.slow_latency_ns:.2g} times the slow latency here. "
        "The rest passed before LoadGen handed the queries over, and is unexplained."
    ]


def _placed(table: Table, tail: ScoredTail, request: ViewRequest) -> Table:
    """Name the layer of each cause that the trace reproduced, or say how to find it."""
    rows = [dict(row) for row in table.rows]
    stalls = {
        number: placement.Stalls.among(added_ns)
        for number, row in enumerate(rows)
        if row["kind"] in _IN_THE_MODEL
        and row["share"] >= _WORTH_PLACING
        and len(added_ns := tail.stalls_ns(COLUMN[row["kind"]]))
    }
    if not stalls or tail.recorded.is_served:
        return table
    again = "To find the layer, run it again with --trace-level framework --trace-scored."
    try:
        traced = TracedBatches(_with_slowest(request)) if request.run.trace else None
    except InputError:
        traced = None
    if traced is None:
        return replace(table, notes=[*table.notes, again])
    notes = []
    length_ratio = traced.batches_run / len(tail.recorded.size)
    for number, own in stalls.items():
        row = rows[number]
        if not placement.reproduce(own, traced, length_ratio):
            notes.append(f"The traced pass did not reproduce the scored tail. {again}")
        elif any(own.resemble(other) for other in stalls.values() if other is not own):
            notes.append("The trace cannot tell these causes apart. --group layer shows its tail.")
        elif not traced.has_layers:
            notes.append("The trace has no layers. Use --trace-level framework to find the one.")
        elif (place := placement.place_of(own, traced)) is None:
            notes.append("In the trace, no one layer holds the delay. --group layer shows it.")
        else:
            row |= {"cause": place.name, "name": place.name, "kind": place.kind, "why": row["kind"]}
            row["trace_ids"] = " ".join(place.trace_ids)
            notes.append(
                "Layers and trace ids are from the trace, which has stalls of the same size. "
                "Why is what the scored pass's counters say of them."
            )
    return replace(table, rows=rows, notes=[*table.notes, *dict.fromkeys(notes)])


VIEW = View(
    name="tail",
    help="Why are the slowest queries slow?",
    build=_build,
    groups=("cause", "layer"),
    tabs=(Tab("Tail", "extra_ns", "Extra time in the slowest queries"),),
    order=60,
)
