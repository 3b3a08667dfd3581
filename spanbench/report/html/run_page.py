"""The page for one run, or for several runs side by side."""

from collections import Counter
from collections.abc import Callable, Sequence

from spanbench.analysis.table import Column, Row, Table, Unit
from spanbench.analysis.views.registry import RunViews
from spanbench.errors import InputError
from spanbench.report.findings.summary import describe_scores, describe_system
from spanbench.report.html.page import Block, Page, Paragraph, Section, Tabs
from spanbench.report.html.run_sections import breakdown, latency, overview
from spanbench.report.html.run_sections.environment import environment_section
from spanbench.report.html.run_sections.gradients import gradient_section
from spanbench.report.html.run_sections.repeats_and_probes import part_sections
from spanbench.report.html.run_sections.roofline import roofline_blocks
from spanbench.report.html.run_sections.server import server_section
from spanbench.report.html.run_sections.timeline import timeline_section
from spanbench.report.units import counted
from spanbench.store.result import has_latencies, is_served
from spanbench.store.run_folder import Run

_RUN_COLUMNS = (
    Column("name", "Run"),
    Column("system", "System"),
    Column("load", "Load"),
    Column("verdict", "Verdict"),
    Column("p50_ns", "p50", Unit.NS),
    Column("p99_ns", "p99", Unit.NS),
    Column("samples_per_second", "Samples/s", Unit.NUMBER),
    Column("tokens_per_second", "Tokens/s", Unit.NUMBER),
    Column("first_token_p99_ns", "p99 first token", Unit.NS),
    Column("failed_requests", "Failed requests", Unit.COUNT),
    Column("peak_memory_bytes", "Peak memory", Unit.BYTES),
    Column("accuracy", "Accuracy"),
)


def run_page(run: Run) -> Page:
    badge, tone = overview.verdict(run)
    return Page(describe_system(run), _sections(run), overview.subtitle(run), badge, tone)


def runs_page(runs: Sequence[Run]) -> Page:
    """Return a page in which each section has a tab for each run."""
    names = _names(runs)
    panels: dict[str, dict[str, Sequence[Block]]] = {}
    for name, run in zip(names, runs, strict=True):
        for section in _sections(run):
            panel = panels.setdefault(section.title, {})
            if section.blocks:
                panel[name] = [Paragraph(section.note)] * bool(section.note) + [*section.blocks]
    note = "These runs were measured separately. Use spanbench compare to rule out noise."
    rows = [_run_row(name, run) for name, run in zip(names, runs, strict=True)]
    summary = Section("Runs", [Table("runs", "Results", _RUN_COLUMNS, rows, notes=[note])])
    merged = [Section(title, [Tabs(tabs)]) for title, tabs in panels.items() if tabs]
    return Page(counted(len(runs), "run"), [summary, *merged], ", ".join(names))


def _sections(run: Run) -> list[Section]:
    views = RunViews(run)
    return [
        overview.result_section(views),
        overview.findings_section(views),
        *_unless_damaged("Passes", lambda: part_sections(run)),
        *_unless_damaged("Gradients", lambda: [gradient_section(views)]),
        latency.latency_section(run),
        latency.tokens_section(run),
        *_unless_damaged("Server", lambda: [server_section(run)]),
        timeline_section(views),
        breakdown.time_section(views),
        Section("Roofline", roofline_blocks(views)),
        breakdown.efficiency_section(views),
        breakdown.memory_section(views),
        overview.accuracy_section(run),
        environment_section(run),
    ]


def _unless_damaged(title: str, make: Callable[[], list[Section]]) -> list[Section]:
    try:
        return make()
    except InputError as error:
        return [Section(title, [Paragraph(f"This part is left out: {error}.", "warn")])]


def _names(runs: Sequence[Run]) -> list[str]:
    """Return the folders' names, with as many parent folders as it takes to tell them apart."""
    paths = [run.folder.resolve().parts for run in runs]
    for depth in range(1, max(map(len, paths))):
        names = ["/".join(parts[-depth:]) for parts in paths]
        if max(Counter(names).values()) == 1:
            return names
    return [str(run.folder) for run in runs]


def _run_row(name: str, run: Run) -> Row:
    row: Row = {
        "name": name,
        "system": describe_system(run),
        "load": overview.describe_load(run),
        "verdict": overview.verdict(run)[0],
        "accuracy": run.accuracy and describe_scores(run.accuracy.metrics),
    }
    if performance := run.performance:
        row["samples_per_second"] = performance.samples_per_second
        row["peak_memory_bytes"] = None if is_served(run) else performance.peak_memory_bytes
        row["failed_requests"] = sum(performance.errors.values()) if is_served(run) else None
        if tokens := performance.tokens:
            row["tokens_per_second"] = tokens.per_second
            row["first_token_p99_ns"] = (tokens.first_token_ns or {}).get("p99")
        if has_latencies(run):
            row |= {f"{key}_ns": performance.latency_ns[key] for key in ("p50", "p99")}
    return row
