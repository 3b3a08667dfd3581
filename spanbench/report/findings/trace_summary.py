"""Describe a run's trace in a few lines: its size, its overhead and its hardware counters."""

from collections.abc import Iterator

from spanbench.report.units import counted, duration_ns, significant, size_bytes
from spanbench.report.wording import SummaryLine, names_by_reason
from spanbench.store.result import Result
from spanbench.store.trace_result import GpuTrace, Reading, Trace

_GPU_SOURCES = {
    "cupti": "CUPTI",
    "kineto": "PyTorch's profiler",
    "xla": "JAX's profiler, with command buffers off",
    "import": "the file",
}
_COUNTERS = {
    "cpu.cycles": "cycles",
    "cpu.instructions": "instructions",
    "cpu.cache_misses": "cache misses",
    "cpu.time_ns": "CPU time",
    "cpu.page_faults": "page faults",
    "gpu.utilisation_percent": "utilisation",
    "gpu.memory_bytes": "memory",
    "gpu.clock_mhz": "clock",
    "gpu.memory_clock_mhz": "memory clock",
    "gpu.power_w": "power",
    "gpu.energy_per_sample_j": "energy per sample",
}
_COUNTER_GROUPS = {"cpu": ("CPU counters", "per batch, whole process"), "gpu": ("GPU", "whole GPU")}


def trace_lines(result: Result) -> Iterator[SummaryLine]:
    if (trace := result.trace) is None:
        return
    source = _source(result, trace)
    yield SummaryLine("Trace", f"{counted(trace.spans, 'span')} at level {trace.level}{source}")
    if trace.is_sampled:
        text = f"a uniform sample of {trace.sampled_batches:,} of {trace.batches:,} batches"
        if slowest := trace.slowest_queries:
            text += f", and the slowest {slowest:,} of {trace.queries:,} queries"
        yield SummaryLine("", text)
    if cost := trace.overhead:
        interval = f"95% interval {cost.low:.3f} to {cost.high:.3f}"
        yield SummaryLine("", f"overhead {cost.in_words()} ({interval})")
    if (cores := trace.competing_cores) and not trace.scored:
        text = f"other processes took {cores:.1f} cores while tracing; rerun on an idle machine"
        yield SummaryLine("", text, "warn")
    if trace.gpu:
        yield from _gpu_lines(trace.gpu)
    if trace.dropped:
        yield SummaryLine("", f"{counted(trace.dropped, 'span')} dropped", "warn")
    if orphans := trace.orphans - (trace.gpu.unlaunched if trace.gpu else 0):
        yield SummaryLine("", f"{counted(orphans, 'span')} outside any batch", "warn")
    for reason, levels in names_by_reason(trace.unavailable.items()).items():
        yield SummaryLine("", f"no {', '.join(levels)} level: {reason}", "warn")
    if trace.hardware and "hardware" not in trace.unavailable:
        yield from _hardware_lines(trace.hardware)


def _source(result: Result, trace: Trace) -> str:
    if "scenario" not in result.config:
        return ""
    rate = f" at {significant(trace.server_qps)} queries/s" if trace.server_qps else ""
    return f", from {'the scored pass' if trace.scored else 'a separate pass'}{rate}"


def _gpu_lines(gpu: GpuTrace) -> Iterator[SummaryLine]:
    yield SummaryLine(
        "", f"{counted(gpu.kernels, 'kernel')}, from {_GPU_SOURCES.get(gpu.source, gpu.source)}"
    )
    if gpu.unlaunched:
        text = (
            f"{counted(gpu.unlaunched, 'GPU span')} with no parent, because no launch was recorded"
        )
        yield SummaryLine("", text, "warn")


def _hardware_lines(readings: dict[str, Reading]) -> Iterator[SummaryLine]:
    for group, (label, scope) in _COUNTER_GROUPS.items():
        own = {_COUNTERS[k]: v for k, v in readings.items() if k.startswith(f"{group}.")}
        figures = [
            f"{name} {_figure(r.value, r.unit)}" for name, r in own.items() if r.value is not None
        ]
        if figures:
            yield SummaryLine(label, f"{', '.join(figures)} ({scope})")
            label = ""
        for reason, names in names_by_reason((n, r.unavailable) for n, r in own.items()).items():
            which = "" if len(names) == len(own) else f"{', '.join(names)} "
            yield SummaryLine(label, f"{which}unavailable: {reason}", "muted")
            label = ""


def _figure(value: float, unit: str) -> str:
    if unit == "ns":
        return duration_ns(value)
    if unit == "bytes":
        return size_bytes(value)
    return significant(value) + {"%": "%", "MHz": " MHz", "W": " W", "J": " J"}.get(unit, "")
