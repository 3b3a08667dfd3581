"""A sweep's measurements, its latency-throughput frontier, and the best cell under a bound."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from spanbench.analysis.served import is_served
from spanbench.analysis.statistics.peak import kept_up
from spanbench.analysis.statistics.repeats import busiest_cores
from spanbench.analysis.statistics.scored_pass import batch_times_ns
from spanbench.analysis.views.registry import RunViews
from spanbench.conf.choices import Scenario
from spanbench.conf.declaration import Role
from spanbench.conf.settings import names_with
from spanbench.conf.vary import BATCH, BOUNDS, INPUT, LENGTH, OPTION, describe_values
from spanbench.errors import InputError
from spanbench.store import layout
from spanbench.store.result import Performance, setting
from spanbench.store.run_folder import Run, load
from spanbench.store.sweep import CellRecord, SweepState, read_state

MISSING = "missing"
NOT_POSSIBLE = "not_possible"
"""The cell ran, but at a smaller batch size than the one that it is named after."""
CLOSE_SHARE = 0.1
"""Figures this close cannot be told apart from a single run of each cell."""
TOP_OPERATORS = 5
_BOUNDED_FIGURES = {
    "max_ttft_ms": "first_token_p99_ns",
    "max_tpot_ms": "per_output_token_p99_ns",
    "max_latency_ms": "p99_ns",
}
_WORKLOAD_KEYS = (
    LENGTH,
    *names_with(Role.CHANGES_WORKLOAD),
    *(OPTION + name for name in ("model", "max_input_tokens", "min_new_tokens", "max_new_tokens")),
)


@dataclass(frozen=True)
class Speed:
    samples_per_second: float
    p50_ns: float
    p99_ns: float
    """In Offline these are batch times, because a sample's latency only shows its queue position.
    """
    mean_batch_size: float | None
    peak_memory_bytes: int | None
    """These two are None for a served model, because only the client's are known."""
    tokens_per_second: float | None
    peak_qps: float | None = None
    offered_qps: float | None = None
    """The rate that a Server cell was given, if it did not search for its peak."""
    rate_is_default: bool = False
    requests: int = 0
    goodput_per_second: float | None = None
    first_token_p50_ns: float | None = None
    first_token_p99_ns: float | None = None
    per_output_token_p50_ns: float | None = None
    per_output_token_p99_ns: float | None = None

    @property
    def throughput(self) -> float:
        """Tokens a second if the model generates, and otherwise samples a second."""
        return self.tokens_per_second or self.samples_per_second

    @property
    def rate(self) -> float:
        """The throughput by which cells are ranked."""
        return self.peak_qps or self.samples_per_second

    def ties_with(self, other: "Speed") -> bool:
        """Whether both only served the same load, so that their throughputs differ by chance."""
        if self.offered_qps is None or other.offered_qps is None:
            return False
        # Each default rate is calibrated separately, so equal cells get slightly different ones.
        same_load = self.offered_qps == other.offered_qps or self.rate_is_default
        return same_load and math.isclose(self.rate, other.rate, rel_tol=CLOSE_SHARE)


@dataclass(frozen=True)
class Bounds:
    given: dict[str, float]
    """The most nanoseconds that each bounded field of `Speed` may be."""

    def with_varied(self, values_ms: Mapping[str, str | float | None]) -> "Bounds":
        """Return these bounds, together with any that are among the settings in `values_ms`."""
        return Bounds(
            self.given
            | {
                figure: float(value_ms) * 1e6
                for key, figure in _BOUNDED_FIGURES.items()
                if (value_ms := values_ms.get(key))
            }
        )

    def broken_by(self, speed: Speed) -> dict[str, float]:
        """Return the bounds that are not met. A figure that was not measured meets no bound."""
        return {
            figure: bound_ns
            for figure, bound_ns in self.given.items()
            if (value_ns := getattr(speed, figure)) is None or value_ns > bound_ns
        }


@dataclass(frozen=True)
class OperatorShare:
    name: str
    share: float
    per_sample_ns: float | None


@dataclass(frozen=True, eq=False)
class SweepCell:
    values: dict[str, str]
    status: str
    """A `CellStatus`, `missing` or `not_possible`."""
    error: str | None = None
    record: CellRecord | None = None
    run: Run | None = None
    speed: Speed | None = None
    operators: Sequence[OperatorShare] = ()
    """`speed` and `operators` are set only if the cell is `ok`, so that no other is ranked."""
    competing_cores: float | None = None
    speed_over_bound: Speed | None = None
    """In a sweep over the load, these are the figures of a cell that is too slow to be VALID."""
    failed_requests: int | None = None
    client_was_the_limit: bool | None = None
    """These two are None unless the model is served."""
    fell_behind: bool = False
    """In a sweep over the rate, the pass was VALID, but only because it ended soon enough."""


