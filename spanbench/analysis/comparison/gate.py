"""Check each contender against the baseline, as the `--fail-if-...` flags ask.

A check that the data cannot settle is `undecided`. It never counts as passed or as failed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from spanbench.analysis.comparison.work import WORK_SETTINGS
from spanbench.store.comparison import Check, CheckName, Comparison, Contender, Pair
from spanbench.store.result import lower_is_better

_NOT_A_SCORE = {"gen_len"}
_ROUNDING_ERROR = 1e-5
# LoadGen builds about twice the queries that a pass uses, in the model's own process.
_QUERY_BYTES, _SAMPLE_BYTES = 1200, 300

_NewCheck = Callable[..., Check]


@dataclass(frozen=True)
class Limits:
    """How much worse than the baseline a contender may be, as shares. None is not checked."""

    slower: float | None = None
    less_accurate: float | None = None
    more_memory: float | None = None
    different: bool = False


def run_checks(comparison: Comparison, limits: Limits) -> list[Check]:
    judges: tuple[tuple[CheckName, float | None, Callable[..., Check]], ...] = (
        ("slower", limits.slower, _speed),
        ("less_accurate", limits.less_accurate, _accuracy),
        ("more_memory", limits.more_memory, _memory),
        ("different", 0.0 if limits.different else None, _answers),
    )
    return [
        judge(partial(Check, check=name, contender=each.name, limit=limit), comparison, each, limit)
        for name, limit, judge in judges
        if limit is not None
        for each in comparison.contenders
        if each.name != comparison.baseline
    ]


def baseline_of(comparison: Comparison) -> Contender:
    return next(each for each in comparison.contenders if each.name == comparison.baseline)


def accuracy_losses(baseline: Contender, candidate: Contender) -> Iterator[tuple[str, float]]:
    """Yield each metric that both have, and by what share of the baseline's score it got worse."""
    if not (baseline.accuracy and candidate.accuracy):
        return
    answers_agree = candidate.agreement and not candidate.agreement.differs
    for name, before in baseline.accuracy.metrics.items():
        if name in _NOT_A_SCORE or (after := candidate.accuracy.metrics.get(name)) is None:
            continue
        loss = after - before if lower_is_better(name) else before - after
        # An error that is only rounding can grow many times over and still mean nothing.
        if not loss or (name.endswith("_error") and answers_agree and abs(loss) < _ROUNDING_ERROR):
            yield name, 0
        else:
            yield name, loss / abs(before) if before else math.copysign(math.inf, loss)


def why_scores_differ(baseline: Contender, candidate: Contender) -> str | None:
    """Return why two accuracy scores cannot be compared, or None if they can."""
    if not (baseline.accuracy and candidate.accuracy):
        name = (candidate if baseline.accuracy else baseline).name
        return f"{name} has no accuracy score; run it on labelled data with --mode both"
    if (theirs := baseline.accuracy.samples) != (ours := candidate.accuracy.samples):
        return f"they were scored on {theirs:,} and {ours:,} samples; use --mode both for each"
    if candidate.other_data:
        return f"they were scored on different data: {candidate.other_data}"
    return None if any(accuracy_losses(baseline, candidate)) else "they have no metric in common"


def memory_growth(baseline: Contender, candidate: Contender) -> tuple[float, float] | None:
    """Return the share by which peak memory grew, and the least of it that is due to the model.

    The least leaves out the variation between rounds, and the extra queries that LoadGen builds
    for a faster contender.
    """
    if not (baseline.peak_memory_bytes and candidate.peak_memory_bytes):
        return None
    theirs = max(baseline.rounds_memory_bytes, default=baseline.peak_memory_bytes)
    ours = min(candidate.rounds_memory_bytes, default=candidate.peak_memory_bytes)
    ours -= max(0, _loadgen_bytes(candidate) - _loadgen_bytes(baseline))
    return candidate.peak_memory_bytes / baseline.peak_memory_bytes - 1, ours / theirs - 1


def _loadgen_bytes(contender: Contender) -> float:
    return (contender.queries or 0) * _QUERY_BYTES + (contender.samples or 0) * _SAMPLE_BYTES


