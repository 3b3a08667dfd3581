"""Spends the budget on finding the fastest candidate that keeps its accuracy.

Every choice follows from `tuning.json` and the time that is left, so a stopped search resumes
where it was. No time that is measured here counts towards the claim.
"""

import math
import random
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import filterfalse

from spanbench.analysis.statistics.ratios import MIN_ROUNDS
from spanbench.analysis.tuning import standings
from spanbench.store.tuning import Tried, build_of
from spanbench.workflows.tune.bench import Entrant
from spanbench.workflows.tune.space import Values, with_single_samples
from spanbench.workflows.tune.trials import Trials

MAX_ROUNDS = 10
_BUILDS_SHARE, _EXPLORING_SHARE = 0.6, 0.85
"""The shares of the search's time by which new builds, and then new loads, must have been tried."""
_ROUNDS_SHARE, _TRACES_SHARE, _ONE_CANDIDATE_SHARE = 0.3, 0.08, 0.2
"""These are shares of the whole budget."""
_TRACES = 4
_MAX_RACE_TRIALS = 8
_TIME_MARGIN = 1.1


class Search:
    def __init__(self, trials: Trials, traces: bool) -> None:
        self._trials, self._tuning, self._budget = trials, trials.tuning, trials.budget
        self._traces = traces

    def find_finalist(self) -> Tried | None:
        """Return the best challenger whose accuracy has passed with its very own settings."""
        self._explore()
        self._tuning.untried = list(map(self._trials.space.name, self._untried(self._builds())))
        survivors = self._race()
        for candidate in [*survivors, *standings.challengers(self._tuning)]:
            if candidate not in standings.challengers(self._tuning):
                continue
            spare_s = self._budget.left_s - self._rounds_s(MIN_ROUNDS, candidate)
            if not candidate.accuracy and spare_s > 0:
                self._trials.check_accuracy(candidate, spare_s)
            is_affordable = self._rounds_s(MIN_ROUNDS, candidate) <= self._spendable_s()
            if candidate.accuracy and candidate.accuracy.met and is_affordable:
                return candidate
        return None

    def has_more_to_try(self) -> bool:
        variations = self._variations(standings.leaders(self._tuning))
        return bool(
            standings.challengers(self._tuning) or self._untried([*self._builds(), *variations])
        )

    def affordable_rounds(self, finalist: Tried) -> int:
        spare_s = self._budget.left_s - self.traces_s()
        return max(MIN_ROUNDS, min(MAX_ROUNDS, int(spare_s / self._rounds_s(1, finalist))))

    def least_budget_s(self) -> float:
        """Return about how long it takes to try, check and confirm a single candidate."""
        baseline = self._entrant(None)
        answering_s = baseline.answering_s(self._tuning.accuracy_samples or 1)
        finalists = self._tuning.baseline, self._leader()
        rounds_s = max(self._rounds_s(MIN_ROUNDS + 1, each) for each in finalists)
        return 2 * (baseline.prepare_s + answering_s) + rounds_s

    def _explore(self) -> None:
        trials, tuning = self._trials, self._tuning
        while True:
            share = self._spent_share()
            leaders = standings.leaders(tuning)
            unchecked = [each for each in leaders if not standings.closest_check(tuning, each)]
            builds = self._untried(self._builds())
            is_alone = len(tuning.candidates) == 1 and self._spare_s(MIN_ROUNDS) > 0
            if builds and (share < _BUILDS_SHARE or is_alone):
                self._screen(builds)
            elif unchecked and (share < _EXPLORING_SHARE or self._is_urgent(unchecked[0])):
                trials.check_accuracy(unchecked[0], self._spare_s(MIN_ROUNDS))
            elif share >= _EXPLORING_SHARE and not is_alone:
                return
            elif wave := self._untried(self._variations(leaders)):
                self._screen(wave)
            elif leaders and not leaders[0].accuracy:
                # If other batches or workers have changed its answers, the search goes on.
                trials.check_accuracy(leaders[0], self._spare_s(MIN_ROUNDS))
            elif builds:
                self._screen(builds)
            else:
                return

    def _builds(self) -> list[Values]:
        builds = self._trials.space.builds()
        return [each for each in builds if not standings.is_hopeless(self._tuning, build_of(each))]

    def _is_urgent(self, leader: Tried) -> bool:
        """The fastest build is checked even if that shortens the race and the rounds."""
        is_first = leader is standings.in_the_running(self._tuning)[0]
        return is_first and self._spare_s(MIN_ROUNDS) > 0

    def _variations(self, leaders: list[Tried]) -> Iterator[Values]:
        bound_ms, checked = self._tuning.latency_bound_ms, self._tuning.accuracy_samples or 1
        for leader in leaders:
            near = self._trials.space.neighbours(leader, bound_ms and 1e6 * bound_ms, checked)
            yield from filterfalse(
                partial(standings.is_past_a_worse_batch, self._tuning, leader), near
            )
        yield from standings.rivals_at_the_best_load(self._tuning)
        for each in self._tuning.candidates:
            has_failed = each.accuracy and not each.accuracy.met
            if has_failed and standings.depends_on_batch(each):
                yield from filter(None, [with_single_samples(each.settings)])

    def _untried(self, wanted: Iterable[Values]) -> list[Values]:
        tried, new = [each.settings for each in self._tuning.candidates], []
        for values in wanted:
            if values not in tried and values not in new:
                new.append(values)
        return new

    def _screen(self, wave: list[Values]) -> None:
        """Try the first of these, or on a cluster as many as can run at once."""
        usual_s = 3 * (self._entrant(None).prepare_s + self._entrant(None).round_s())
        limit_s = max(_ONE_CANDIDATE_SHARE * self._budget.total_s, usual_s)
        self._trials.screen(wave[: self._trials.at_once()], min(limit_s, self._spare_s(MIN_ROUNDS)))

    def _race(self) -> list[Tried]:
        """Halve the field and double its trials, until one is left. Return it in order."""
        field, trial_count = standings.entrants(self._tuning), 1
        dropped: list[Tried] = []
        baseline_ns = self._tuning.candidates[0].time_ns or math.inf
        if field and (field[0].time_ns or 0) > 2 * baseline_ns:
            return field
        while len(field) > 1 and trial_count <= _MAX_RACE_TRIALS:
            for done in range(trial_count):
                field = self._one_more_trial(field, done) or field[:1]
            field.sort(key=lambda each: (not each.race_ns, each.time_ns or math.inf))
            kept = math.ceil(len(field) / 2)
            if len(field) == 2 and trial_count < _MAX_RACE_TRIALS and _are_close(*field):
                kept = 2
            field, dropped = field[:kept], [*field[kept:], *dropped]
            trial_count *= 2
        return [*field, *dropped]

    def _one_more_trial(self, field: list[Tried], done: int) -> list[Tried]:
        """Time each entrant that has only `done` trials, in a new order. Return those that remain.

        If there is no time for them all, the slowest leave first.
        """
        field = sorted(field, key=lambda each: each.time_ns or math.inf)
        while len(field) > 1:
            waiting = [each for each in field if len(each.race_ns) <= done]
            if sum(map(self._race_trial_s, waiting)) <= self._spare_s(self._wanted_rounds()):
                for candidate in random.sample(waiting, len(waiting)):
                    self._trials.race(candidate, self._spare_s(MIN_ROUNDS))
                break
            field.pop()
        return [each for each in field if each.status == "ok"]

    def _race_trial_s(self, candidate: Tried) -> float:
        entrant = self._entrant(candidate)
        preparing_s = 0 if candidate.name in self._trials.bench.prepared else entrant.prepare_s
        if entrant.is_server or entrant.start_s is None:
            return preparing_s + entrant.round_s()
        return preparing_s + entrant.start_s + 1.5 * self._budget.round_s

    def _entrant(self, candidate: Tried | None) -> Entrant:
        """Return the prepared candidate whose costs are most like this one's."""
        prepared, baseline = self._trials.bench.prepared, self._tuning.candidates[0]
        alike = [e for e in self._tuning.candidates if candidate and e.build == candidate.build]
        return next(
            prepared[e.name] for e in [candidate, *alike, baseline] if e and e.name in prepared
        )

    def _rounds_s(self, rounds: int, finalist: Tried | None) -> float:
        baseline_s = self._entrant(None).round_s()
        # A candidate that is worth finding is faster, which shortens its rounds.
        finalist_s = self._entrant(finalist).round_s() if finalist else baseline_s / 2
        return _TIME_MARGIN * rounds * (baseline_s + finalist_s)

    def traces_s(self) -> float:
        each_s = self._entrant(None).prepare_s if self._traces else 0
        return min(_TRACES * each_s, _TRACES_SHARE * self._budget.total_s)

    def _leader(self) -> Tried | None:
        return next(iter(standings.challengers(self._tuning)), None)

    def _wanted_rounds(self) -> int:
        rounds = int(_ROUNDS_SHARE * self._budget.total_s / self._rounds_s(1, self._leader()))
        return max(MIN_ROUNDS, min(MAX_ROUNDS, rounds))

    def _spendable_s(self) -> float:
        return self._budget.left_s + self._budget.overrun_s

    def _spare_s(self, rounds: int) -> float:
        """Return the time that is left, apart from what the finalist will need."""
        leader = self._leader()
        needed_s = self._rounds_s(rounds, leader)
        if rounds > MIN_ROUNDS:
            entrant = self._entrant(leader)
            needed_s += self.traces_s() + entrant.answering_s(self._tuning.accuracy_samples or 1)
        return self._budget.left_s - needed_s

    def _spent_share(self) -> float:
        spent_s, spare_s = self._budget.spent_s, self._spare_s(self._wanted_rounds())
        return spent_s / (spent_s + spare_s) if spare_s > 0 else 1


def _are_close(first: Tried, second: Tried) -> bool:
    """Return whether the trials of two candidates overlap, and differ enough to matter."""
    if len(first.race_ns) < 2 or len(second.race_ns) < 2:
        return bool(first.race_ns and second.race_ns)
    return max(first.race_ns) > min(second.race_ns) and len(first.race_ns) < _MAX_RACE_TRIALS / 2
