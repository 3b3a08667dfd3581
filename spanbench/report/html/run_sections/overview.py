"""The Result, Findings and Accuracy sections, and the heading of a run's page."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime

import numpy as np

from spanbench.analysis.views.registry import RunViews
from spanbench.report.findings.finding import repeats_run
from spanbench.report.findings.run import findings_table
from spanbench.report.findings.summary import (
    accuracy_sentence,
    describe_bounds,
    describe_client,
    describe_departures,
    describe_scores,
    describe_token_counts,
    headline,
    performance_lines,
)
from spanbench.report.findings.trace_summary import trace_lines
from spanbench.report.html.page import Block, Facts, Paragraph, Section, Stat, Stats
from spanbench.report.html.run_sections.timeline import median_of
from spanbench.report.units import counted, duration_ns, significant, size_bytes
from spanbench.report.wording import Notice, SummaryLine, Tone
from spanbench.store.result import (
    Accuracy,
    Client,
    Performance,
    Tokens,
    has_latencies,
    is_served,
    setting,
)
from spanbench.store.run_folder import Run


def verdict(run: Run) -> tuple[str, Tone]:
    """Return the page's badge. Only a run with a performance pass can be VALID."""
    if run.status != "ok":
        return run.status.upper(), "warn" if run.status == "interrupted" else "bad"
    if run.performance:
        return "VALID", "good"
    return ("ACCURACY ONLY" if run.accuracy else "NOT SCORED"), ""


def describe_load(run: Run) -> str:
    if scenario := setting(run, "scenario"):
        return f"{scenario} on {setting(run, 'dataset')}"
    if not (calls := setting(run, "calls")):
        return "Imported trace"
    size = setting(run, "batch_size")
    return f"Profile of {counted(calls, 'call')}" + (f" at batch size {size}" if size else "")


def subtitle(run: Run) -> str:
    started = run.started_at
    with suppress(ValueError):
        started = f"{datetime.fromisoformat(started):%Y-%m-%d %H:%M %Z}".strip()
    processor = run.environment.gpu or run.environment.cpu
    if is_served(run):
        processor = f"client on {run.environment.cpu}"
    return " · ".join(filter(None, (describe_load(run), processor, started)))


def result_section(views: RunViews) -> Section:
    run = views.run
    stats = list(_scores(run, run.performance) if run.performance else _profiled(views))
    if run.accuracy:
        stats += _accuracy_stats(run.accuracy)[:1]
    blocks: list[Block] = [Stats(stats)] if stats else []
    if run.error:
        title = {"failed": "The run failed", "interrupted": "The run was interrupted"}
        blocks.append(Notice(title.get(run.status, "Why it is INVALID"), run.error, "bad"))
    lines = [
        *(performance_lines(run, run.performance) if run.performance else ()),
        *_trace_lines(run),
    ]
    # Only the warnings are shown here. The reasons for INVALID are already in the error above.
    blocks += [Paragraph(_sentence(line.text), "warn") for line in lines if line.tone == "warn"]
    if views.trace_problem:
        blocks.append(Notice("The trace is left out", views.trace_problem, "warn"))
    if departures := describe_departures(run):
        blocks.append(Paragraph(departures))
    return Section("Result", blocks)


def findings_section(views: RunViews) -> Section:
    run, tree = views.run, views.tree
    if not (tree or run.performance):
        return Section("Findings", [])
    table = findings_table(views)
    blocks: list[Block] = [
        # The page already has every view, and its reader may not have the run folder.
        Notice(row["finding"], row["advice"], command=row["command"] * repeats_run(row["command"]))
        for row in table.rows
    ]
    blocks += map(Paragraph, table.notes)
    return Section("Findings", blocks, table.source if table.rows else "")


def accuracy_section(run: Run) -> Section:
    if not (accuracy := run.accuracy):
        return Section("Accuracy", [])
    return Section(
        "Accuracy", [Stats(_accuracy_stats(accuracy))], _sentence(accuracy_sentence(accuracy))
    )


def pass_facts(run: Run) -> list[Facts]:
    """Return the details of the scored pass and the trace, as the terminal's summary has them."""
    found = []
    if run.performance:
        lines = performance_lines(run, run.performance)
        found.append(Facts("Scored pass", _pairs(lines), half_width=True))
    if run.trace:
        found.append(Facts("Trace", _pairs(_trace_lines(run)), half_width=True))
    return found


def _trace_lines(run: Run) -> list[SummaryLine]:
    """Leave out the count of spans outside any batch, which changes no figure on the page."""
    return [line for line in trace_lines(run) if not line.text.endswith("outside any batch")]


