"""Keeps the time of a search, and scales its trials to the budget."""

from dataclasses import dataclass, field
from time import monotonic

from spanbench.workflows.compare.equal_terms import ROUND_MS

_ROUNDS_IN_BUDGET = 300
_SHORTEST_ROUND_S = 0.3
_OVERRUN_SHARE = 0.07
_WRITING_S = 2.0
"""This is kept for starting the command and for writing the results."""


@dataclass
class Budget:
    total_s: float
    spent_before_s: float = 0
    """A search that is resumed had already used this much."""
    given_duration_s: float | None = None
    started_s: float = field(default_factory=monotonic)

    @property
    def spent_s(self) -> float:
        return self.spent_before_s + monotonic() - self.started_s

    @property
    def left_s(self) -> float:
        return self.total_s - _WRITING_S - self.spent_s

    @property
    def overrun_s(self) -> float:
        """The rounds may go this far past `left_s`, rather than leave the search with no result."""
        return _OVERRUN_SHARE * self.total_s

    @property
    def round_s(self) -> float:
        """The duration of a trial in the race, and of a fresh round."""
        scaled_s = min(ROUND_MS / 1000, max(_SHORTEST_ROUND_S, self.total_s / _ROUNDS_IN_BUDGET))
        return self.given_duration_s or scaled_s

    @property
    def first_trial_s(self) -> float:
        return min(self.round_s, ROUND_MS / 1000) / 2
