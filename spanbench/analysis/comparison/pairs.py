"""Judge two contenders' speed, on each figure and as a whole."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from spanbench.analysis.comparison.figures import Figure, other_token_figures
from spanbench.analysis.comparison.work import SERVER_RATE, different_work
from spanbench.analysis.served import is_served
from spanbench.analysis.statistics.ratios import (
    MIN_ROUNDS,
    Estimate,
    paired_difference,
    paired_ratio,
    unpaired_difference,
    unpaired_ratio,
)
from spanbench.analysis.statistics.repeats import busiest_cores, round_time_ns
from spanbench.store.comparison import FigureRatio, OtherLoad, Pair, ServingCost, Verdict
from spanbench.store.result import setting
from spanbench.store.run_folder import Run

_BUSY_WIDENING = 2
"""On a busy machine, a difference counts only if an interval this much wider also shows it."""
_MAX_SLOWDOWN = 10
_MILD_SLOWDOWN = 2
_CPU_USE = ("backend", "device", "threads", "workers")


@dataclass(frozen=True)
class TimedRun:
    name: str
    run: Run
    rounds: list[Run]

    @property
    def times_ns(self) -> list[float | None]:
        return [round_time_ns(each) for each in self.rounds]

    @property
    def valid_ns(self) -> list[float]:
        return [time_ns for time_ns in self.times_ns if time_ns]

    @property
    def errors(self) -> Counter[str]:
        """The failed requests of all the rounds, by cause."""
        return sum((Counter(r.performance.errors) for r in self.rounds if r.performance), Counter())

    @property
    def dropped_out(self) -> bool:
        return self.run.status == "failed" and len(self.rounds) < (setting(self.run, "repeat") or 1)


def judge_pair(
    baseline: TimedRun,
    candidate: TimedRun,
    figures: Sequence[Figure],
    interleaved: bool,
    pair_count: int,
) -> Pair:
    load = _other_load(baseline, candidate, interleaved)

    def ratios_of(chosen: Sequence[Figure], count: int) -> Iterator[FigureRatio]:
        for figure in chosen:
            times_ns = figure.rounds_ns(baseline.rounds), figure.rounds_ns(candidate.rounds)
            if estimate := _estimate(*times_ns, interleaved, count):
                estimate = estimate.widened(figure.resolution)
                yield FigureRatio(
                    name=figure.name,
                    ratio=estimate.ratio,
                    low=estimate.low,
                    high=estimate.high,
                    verdict=_allowing_for(load, estimate).verdict,
                )

    ratios = list(ratios_of(figures, pair_count * len(figures)))
    token_ratios = list(ratios_of(other_token_figures([baseline.run]), 1))
    typical, verdict = ratios[0], overall_verdict(ratios)
    work = different_work(baseline.run, candidate.run)
    winner = {"faster": candidate, "slower": baseline}.get(verdict)
    why = None
    if work and not interleaved and not _only_at_chosen_rates(work, baseline.run, candidate.run):
        why = f"they did different work: {'; '.join(work)}"
    elif typical.low is None and interleaved:
        both = sum(map(all, zip(baseline.times_ns, candidate.times_ns, strict=False)))
        why = (
            f"too few rounds to judge: {both} were VALID for both, and {MIN_ROUNDS} are "
            "needed; raise --rounds"
        )
    elif typical.low is None:
        why = (
            f"too few repeats to judge: each run needs {MIN_ROUNDS} that are VALID; "
            "make them with run --repeat 5"
        )
    elif winner and winner.errors:
        why = f"{winner.name} leads, but some of its requests failed"
    elif winner and None in winner.times_ns:
        why = f"{winner.name} leads, but its INVALID rounds may have been its slow ones"
    if why:
        for each in (*ratios, *token_ratios):
            each.verdict = "inconclusive"
    return Pair(
        baseline=baseline.name,
        candidate=candidate.name,
        ratio=typical.ratio,
        low=typical.low,
        high=typical.high,
        verdict="inconclusive" if why else verdict,
        why=why,
        figures=ratios,
        different_work=work,
        other_load=load,
        token_figures=token_ratios,
        serving_cost=None if work else _serving_cost(baseline, candidate, interleaved),
    )


def _serving_cost(baseline: TimedRun, candidate: TimedRun, paired: bool) -> ServingCost | None:
    local, served = sorted((baseline, candidate), key=lambda side: is_served(side.run))
    if is_served(local.run) or not is_served(served.run) or setting(local.run, "find_peak"):
        return None
    if paired and (together := _in_both(local.times_ns, served.times_ns))[0]:
        added_ns, margin_ns = paired_difference(*together)
    else:
        added_ns, margin_ns = unpaired_difference(local.valid_ns, served.valid_ns)
    if margin_ns is None:
        return ServingCost(added_ns=added_ns, low_ns=None, high_ns=None)
    return ServingCost(added_ns=added_ns, low_ns=added_ns - margin_ns, high_ns=added_ns + margin_ns)


def _in_both(
    first_ns: list[float | None], second_ns: list[float | None]
) -> tuple[list[float], list[float]]:
    """Return both sides' times in the rounds that were VALID for both."""
    together = [(a, b) for a, b in zip(first_ns, second_ns, strict=False) if a and b]
    return [a for a, _ in together], [b for _, b in together]