@dataclass(frozen=True)
class Workload:
    """A group of cells that do the same work, and so can be ranked against each other.

    Cells with different input lengths are in different groups, because a shorter input is less work
    and not a better setting.
    """

    values: dict[str, str]
    measured: list[tuple[SweepCell, Speed]]
    bounds: Bounds

    @property
    def name(self) -> str:
        return describe_values(self.values)

    @property
    def frontier(self) -> list[tuple[SweepCell, Speed]]:
        """The cells that no other beats on both latency and throughput, lowest latency first."""
        found: list[tuple[SweepCell, Speed]] = []
        for cell, speed in sorted(self.measured, key=lambda each: (each[1].p99_ns, -each[1].rate)):
            if not found or (speed.rate > found[-1][1].rate and not speed.ties_with(found[-1][1])):
                found.append((cell, speed))
        return found

    @property
    def ranked(self) -> list[tuple[SweepCell, Speed]]:
        """The cells that meet the bounds, highest throughput first, and by p99 where that ties."""
        within = [each for each in self.measured if not self.bounds.broken_by(each[1])]
        within.sort(key=lambda each: (-each[1].rate, each[1].p99_ns))
        tied = [each for each in within if each[1].ties_with(within[0][1])]
        tied.sort(key=lambda each: each[1].p99_ns)
        return [*tied, *(each for each in within if each not in tied)]

    @property
    def close_to_best(self) -> list[SweepCell]:
        """The cells that a second run might rank first."""
        (_, best), *others = self.ranked
        return [
            cell
            for cell, speed in others
            if speed.rate >= (1 - CLOSE_SHARE) * best.rate
            if not speed.ties_with(best) or speed.p99_ns <= (1 + CLOSE_SHARE) * best.p99_ns
        ]

    def setting_of(self, cell: SweepCell) -> str:
        own = {key: value for key, value in cell.values.items() if key not in self.values}
        return describe_values(own or cell.values)


@dataclass(frozen=True)
class SweepResults:
    folder: Path
    state: SweepState
    cells: list[SweepCell]

    @property
    def runs(self) -> list[Run]:
        return [cell.run for cell in self.cells if cell.run]

    @property
    def finds_peak(self) -> bool:
        return bool(self.state.settings.get("find_peak"))

    @property
    def load_key(self) -> str | None:
        return load_key(self.state)

    @property
    def bounds(self) -> Bounds:
        state = self.state
        bounds_ms = state.bound_ms, state.ttft_bound_ms, state.tpot_bound_ms
        return Bounds({}).with_varied(dict(zip(BOUNDS, bounds_ms, strict=True)))

    @property
    def choices(self) -> list[str]:
        """The keys in which two cells that do the same work differ."""
        axes = self.state.axes
        return [key for key in axes if len(axes[key]) > 1 and not self._changes_the_work(key)]

    @property
    def has_settings_to_rank(self) -> bool:
        """Whether there is more to choose than the load, which the load curves cover."""
        return any(key != self.load_key for key in self.choices)

    def workloads(self) -> list[Workload]:
        keys = [key for key in self.state.axes if self._changes_the_work(key)]
        found: dict[tuple[str, ...], Workload] = {}
        for cell in self.cells:
            values = {key: cell.values[key] for key in keys}
            workload = found.setdefault(tuple(values.values()), Workload(values, [], self.bounds))
            if cell.speed:
                workload.measured.append((cell, cell.speed))
        return list(found.values())

    def _changes_the_work(self, key: str) -> bool:
        if key == self.load_key:
            return False
        if key in BOUNDS:
            # A looser bound allows a higher load, and is not a better setting.
            return self.finds_peak or self.load_key is not None
        return key in _WORKLOAD_KEYS or key.startswith(INPUT)


def load_key(state: SweepState) -> str | None:
    """Return the key that varies the load, if one does. Offline's `qps` is only an estimate."""
    if "scenario" in state.axes or state.settings.get("scenario") == Scenario.OFFLINE:
        return None
    if "concurrency" in state.axes:
        return "concurrency"
    return "qps" if len(state.axes.get("qps", ())) > 1 else None


