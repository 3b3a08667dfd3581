"""Uses the rest of the budget on the report: traces, and the accuracy of the builds that lost."""

from contextlib import suppress

from spanbench.analysis.tuning import standings
from spanbench.analysis.tuning.explanation import explain
from spanbench.conf.choices import TraceLevel
from spanbench.errors import SpanbenchError
from spanbench.store.run_folder import Run
from spanbench.store.tuning import Tried
from spanbench.workflows.run.listeners import OutOfTimeError
from spanbench.workflows.tune.trials import Trials


def explain_result(trials: Trials, level: TraceLevel, queries: int | None) -> None:
    """Trace the winner beside the baseline, and a likely candidate beside the one it lost to."""
    tuning = trials.tuning
    tuning.explanations = []
    pairs = [(tuning.candidates[0], tuning.winner)] if tuning.winner else []
    for pair in [*pairs, *filter(None, [standings.likely_loser(tuning)])]:
        runs = {each.name: run for each in pair if (run := _traced(trials, each, level, queries))}
        if len(runs) == len(pair):
            with suppress(SpanbenchError):
                tuning.explanations += filter(None, [explain(runs)])


def _traced(trials: Trials, candidate: Tried, level: TraceLevel, queries: int | None) -> Run | None:
    """Return the traced run. A failure here takes nothing from what has been measured."""
    try:
        if (left_s := trials.budget.left_s) <= 0:
            raise OutOfTimeError
        settings = trials.settings_of(candidate.settings)
        with trials.bench.using(candidate.name, settings, left_s) as entrant:
            pass
        return entrant.trace(level, queries)
    except OutOfTimeError:
        trials.note("the budget left no time to trace all the candidates that the report explains")
    except SpanbenchError as error:
        trials.note(f"{candidate.name} could not be traced: {error}")
    return None


def check_other_builds(trials: Trials) -> None:
    """Check the accuracy of each build that was too slow to need it, while there is time."""
    tuning = trials.tuning
    timed = [each for each in tuning.candidates if each.status == "ok"]
    for candidate in standings.best_of_each_build(timed):
        if standings.checked_alike(tuning, candidate):
            continue
        prepared = trials.bench.prepared
        entrant = prepared.get(candidate.name) or prepared[tuning.candidates[0].name]
        needed_s = entrant.answering_s(tuning.accuracy_samples or 1)
        if needed_s + (candidate.name not in prepared) * entrant.prepare_s < trials.budget.left_s:
            trials.check_accuracy(candidate, trials.budget.left_s, is_needed=False)
