"""Describe the repeats or probes inside a run, in words and as tables."""

from spanbench.analysis.statistics.peak import Probe, probes_of
from spanbench.analysis.statistics.repeats import busiest_cores, metric_name, parts, round_time_ns
from spanbench.analysis.table import Column, Table, Unit
from spanbench.report.units import counted, duration_ns, significant
from spanbench.store import layout
from spanbench.store.result import setting
from spanbench.store.run_folder import Run


def describe_round(run: Run) -> str:
    time_ns = round_time_ns(run)
    if setting(run, "find_peak"):
        return f"{significant(1e9 / time_ns)} queries/s" if time_ns else "no peak"
    return duration_ns(time_ns) if time_ns else "INVALID"


def probe_outcome(probe: Probe) -> str:
    if probe.passed:
        return "VALID"
    outcome = "VALID, but falling behind" if probe.valid else "INVALID"
    outcome += ": too near the bound for so few queries" * probe.too_few_queries
    if probe.failed_requests:
        outcome += f": {counted(probe.failed_requests, 'request')} failed"
    outcome += " (the client was the limit)" * probe.client_was_the_limit
    return outcome + " (machine busy)" * probe.machine_was_busy


def describe_probe(probe: Probe) -> str:
    rate = f"{'confirming ' if probe.confirming else ''}{significant(probe.qps)} queries/s"
    return f"{rate}, p99 {duration_ns(probe.latency_ns['p99'])}, {probe_outcome(probe)}"


def describe_peak(run: Run) -> str:
    bound_ms = setting(run, "max_latency_ms")
    bound = f"{duration_ns(bound_ms * 1e6)} bound" if bound_ms else "bounds on tokens"
    if run.performance and (peak_qps := run.performance.peak_qps):
        return f"Peak: {significant(peak_qps)} queries/s under the {bound}"
    return f"No peak was confirmed under the {bound}"


def parts_table(run: Run) -> Table | None:
    """Return the table of the run's probes or repeats, or None if it had a single pass."""
    probes = probes_of(run)
    return probes_table(run, probes) if probes else repeats_table(run)


def probes_table(run: Run, probes: list[Probe]) -> Table:
    columns = [
        Column("probe", "Probe", Unit.COUNT),
        Column("qps", "Queries/s", Unit.NUMBER),
        Column("p50_ns", "p50", Unit.NS),
        Column("p99_ns", "p99", Unit.NS),
        Column("mean_batch_size", "Mean batch", Unit.NUMBER, optional=True),
        Column("outcome", "Outcome"),
    ]
    rows = [
        {
            "probe": number,
            "qps": probe.qps,
            "p50_ns": probe.latency_ns["p50"],
            "p99_ns": probe.latency_ns["p99"],
            "mean_batch_size": probe.mean_batch_size,
            "outcome": f"{'confirming: ' if probe.confirming else ''}{probe_outcome(probe)}",
        }
        for number, probe in enumerate(probes, 1)
    ]
    return Table("probes", describe_peak(run), columns, rows)


def repeats_table(run: Run) -> Table | None:
    """Return the table of the run's repeats, or None if it was not repeated."""
    if not (repeats := parts(run, layout.REPEATS)):
        return None
    passes = [repeat.performance for repeat in repeats if repeat.performance]
    is_latency = passes[0].unit == "ns"
    columns = [
        Column("repeat", "Repeat", Unit.COUNT),
        Column(
            "score", "Score" if is_latency else "Samples/s", Unit.NS if is_latency else Unit.NUMBER
        ),
        Column("time_ns", metric_name(run).replace("time", "Time"), Unit.NS),
        Column("outcome", "Outcome"),
    ]
    if setting(run, "find_peak"):
        columns[1:3] = [Column("peak_qps", "Peak queries/s", Unit.NUMBER)]
    rows = [
        {
            "repeat": number,
            "score": performance.value,
            "time_ns": round_time_ns(repeat),
            "peak_qps": performance.peak_qps,
            "outcome": ("VALID" if round_time_ns(repeat) else "INVALID")
            + " (machine busy)" * bool(busiest_cores(repeat))
            + (", the median" if performance.valid and performance == run.performance else ""),
        }
        for number, (repeat, performance) in enumerate(zip(repeats, passes, strict=True), 1)
    ]
    title = counted(len(rows), "repeat")
    if run.performance and run.performance.valid:
        title += "; the result is the median VALID one"
    return Table("repeats", title, columns, rows)
