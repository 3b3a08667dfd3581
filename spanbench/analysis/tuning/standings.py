"""Work out from what has been measured which candidates are still in the running."""

import math
from collections.abc import Iterator
from itertools import permutations

from spanbench.conf.choices import Quantize
from spanbench.store.tuning import BATCH_KEY, Tried, Tuning

_LEADING_BUILDS = 3
_WORTH_VARYING = 1.5
"""Other threads or batches seldom make up for a build that is slower than the best by more."""
_WORTH_RACING = 1.3
"""One short trial can be this far off."""
_MAX_ENTRANTS = 6
_CLEARLY_SLOWER = 1.15


def depends_on_batch(candidate: Tried) -> bool:
    """Dynamic quantization takes its scale from the whole batch, which changes the answers."""
    return candidate.settings.get("quantize") == Quantize.INT8_DYNAMIC


def checked_alike(tuning: Tuning, candidate: Tried) -> list[Tried]:
    """Return the candidates of the same build whose accuracy was checked, in the order tried."""
    return [each for each in tuning.candidates if each.accuracy and each.build == candidate.build]


def closest_check(tuning: Tuning, candidate: Tried) -> Tried | None:
    """Return the candidate whose accuracy says most about this one's, which may be itself."""
    alike = checked_alike(tuning, candidate)
    same_batches = [each for each in alike if _batching(each) == _batching(candidate)]
    if candidate.accuracy or same_batches:
        return candidate if candidate.accuracy else same_batches[0]
    if depends_on_batch(candidate) and candidate.settings.get(BATCH_KEY) == "1":
        # Larger batches can fail where single samples pass.
        alike = [each for each in alike if _passed(each)]
    return next(filter(_passed, alike), next(iter(alike), None))


def _batching(candidate: Tried) -> list[str | None]:
    return [candidate.settings.get(key) for key in ("workers", BATCH_KEY)]


def _passed(candidate: Tried) -> bool:
    return bool(candidate.accuracy and candidate.accuracy.met)


def in_the_running(tuning: Tuning) -> list[Tried]:
    """Return the timed candidates that are not known to lose accuracy, the fastest first."""
    alive = [
        each
        for each in tuning.candidates
        if each.status == "ok" and each.time_ns
        if (check := closest_check(tuning, each)) is None or _passed(check)
    ]
    return sorted(alive, key=_time_ns)


def _time_ns(candidate: Tried) -> float:
    return candidate.time_ns or math.inf


def best_of_each_build(candidates: list[Tried]) -> Iterator[Tried]:
    seen = []
    for each in sorted(candidates, key=_time_ns):
        if each.build not in seen:
            seen.append(each.build)
            yield each


def leaders(tuning: Tuning) -> list[Tried]:
    """Return the best candidate of each build that is worth more time."""
    best = list(best_of_each_build(in_the_running(tuning)))[:_LEADING_BUILDS]
    return [each for each in best if _time_ns(each) <= _WORTH_VARYING * _time_ns(best[0])]


def rivals_at_the_best_load(tuning: Tuning) -> list[dict[str, str]]:
    """Return the settings of the builds that began close to the best one, with the best one's load.

    Otherwise the first build to be given a better batch size would leave the others behind.
    """
    alive = in_the_running(tuning)
    if not alive:
        return []
    best, first_load = alive[0], tuning.candidates[0].load
    began_ns = next(_time_ns(each) for each in tuning.candidates if each.build == best.build)
    rivals = [
        each
        for each in alive
        if each.build != best.build and each.load == first_load
        if _time_ns(each) <= _WORTH_VARYING * began_ns
    ]
    return [each.settings | best.load for each in rivals[: _LEADING_BUILDS - 1]]


def is_past_a_worse_batch(tuning: Tuning, leader: Tried, settings: dict[str, str]) -> bool:
    """Return whether a step from the leader's batch size reaches one that has done clearly worse.

    Only trials that differ in nothing but their batch size count as evidence.
    """
    own, wanted = _batch_size(leader.settings), _batch_size(settings)
    timed = [each for each in tuning.candidates if each.build == leader.build and each.time_ns]
    for worse, better in permutations(timed, 2):
        far, near = _batch_size(worse.settings), _batch_size(better.settings)
        if (
            (wanted <= far < min(near, own) or wanted >= far > max(near, own))
            and worse.settings | {BATCH_KEY: ""} == better.settings | {BATCH_KEY: ""}
            and _time_ns(worse) > _WORTH_RACING * _time_ns(better)
        ):
            return True
    return False


