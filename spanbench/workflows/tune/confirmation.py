"""Makes the claim: fresh, interleaved rounds of the finalist against the baseline.

The best of many noisy trials looks better than it is, so no trial of the search is used here. One
candidate gets one attempt, with a number of rounds that does not depend on their results.
"""

import random
from time import monotonic

from spanbench.analysis.comparison.assemble import compare_runs
from spanbench.analysis.statistics.ratios import MIN_ROUNDS, shuffled_rounds
from spanbench.analysis.tuning.metric import tuned_figure
from spanbench.conf.choices import Scenario
from spanbench.store.comparison import FigureRatio, Pair
from spanbench.store.run_folder import Run, load
from spanbench.store.tuning import Speedup, Tried
from spanbench.workflows.tune.trials import Trials

MIN_GAIN = 1.02
"""Two processes can differ by this much in every round for no better reason than their layout."""


def confirm(trials: Trials, finalist: Tried, rounds: int, kept_s: float) -> None:
    """Stop before `rounds` only if another would leave less than `kept_s` of the budget."""
    tuning = trials.tuning
    sides = [tuning.candidates[0], finalist]
    trials.listener.say(f"Confirming {finalist.name} against {sides[0].name} in {rounds} rounds")
    runs = _time_rounds(trials, sides, rounds, kept_s)
    tuning.finalist = finalist.name
    if runs is None:
        cause = finalist.error or "the budget ran out"
        tuning.why_no_winner = f"its rounds did not finish: {cause}"
        return
    comparison = compare_runs(runs, with_blocks=False)
    baseline_ns, finalist_ns = (list(filter(None, side.final_ns)) for side in sides)
    if not comparison.pairs:
        # In Server, the baseline may meet the bound at no rate at all.
        is_only_one = tuning.scenario == Scenario.SERVER and all(finalist.final_ns)
        tuning.why_no_winner = None if is_only_one else _why_invalid(runs, sides)
        return
    pair = comparison.pairs[0]
    figure = next(each for each in pair.figures if each.name == tuning.metric)
    tuning.speedup = Speedup(
        ratio=1 / figure.ratio,
        low=figure.high and 1 / figure.high,
        high=figure.low and 1 / figure.low,
        rounds=min(len(baseline_ns), len(finalist_ns)),
    )
    tuning.why_no_winner = why_not_a_win(pair, figure)
    if pair.other_load:
        trials.note(
            "other processes competed for the CPU in the rounds, which affects the speed-up"
        )


def why_not_a_win(pair: Pair, figure: FigureRatio) -> str | None:
    if pair.why:
        return pair.why.partition(";")[0]
    if figure.verdict == "slower":
        return "it is slower"
    if figure.verdict != "faster":
        if figure.high and figure.high < 1:
            return "other processes on the machine could explain its lead"
        return "the difference is within the noise"
    if pair.verdict != "faster":
        slower = (each.name for each in pair.figures if each.ratio > 1)
        return f"its {next(slower, 'other figure')} is worse"
    return f"it gains under {MIN_GAIN - 1:.0%}" if 1 / figure.ratio < MIN_GAIN else None


def _time_rounds(
    trials: Trials, sides: list[Tried], rounds: int, kept_s: float
) -> dict[str, Run] | None:
    budget, entrants, start_s = trials.budget, {}, monotonic()
    for side in sides:
        side.final_ns = []
    for number, order in enumerate(shuffled_rounds(len(sides), rounds, random.Random())):
        usual_s = (monotonic() - start_s) / max(1, number)
        if number >= MIN_ROUNDS and usual_s > budget.left_s - kept_s:
            break
        for side in (sides[place] for place in order):
            with trials.attempt(side, budget.left_s + budget.overrun_s, True) as entrant:
                if entrant:
                    trial = entrant.fresh_round()
                    trials.tuning.metric = (figure := tuned_figure(trial)).name
                    side.final_ns += figure.rounds_ns([trial])
                    entrants[side.name] = entrant
            if len(side.final_ns) <= number:
                return None
        trials.save()
        trials.listener.measured(trials.tuning, sides[1], f"round {number + 1} of {rounds}")
    for entrant in entrants.values():
        entrant.settle()
    return {side.name: load(entrants[side.name].runner.writer.folder) for side in sides}


def _why_invalid(runs: dict[str, Run], sides: list[Tried]) -> str:
    side = next(each for each in reversed(sides) if None in each.final_ns)
    performance = runs[side.name].performance
    reasons = "; ".join(performance.reasons if performance else ())
    return f"rounds of {side.name} were INVALID" + (f": {reasons}" if reasons else "")