def _pair_with(comparison: Comparison, candidate: Contender) -> Pair | None:
    names = comparison.baseline, candidate.name
    return next((p for p in comparison.pairs if (p.baseline, p.candidate) == names), None)


def _why_passes_differ(comparison: Comparison, pair: Pair | None) -> str | None:
    if pair is None:
        return "both need a VALID performance pass"
    work = pair.different_work
    if not pair.figures:
        # This comparison was saved before pairs recorded their work.
        unequal = {each.setting for each in comparison.differences}
        names = (*WORK_SETTINGS, "qps", "generation", "data_fingerprint")
        work = [f"{name} differs" for name in names if name in unequal]
    return f"they did different work: {'; '.join(work)}" if work else None


def _speed(new: _NewCheck, comparison: Comparison, candidate: Contender, limit: float) -> Check:
    pair = _pair_with(comparison, candidate)
    why = _why_passes_differ(comparison, pair)
    if why or pair is None or pair.why:
        return new(outcome="undecided", why=why or (pair and pair.why))
    if candidate.errors:
        return new(outcome="undecided", why="some of its requests failed")
    figures = pair.figures or [pair.as_figure(comparison.metric)]
    over = [each for each in figures if each.ratio > 1 + limit]
    if slower := [each for each in over if each.verdict == "slower"]:
        worst = max(slower, key=lambda each: each.ratio)
        return new(outcome="failed", figure=worst.name, change=worst.ratio - 1)
    if load := pair.other_load:
        # A tail is seldom pinned down even on an idle machine, so only the typical time must be.
        is_ruled_out = (pair.high or math.inf) * load.baseline_slowdown <= 1 + limit
        if not is_ruled_out or any((each.low or 0) > 1 for each in over):
            why = (
                "other processes competed for the CPU, and these times neither show a regression "
                "nor rule one out; use more rounds or an idle machine"
            )
            return new(outcome="undecided", why=why)
    worst = max(figures, key=lambda each: each.high or 0)
    return new(
        outcome="passed",
        figure=worst.name,
        change=worst.ratio - 1,
        up_to=worst.high and worst.high - 1,
        why=None if pair.figures else f"this comparison stored only the {comparison.metric}",
    )


def _accuracy(new: _NewCheck, comparison: Comparison, candidate: Contender, limit: float) -> Check:
    baseline = baseline_of(comparison)
    if why := why_scores_differ(baseline, candidate):
        return new(outcome="undecided", why=why)
    name, loss = max(accuracy_losses(baseline, candidate), key=lambda each: each[1])
    is_within = loss <= limit or math.isclose(loss, limit)
    change = loss if math.isfinite(loss) else None
    return new(outcome="passed" if is_within else "failed", figure=name, change=change)


def _memory(new: _NewCheck, comparison: Comparison, candidate: Contender, limit: float) -> Check:
    why = _why_passes_differ(comparison, _pair_with(comparison, candidate))
    if candidate.served or baseline_of(comparison).served:
        why = "a server's memory cannot be measured from its client"
    if why or not (found := memory_growth(baseline_of(comparison), candidate)):
        return new(outcome="undecided", why=why or "a run has no figure for its peak memory")
    growth, least = found
    if growth <= limit or math.isclose(growth, limit):
        on_cpu = comparison.shared.get("device") == "cpu"
        return new(outcome="passed", change=growth, why=None if on_cpu else "host memory only")
    if least > limit:
        return new(outcome="failed", change=growth)
    why = (
        f"peak memory grew by {growth:.1%}, but the variation between rounds and LoadGen's extra "
        "queries for a faster model may explain that; a shorter --duration needs fewer queries"
    )
    return new(outcome="undecided", change=growth, why=why)


def _answers(new: _NewCheck, comparison: Comparison, candidate: Contender, limit: float) -> Check:
    if (agreement := candidate.agreement) is None:
        return new(outcome="undecided", why="it has no answers to the baseline's samples")
    return new(outcome="failed" if agreement.differs else "passed", why=agreement.why)
