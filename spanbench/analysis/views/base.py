"""What a view declares about itself, and what it is given to build its table from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from spanbench.analysis.table import Table
from spanbench.analysis.trace.span_tree import SpanTree, unavailable
from spanbench.conf.choices import TraceLevel
from spanbench.store.result import Result
from spanbench.store.run_folder import Run
from spanbench.store.traits import trace_traits

SCORED_PASS = "From the scored pass."


@dataclass(frozen=True)
class ViewRequest:
    run: Run
    open_trace: Callable[[], SpanTree]
    """Returns the run's trace. The file is read once, however many views ask for it."""
    group: str | None
    """One of the view's `groups`, or None if it has none."""
    depth: int | None
    open_with_slowest: Callable[[], SpanTree]
    """Returns the trace with its slowest queries too, which would bias any share of time."""


@dataclass(frozen=True)
class Tab:
    """A tab of the HTML report, which shows a bar chart above the view's table."""

    label: str
    column: str
    """The key of the column that the bars show."""
    chart_title: str
    group: str | None = None
    section: Literal["Time", "Memory"] = "Time"


@dataclass(frozen=True)
class View:
    name: str
    """The value of `--by`."""
    help: str
    """The question that the view answers."""
    build: Callable[[ViewRequest], Table]
    """Returns the table, or raises `ViewUnavailableError` if the run lacks the data for it."""
    aliases: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    """The values of `--group` that it accepts. The first is the default."""
    depth_groups: tuple[str, ...] = ()
    """The groups with which it also accepts `--depth`."""
    tabs: tuple[Tab, ...] = ()
    order: int = 100
    """Views with lower numbers come first, in the help and among the report's tabs."""


def from_trace(
    build: Callable[[SpanTree, ViewRequest], Table], needs: str, level: TraceLevel
) -> Callable[[ViewRequest], Table]:
    """Return the `build` of a view that reads the trace.

    It refuses an untraced run, saying that `level` records what the view `needs`. It also labels
    the table with the pass that was traced.
    """

    def build_from_trace(request: ViewRequest) -> Table:
        if (trace := request.run.trace) is None:
            raise unavailable(request.run, needs, level)
        table = build(request.open_trace(), request)
        notes = list(table.notes)
        caveat = trace_traits(request.run).caveat
        if caveat and TraceLevel(trace.level).includes(TraceLevel.FRAMEWORK):
            notes.append(caveat)
        if trace.dropped:
            notes.append(f"The table lacks {trace.dropped:,} spans that were dropped in recording.")
        return replace(table, source=describe_source(request.run), notes=notes)

    return build_from_trace


def describe_source(result: Result) -> str:
    """Say which pass was traced, how much tracing slowed it, and if the machine was busy."""
    if (trace := result.trace) is None:
        return SCORED_PASS
    if trace.scored:
        source = "the scored pass, traced"
    elif "scenario" in result.config:
        source = "a separate traced pass, not the scored one,"
    elif trace.gpu and trace.gpu.source == "import":
        source = "an imported trace, which may include warm-up,"
    else:
        source = "a trace made without LoadGen,"
    source = f"From {source} at level {trace.level}"
    if trace.server_qps:
        source += f" and {float(f'{trace.server_qps:.3g}'):,g} queries/s"
    if trace.is_sampled:
        source += (
            f"; a uniform sample of {trace.sampled_batches:,} of its {trace.batches:,} batches"
        )
    if cost := trace.overhead:
        source += f"; tracing overhead {cost.in_words()}"
    if cores := trace.competing_cores:
        source += (
            f". The machine was busy: other processes took {cores:.1f} cores, so these times "
            "may blame the wrong part"
        )
    return source + "."