def _batch_size(settings: dict[str, str]) -> int:
    return int(settings.get(BATCH_KEY, 1))


def is_hopeless(tuning: Tuning, build: dict[str, str]) -> bool:
    """Return whether a build combines two changes, of which one has already done harm alone."""
    parts = [
        each for each in best_of_each_build(tuning.candidates) if each.build.items() < build.items()
    ]
    plain_ns = min((_time_ns(each) for each in parts if len(each.build) == 1), default=math.inf)
    alive = [each.build for each in in_the_running(tuning)]
    return any(
        each.build not in alive or _time_ns(each) > _WORTH_VARYING * plain_ns
        for each in parts
        if len(each.build) > 1
    )


def challengers(tuning: Tuning) -> list[Tried]:
    return [each for each in in_the_running(tuning) if each is not tuning.baseline]


def has_unconfirmed_gain(tuning: Tuning) -> bool:
    """Return whether a challenger that keeps its accuracy has been faster than the baseline."""
    vetted = (each for each in challengers(tuning) if closest_check(tuning, each))
    return any((speedup_of(tuning, each) or 0) > 1 for each in vetted)


def entrants(tuning: Tuning) -> list[Tried]:
    """Return the challengers that may be the fastest, of the builds whose accuracy has passed."""
    vetted = [each for each in challengers(tuning) if closest_check(tuning, each)]
    if not vetted:
        return []
    close = [each for each in vetted if _time_ns(each) <= _WORTH_RACING * _time_ns(vetted[0])]
    close = close[:_MAX_ENTRANTS]
    # One stall can spoil the tail of a short trial, and leaves its median alone.
    steadiest = min(vetted, key=lambda each: each.first_median_ns or _time_ns(each))
    return close if steadiest in close else [*close[: _MAX_ENTRANTS - 1], steadiest]


def likely_loser(tuning: Tuning) -> tuple[Tried, Tried] | None:
    """Return a candidate that should have been faster, after the one that it lost to.

    That is the precision or option that most slowed its own backend, the winner's or the baseline's
    before any other. If none did, it is the runner-up among the builds.
    """
    timed = [each for each in tuning.candidates if each.status == "ok" and each.time_ns]
    builds = list(best_of_each_build(timed))
    plain = {each.build["backend"]: each for each in builds if len(each.build) == 1}
    pairs = [(plain[e.build["backend"]], e) for e in builds if e.build["backend"] in plain]
    slowed = [pair for pair in pairs if _time_ns(pair[1]) > _CLEARLY_SLOWER * _time_ns(pair[0])]
    best, baseline = tuning.winner or tuning.candidates[0], tuning.candidates[0]

    def interest(pair: tuple[Tried, Tried]) -> tuple[bool, float]:
        is_in_use = pair[0].build["backend"] in (best.build["backend"], baseline.build["backend"])
        return is_in_use, _time_ns(pair[1]) / _time_ns(pair[0])

    if slowed:
        return max(slowed, key=interest)
    others = [each for each in builds if each.build not in (best.build, baseline.build)]
    slower = (each for each in others if _time_ns(each) > _CLEARLY_SLOWER * _time_ns(best))
    return next(((best, each) for each in slower), None)


def speedup_of(tuning: Tuning, candidate: Tried) -> float | None:
    """Return the baseline's time over this one's. Only a finalist's has been confirmed."""
    if candidate.name == tuning.finalist and tuning.speedup:
        return tuning.speedup.ratio
    baseline = tuning.candidates[0]
    # An estimate of a peak is compared with the baseline's estimate, which errs in the same way.
    is_estimate = tuning.scenario == "Server" and not (candidate.race_ns or any(candidate.final_ns))
    baseline_ns = baseline.first_ns if is_estimate else baseline.time_ns
    return baseline_ns / candidate.time_ns if baseline_ns and candidate.time_ns else None
