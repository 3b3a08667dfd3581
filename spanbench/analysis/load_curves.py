"""How throughput and latency change with the load, in a sweep over concurrency or rate."""

from dataclasses import dataclass

from spanbench.analysis.sweep import CLOSE_SHARE, Bounds, Speed, SweepCell, SweepResults
from spanbench.conf.vary import describe_values

_CLEARLY_MORE_LOAD = 1.5
"""Throughput counts as flat only if it stayed so while the load grew by this factor."""


@dataclass(frozen=True)
class Point:
    load: float
    cell: SweepCell
    is_within: bool
    """The run was VALID, met every bound, and kept up with its arrivals."""

    @property
    def speed(self) -> Speed | None:
        return self.cell.speed or self.cell.speed_over_bound

    @property
    def is_too_much(self) -> bool:
        """Whether the load was shown to be too high, and was not just unmeasured."""
        cell = self.cell
        return bool(cell.speed_over_bound or cell.failed_requests or cell.fell_behind)


@dataclass(frozen=True)
class LoadCurve:
    """The cells that differ only in their load, with the lowest load first."""

    key: str
    """`concurrency` or `qps`."""
    values: dict[str, str]
    bounds: Bounds
    points: list[Point]

    @property
    def name(self) -> str:
        return describe_values(self.values)

    @property
    def measured(self) -> list[tuple[Point, Speed]]:
        return [(point, point.speed) for point in self.points if point.speed]

    @property
    def highest_within(self) -> Point | None:
        return next((point for point in reversed(self.points) if point.is_within), None)

    @property
    def best(self) -> Point | None:
        """The highest load within the bounds. With no bound, it is no higher than the plateau."""
        plateau = None if self.bounds.given else self.plateau
        return plateau if plateau and plateau.is_within else self.highest_within

    @property
    def plateau(self) -> Point | None:
        """The lowest load that gave nearly the most throughput, if much more load was tried."""
        if not (measured := self.measured):
            return None
        enough = (1 - CLOSE_SHARE) * max(speed.throughput for _, speed in measured)
        first = next(point for point, speed in measured if speed.throughput >= enough)
        return first if measured[-1][0].load >= _CLEARLY_MORE_LOAD * first.load else None

    def above(self, point: Point) -> Point | None:
        return next((each for each in self.points if each.load > point.load), None)


def load_curves(sweep: SweepResults) -> list[LoadCurve]:
    """Return a curve for each combination of the other values, or none if the load is fixed."""
    if (key := sweep.load_key) is None:
        return []
    curves: dict[tuple[str, ...], LoadCurve] = {}
    for cell in sorted(sweep.cells, key=lambda cell: float(cell.values[key])):
        others = {name: value for name, value in cell.values.items() if name != key}
        bounds = sweep.bounds.with_varied(others)
        curve = curves.setdefault(tuple(others.values()), LoadCurve(key, others, bounds, []))
        is_within = cell.speed is not None and not (
            bounds.broken_by(cell.speed) or cell.fell_behind
        )
        curve.points.append(Point(float(cell.values[key]), cell, is_within))
    return list(curves.values())
