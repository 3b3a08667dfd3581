"""The lines of a summary that describe its trace."""

from collections.abc import Iterator

from rich.text import Text

from spanbench.report.units import counted, significant
from spanbench.store.trace_result import Trace


def trace_rows(trace: Trace) -> Iterator[tuple[str, Text | str]]:
    source = "the scored pass" if trace.scored else "a separate pass"
    if trace.server_qps:
        source += f" at {significant(trace.server_qps)} queries/s"
    yield "Trace", f"{counted(trace.spans, 'span')} at level {trace.level}, from {source}"
    if cost := trace.overhead:
        interval = f"95% interval {cost.low:.3f} to {cost.high:.3f}"
        size = "within noise" if cost.low <= 1 <= cost.high else f"{cost.ratio:.3f}x predict time"
        yield "", f"overhead {size} ({interval})"
    if trace.dropped:
        yield "", Text(f"{counted(trace.dropped, 'span')} dropped at the cap", "yellow")
    if trace.orphans:
        yield "", Text(f"{counted(trace.orphans, 'span')} with no batch above", "yellow")
    levels_by_reason: dict[str, list[str]] = {}
    for level, reason in trace.unavailable.items():
        levels_by_reason.setdefault(reason, []).append(level)
    for reason, levels in levels_by_reason.items():
        yield "", Text(f"no {', '.join(levels)} level: {reason}", "yellow")