def overall_verdict(figures: Sequence[FigureRatio]) -> Verdict:
    """Return the verdict of the scenario's own metrics, or else that of the typical time.

    The typical time decides only if no estimate of the scenario's metrics points the other way.
    """
    typical, *own = figures
    if decided := {each.verdict for each in own} - {"inconclusive"}:
        return decided.pop() if len(decided) == 1 else "inconclusive"
    opposed = any((each.ratio - 1) * (typical.ratio - 1) < 0 for each in own)
    return "inconclusive" if opposed else typical.verdict


def _estimate(
    baseline_ns: list[float | None], candidate_ns: list[float | None], paired: bool, count: int
) -> Estimate | None:
    if paired and (together := _in_both(baseline_ns, candidate_ns))[0]:
        return paired_ratio(*together, count)
    theirs, ours = list(filter(None, baseline_ns)), list(filter(None, candidate_ns))
    return unpaired_ratio(theirs, ours, count) if theirs and ours else None


def _only_at_chosen_rates(work: list[str], *runs: Run) -> bool:
    """Whether only the Server rate differs, as the user asked. That is a question of its own."""
    only_rates = all(each.startswith(SERVER_RATE) for each in work)
    return only_rates and all(run.config["qps"].by_user for run in runs)


def _other_load(baseline: TimedRun, candidate: TimedRun, interleaved: bool) -> OtherLoad | None:
    """Bound how much more other processes can have slowed one side than the other."""
    theirs, ours = _slowdown(baseline), _slowdown(candidate)
    if theirs == ours == 1:
        return None
    if all(setting(baseline.run, name) == setting(candidate.run, name) for name in _CPU_USE):
        if interleaved:
            # The shuffled order turns the load into noise, which the interval measures.
            theirs = ours = 1
        elif (shared := min(theirs, ours)) <= _MILD_SLOWDOWN:
            # A heavier load does not cancel, because the reading stops rising once no core is free.
            theirs, ours = theirs / shared, ours / shared
    return OtherLoad(baseline_slowdown=theirs, candidate_slowdown=ours)


def _slowdown(side: TimedRun) -> float:
    """Return how much longer a model takes if it needs every core and gets only the free ones."""
    taken = fmean(busiest_cores(each) or 0 for each in side.rounds if round_time_ns(each))
    free_share = 1 - taken / (side.run.environment.cpu_count or 1)
    return 1 / max(free_share, 1 / _MAX_SLOWDOWN)


def _allowing_for(load: OtherLoad | None, estimate: Estimate) -> Estimate:
    if not (load and estimate.low and estimate.high):
        return estimate
    ratio, margin = estimate.ratio, (estimate.high / estimate.ratio) ** _BUSY_WIDENING
    return Estimate(
        ratio, ratio / margin / load.candidate_slowdown, ratio * margin * load.baseline_slowdown
    )