def open_sweep(folder: Path) -> SweepResults:
    state = read_state(folder)
    cells = [open_cell(folder, state, values, record) for values, record in state.grid()]
    return SweepResults(folder, state, cells)


def open_cell(
    folder: Path, state: SweepState, values: dict[str, str], record: CellRecord | None
) -> SweepCell:
    if record is None:
        return SweepCell(values, MISSING)
    cell = SweepCell(values, record.status, record.error, record)
    if record.status not in ("ok", "invalid"):
        return cell
    try:
        run = load(folder / record.folder)
        if why := _why_not_possible(values, run):
            return replace(cell, status=NOT_POSSIBLE, error=why)
        cell = replace(cell, competing_cores=busiest_cores(run))
        performance = run.performance
        if performance and is_served(run):
            cell = replace(
                cell,
                failed_requests=sum(performance.errors.values()),
                client_was_the_limit=bool(performance.client and performance.client.was_the_limit),
            )
        if performance and load_key(state) and _is_only_too_slow(performance):
            return replace(cell, status="invalid", run=run, speed_over_bound=_speed_of(run))
        if record.status == "invalid":
            return cell
        if performance and not performance.valid:
            return replace(cell, status="invalid", error=run.error)
        cell = replace(cell, fell_behind=load_key(state) == "qps" and _fell_behind(run))
        return replace(cell, run=run, speed=_speed_of(run), operators=_operators(run))
    except InputError as problem:
        return SweepCell(values, MISSING, str(problem), record) if record.status == "ok" else cell


def _fell_behind(run: Run) -> bool:
    has_log = (run.folder / layout.PERFORMANCE / layout.DETAIL_LOG).is_file()
    if not (run.performance and has_log and setting(run, "scenario") == Scenario.SERVER):
        return False
    return not kept_up(run, run.performance.queries)


def _is_only_too_slow(performance: Performance) -> bool:
    """Whether a pass broke a bound, and nothing went wrong that makes its figures false."""
    rules = set(performance.failed_rules)
    is_sound = not rules & {"failed_requests", "loadgen_error"}
    return is_sound and bool(rules & {"latency_bound", "token_bound"})


def _why_not_possible(values: dict[str, str], run: Run) -> str | None:
    asked = values.get(BATCH) or values.get("max_batch_size")
    largest = setting(run, "max_batch_size")
    if not (asked and asked.isdecimal() and largest and largest < int(asked)):
        return None
    if run.config["max_batch_size"].source == "model":
        return f"the model takes batches of at most {largest}, not {asked}"
    if largest == setting(run, "samples_per_query"):
        return f"a query has only {largest} samples, so no batch can hold {asked}"
    return None


def _speed_of(run: Run) -> Speed | None:
    if not (performance := run.performance):
        return None
    if setting(run, "scenario") == Scenario.OFFLINE:
        p50_ns, p99_ns = np.percentile(batch_times_ns(run), (50, 99), method="higher").tolist()
    else:
        p50_ns, p99_ns = performance.latency_ns["p50"], performance.latency_ns["p99"]
    has_rate = setting(run, "scenario") == Scenario.SERVER and not performance.peak_qps
    tokens = performance.tokens
    first_ns = (tokens and tokens.first_token_ns) or {}
    later_ns = (tokens and tokens.per_output_token_ns) or {}
    return Speed(
        performance.samples_per_second,
        p50_ns,
        p99_ns,
        None if is_served(run) else performance.mean_batch_size,
        None if is_served(run) else performance.peak_memory_bytes,
        tokens.per_second if tokens else None,
        performance.peak_qps,
        setting(run, "qps") if has_rate else None,
        has_rate and not run.config["qps"].is_chosen,
        requests=performance.queries,
        goodput_per_second=performance.goodput_per_second,
        first_token_p50_ns=first_ns.get("p50"),
        first_token_p99_ns=first_ns.get("p99"),
        per_output_token_p50_ns=later_ns.get("p50"),
        per_output_token_p99_ns=later_ns.get("p99"),
    )


def _operators(run: Run) -> list[OperatorShare]:
    if (table := RunViews(run).table_if_any("op")) is None:
        # A cell whose trace is missing still keeps its measured speed.
        return []
    samples = table.figure("samples")
    return [
        OperatorShare(row["name"], row["share"], samples and row["self_ns"] / samples)
        for row in table.rows[:TOP_OPERATORS]
    ]