def _scores(run: Run, performance: Performance) -> Iterator[Stat]:
    score, meaning = headline(run, performance)
    tone: Tone = "good" if performance.valid else "bad"
    yield Stat(f"{setting(run, 'scenario')} score", score, meaning, tone)
    if has_latencies(run):
        times = {key: duration_ns(value) for key, value in performance.latency_ns.items()}
        yield Stat("Median latency", times["p50"], counted(performance.queries, "query", "queries"))
        yield Stat("p99 latency", times["p99"], f"slowest {times['max']}")
    batch = f"mean batch {performance.mean_batch_size:.3g}"
    if performance.unit == "ns":
        yield Stat("Samples per second", significant(performance.samples_per_second), batch)
    elif not performance.client:
        yield Stat("Mean batch size", f"{performance.mean_batch_size:.3g}")
    if performance.tokens:
        yield from _token_stats(performance.tokens)
    goodput, bounds = performance.goodput_per_second, describe_bounds(run)
    if goodput is not None and (performance.client or describe_bounds(run, given=True)):
        within = f"within {', '.join(bounds)}" if bounds else "that succeeded; no bound was set"
        yield Stat("Goodput", f"{significant(goodput)} requests/s", within)
    if client := performance.client:
        failed = sum(performance.errors.values())
        causes = ", ".join(f"{count:,} {cause}" for cause, count in performance.errors.items())
        yield Stat("Failed requests", f"{failed:,}", causes, "bad" if failed else "")
        yield _client_stat(client)
    else:
        loading = f"model loaded in {significant(performance.load_s)} s"
        yield Stat("Peak memory", size_bytes(performance.peak_memory_bytes), loading)


def _token_stats(tokens: Tokens) -> Iterator[Stat]:
    counts = describe_token_counts(tokens) if tokens.mean_output else ""
    yield Stat("Tokens per second", significant(tokens.per_second), counts)
    for label, times_ns in (
        ("Median time to first token", tokens.first_token_ns),
        ("Median time per token", tokens.per_output_token_ns),
    ):
        if times_ns:
            yield Stat(label, duration_ns(times_ns["p50"]), f"p99 {duration_ns(times_ns['p99'])}")


def _client_stat(client: Client) -> Stat:
    if client.was_the_limit:
        return Stat("Client", "was the limit", describe_client(client), "warn")
    return Stat("Client", "kept up", describe_client(client))


def _profiled(views: RunViews) -> Iterator[Stat]:
    tree = views.tree
    if tree and len(calls_ns := np.sort(tree.duration_ns[tree.is_kind("predict")])):
        count = counted(len(calls_ns), "traced call")
        yield Stat("Median call", duration_ns(median_of(calls_ns.astype(np.int64))), f"of {count}")
        yield Stat("Slowest call", duration_ns(calls_ns.max()))
    elif tree and tree.count:
        length_ns = tree.end_ns.max() - tree.start_ns.min()
        yield Stat("Trace length", duration_ns(length_ns), counted(tree.count, "span"))
    if tree and (busy_ns := tree.device_ns.sum()):
        kernels = counted(int(tree.is_kind("kernel").sum()), "kernel")
        yield Stat("GPU busy", duration_ns(busy_ns), kernels)
    if gradients := views.table_if_any("gradient"):
        backward_ns = gradients.figure("backward_ns")
        yield Stat("Backward pass", duration_ns(backward_ns), "operator time, in training mode")


def _accuracy_stats(accuracy: Accuracy) -> list[Stat]:
    """Return a headline number for each metric. The metric that has a target comes first."""
    target, stats = accuracy.target, []
    for name in sorted(accuracy.metrics, key=lambda name: not target or name != target.metric):
        label, _, value = describe_scores({name: accuracy.metrics[name]}).rpartition(" ")
        detail = counted(accuracy.samples, "sample") + ", a subset" * accuracy.subset
        tone: Tone = ""
        if target and name == target.metric:
            tone = "good" if target.met else "bad"
            detail += f"; {'meets' if target.met else 'under'} its target"
        stats.append(Stat(_sentence(label).rstrip("."), value, detail, tone))
    return stats


def _pairs(lines: Iterable[SummaryLine]) -> list[tuple[str, str]]:
    return [(line.label, line.text.replace("   ", ", ")) for line in lines]


def _sentence(text: str) -> str:
    """Add a full stop and a capital letter, but keep the case of a name such as mAP."""
    start = text[:1].upper() if not text[1:2].isupper() else text[:1]
    return f"{start}{text[1:]}."
