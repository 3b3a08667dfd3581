"""A run's result at a glance."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from spanbench.report.trace_summary import trace_rows
from spanbench.report.units import counted, duration_ns, significant, size_bytes
from spanbench.store.result import Accuracy, Performance, Result
from spanbench.store.run_folder import Run

Row = tuple[str, Text | str]
_METRIC_NAMES = {"top1": "top-1"}
_PERCENT_METRICS = ("top1",)
_PERCENTILE_FIELDS = {
    "SingleStream": "loadgen.single_stream_target_latency_percentile",
    "MultiStream": "loadgen.multi_stream_target_latency_percentile",
    "Server": "loadgen.server_target_latency_percentile",
}


def describe_system(result: Result) -> str:
    device = " ".join(filter(None, (_value(result, "device"), result.environment.gpu)))
    parts = [device, _value(result, "dtype"), counted(_value(result, "threads"), "thread")]
    if (workers := _value(result, "workers")) > 1:
        parts.append(f"{workers} workers")
    parts += [f"{key}={value}" for key, value in _value(result, "options").items()]
    return (
        f"{_value(result, 'model_name')} on {_value(result, 'backend')} "
        f"({', '.join(filter(None, parts))})"
    )


def print_summary(console: Console, run: Run) -> None:
    rows: list[Row] = []
    if run.performance:
        rows += _performance_rows(run, run.performance)
    if run.accuracy:
        rows.append(("Accuracy", _accuracy(run.accuracy)))
    if run.trace:
        rows += trace_rows(run.trace)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    title = f"{describe_system(run)}: {_value(run, 'scenario')}, {_value(run, 'dataset')}"
    console.print()
    console.print(Text(title, "bold"))
    for line in console.render_lines(Padding.indent(table, 2), pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text)
    if run.performance and (departures := run.performance.departures):
        console.print(Text(f"  Not an MLPerf result: {', '.join(departures)}.", "dim"))
    here = Path.cwd()
    folder = run.folder.relative_to(here) if run.folder.is_relative_to(here) else run.folder
    console.print(f"  Saved in {folder}", soft_wrap=True)


def _value(result: Result, setting: str) -> Any:
    return result.config[setting].value


def _performance_rows(result: Result, performance: Performance) -> Iterator[Row]:
    scenario = _value(result, "scenario")
    verdict = ("VALID", "bold green") if performance.valid else ("INVALID", "bold red")
    headline, meaning = _headline(result, performance)
    yield "Result", Text.assemble(verdict, "  ", (headline, "bold"), (meaning, "dim"))
    for reason in performance.reasons:
        yield "Why", Text(reason, "red")
    if performance.compilations:
        compiled = counted(performance.compilations, "compilation")
        yield "", Text(f"{compiled} happened while timing, and these times include that", "yellow")
    if performance.traced:
        yield "", Text("this pass was traced, so its times include the trace's cost", "yellow")
    # In Offline a sample's latency is only its place in the one query.
    if scenario != "Offline":
        shown = ("p50", "p90", "p99", "max")
        yield "Latency", "   ".join(f"{p} {duration_ns(performance.latency_ns[p])}" for p in shown)
    if performance.unit == "ns":
        yield "Throughput", f"{significant(performance.samples_per_second)} samples/s"
    work = counted(performance.queries, "query", "queries")
    if scenario == "Offline":
        work = counted(performance.samples, "sample")
    elif scenario == "MultiStream":
        work += f" of {_value(result, 'samples_per_query')}"
    work += f" in {significant(performance.duration_s)} s"
    if scenario != "SingleStream":
        work += f", mean batch {performance.mean_batch_size:.3g}"
    yield "Ran", f"{work}, peak memory {size_bytes(performance.peak_memory_bytes)}"


def _headline(result: Result, performance: Performance) -> tuple[str, str]:
    scenario = _value(result, "scenario")
    if performance.value is None:
        return "no score", " (too few queries)"
    if scenario == "Offline":
        return f"{significant(performance.value)} samples/s", ""
    percentile = f"p{100 * _value(result, _PERCENTILE_FIELDS[scenario]):.6g}"
    if scenario == "Server":
        bound = duration_ns(_value(result, "max_latency_ms") * 1e6)
        rate = "a default rate, not the peak"
        if result.config["qps"].source != "calibration":
            rate = f"asked for {significant(_value(result, 'qps'))}"
        return (
            f"{significant(performance.value)} queries/s",
            f" ({rate}; {percentile} bound {bound})",
        )
    return duration_ns(performance.value), f" ({percentile} latency, early-stopping estimate)"


def _accuracy(accuracy: Accuracy) -> Text:
    scores = "  ".join(
        f"{_METRIC_NAMES.get(name, name)} "
        + (f"{value:.2f}%" if name in _PERCENT_METRICS else f"{value:.4g}")
        for name, value in accuracy.metrics.items()
    )
    subset = ", a subset" if accuracy.subset else ""
    text = Text.assemble((scores, "bold"), f" on {counted(accuracy.samples, 'sample')}{subset}")
    if target := accuracy.target:
        verdict = ("meets", "green") if target.met else ("is under", "bold red")
        text.append_tokens([("; ", None), verdict, (f" its target of {target.minimum:.2f}", None)])
    return text
