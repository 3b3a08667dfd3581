"""Estimate the ratio or the difference of two contenders' times, with a confidence interval.

All queries of one process share its memory layout, scheduling and clock speed. So a round counts as
one observation, however many queries it had. The intervals are Student's t intervals, which
for a ratio are on the logarithms of the times.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from scipy.special import stdtrit

from spanbench.store.comparison import Verdict

MIN_ROUNDS = 3
_RISK = 0.05


@dataclass(frozen=True)
class Estimate:
    ratio: float
    low: float | None = None
    high: float | None = None

    @property
    def verdict(self) -> Verdict:
        if self.high is not None and self.high < 1:
            return "faster"
        if self.low is not None and self.low > 1:
            return "slower"
        return "inconclusive"

    def widened(self, factor: float) -> "Estimate":
        return Estimate(
            self.ratio, self.low and self.low / factor, self.high and self.high * factor
        )


def shuffled_rounds(contenders: int, rounds: int, chance: random.Random) -> list[list[int]]:
    """Return the order of the contenders in each round.

    In each group of `contenders` rounds, every contender takes every position once. A plain shuffle
    of a few rounds often repeats one order, and then drift in the machine picks the winner.
    """
    orders: list[list[int]] = []
    while len(orders) < rounds:
        order = chance.sample(range(contenders), contenders)
        orders += [order[at:] + order[:at] for at in chance.sample(range(contenders), contenders)]
    return orders[:rounds]


def paired_ratio(baseline: Sequence[float], candidate: Sequence[float], pairs: int = 1) -> Estimate:
    """Estimate the ratio from interleaved rounds, in which drift affects both sides alike.

    `pairs` is the number of ratios whose intervals must hold together.
    """
    return _ratio(*paired_difference(_logs(baseline), _logs(candidate), pairs))


def unpaired_ratio(
    baseline: Sequence[float], candidate: Sequence[float], pairs: int = 1
) -> Estimate:
    """Estimate the ratio from separate repeats, with Welch's interval for unequal variances."""
    return _ratio(*unpaired_difference(_logs(baseline), _logs(candidate), pairs))


def paired_difference(
    baseline: Sequence[float], candidate: Sequence[float], pairs: int = 1
) -> tuple[float, float | None]:
    """Return the mean of `candidate` minus `baseline`, and its margin if the rounds are enough."""
    gaps = [ours - theirs for theirs, ours in zip(baseline, candidate, strict=True)]
    if len(gaps) < MIN_ROUNDS:
        return fmean(gaps), None
    return fmean(gaps), _margin(variance(gaps) / len(gaps), len(gaps) - 1, pairs)


def unpaired_difference(
    baseline: Sequence[float], candidate: Sequence[float], pairs: int = 1
) -> tuple[float, float | None]:
    mean, sides = fmean(candidate) - fmean(baseline), (baseline, candidate)
    if min(map(len, sides)) < MIN_ROUNDS:
        return mean, None
    parts = [variance(side) / len(side) for side in sides]
    spread = sum(part**2 / (len(side) - 1) for part, side in zip(parts, sides, strict=True))
    return mean, _margin(sum(parts), sum(parts) ** 2 / spread if spread else 1, pairs)


def _logs(times: Sequence[float]) -> list[float]:
    return [math.log(time) for time in times]


def _margin(mean_variance: float, freedom: float, pairs: int) -> float:
    # Bonferroni's correction: the ratios share the risk, so that all their intervals hold together.
    return float(stdtrit(freedom, 1 - _RISK / pairs / 2)) * math.sqrt(mean_variance)


def _ratio(mean_log: float, margin: float | None) -> Estimate:
    if margin is None:
        return Estimate(math.exp(mean_log))
    return Estimate(math.exp(mean_log), math.exp(mean_log - margin), math.exp(mean_log + margin))
