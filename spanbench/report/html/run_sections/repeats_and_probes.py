"""The sections of a run's page that show its probes or its repeats."""

from spanbench.analysis.statistics.peak import Probe, probes_of
from spanbench.report.html.charts import (
    BAD,
    GOOD,
    NEUTRAL,
    SERIES,
    TEXT,
    Chart,
    Trace,
    axis,
    log_axis,
    reference_line,
)
from spanbench.report.html.page import Section
from spanbench.report.tables.repeats_and_probes import probes_table, repeats_table
from spanbench.store.result import setting
from spanbench.store.run_folder import Run


def part_sections(run: Run) -> list[Section]:
    """Return the Peak or Repeats section, or nothing for a run of a single pass."""
    if probes := probes_of(run):
        return [Section("Peak", [_latency_against_load(run, probes), probes_table(run, probes)])]
    repeats = repeats_table(run)
    return [Section("Repeats", [repeats])] if repeats else []


def _latency_against_load(run: Run, probes: list[Probe]) -> Chart:
    probes = sorted(probes, key=lambda probe: probe.qps)
    rates, bound_ms = [probe.qps for probe in probes], setting(run, "max_latency_ms")

    def points(
        name: str, percentile: str, shown: list[Probe], **style: object
    ) -> dict[str, object]:
        return {
            "type": "scatter",
            "name": name,
            "x": [probe.qps for probe in shown],
            "y": [probe.latency_ns[percentile] / 1e6 for probe in shown],
            "hovertemplate": "%{x:,} queries/s: %{y:,.3~r} ms",
            **style,
        }

    passed = [probe for probe in probes if probe.passed]
    failed = [probe for probe in probes if not probe.passed]
    traces: list[Trace] = [
        points("p50", "p50", probes, mode="lines", line={"color": NEUTRAL}),
        points("p99", "p99", probes, mode="lines", line={"color": SERIES[0]}),
        points("passed", "p99", passed, mode="markers", marker={"color": GOOD, "size": 9}),
        points(
            "failed",
            "p99",
            failed,
            mode="markers",
            marker={"color": BAD, "symbol": "x", "size": 10},
        ),
        {
            "type": "scatter",
            "name": "bound",
            "mode": "lines",
            "x": [0.95 * rates[0], 1.05 * rates[-1]],
            "y": [bound_ms, bound_ms],
            "line": {"color": BAD, "dash": "dash", "width": 1},
        },
    ]
    times_ns = [probe.latency_ns[key] for probe in probes for key in ("p50", "p99")]
    layout: dict[str, object] = {
        "xaxis": axis("queries/s offered"),
        "yaxis": log_axis("latency (ms)", times_ns),
    }
    note = ""
    if run.performance and (peak_qps := run.performance.peak_qps):
        layout["shapes"] = [reference_line("x", peak_qps, TEXT)]
        note = "The vertical line is the peak. Each probe is a pass of its own."
    return Chart("Latency against load", traces, layout, note)
