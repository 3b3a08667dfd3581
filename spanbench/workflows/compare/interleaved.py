"""Prepares each contender once, and then times them all in shuffled rounds."""

import os
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from spanbench.analysis.comparison.assemble import compare_runs
from spanbench.analysis.statistics.ratios import shuffled_rounds
from spanbench.conf.choices import Mode
from spanbench.errors import InputError
from spanbench.report.tables.repeats_and_probes import describe_probe, describe_round
from spanbench.report.units import counted, rough_duration
from spanbench.store import layout
from spanbench.store.atomic import remove
from spanbench.store.comparison import Comparison, write_comparison
from spanbench.store.result import Setting
from spanbench.store.run_folder import Run, create_folder
from spanbench.workflows.compare.equal_terms import on_equal_terms, with_short_rounds
from spanbench.workflows.compare.served import borrowing
from spanbench.workflows.run.config import describe_config
from spanbench.workflows.run.listeners import RunListener
from spanbench.workflows.run.plan import Plan
from spanbench.workflows.run.writer import RunInterrupted
from spanbench.workflows.trials.group import CandidateGroup
from spanbench.workflows.trials.peak import PEAK_CONFIG, USUAL_PROBES, RepeatedSearch
from spanbench.workflows.trials.runner import TrialRunner, conclude_by_median

_BATCH = "max_batch_size"


def run_interleaved(
    plans: Mapping[str, Plan],
    rounds: int,
    varied: Collection[str],
    out: Path | None,
    listener: RunListener,
    stored: Mapping[str, Run],
) -> Comparison:
    """Run a comparison. A contender that fails drops out; it is an error only if none can start.

    The `stored` runs are not run again. They come first, so the first of them is the baseline.
    """
    folder = create_folder(out, f"{next(iter(plans.values())).manifest.name}-compare")
    comparison = _InterleavedRounds(plans, rounds, varied, folder, listener, stored)
    try:
        comparison.prepare()
        comparison.time_rounds()
        comparison.finish()
        return comparison.save(with_blocks=True)
    except KeyboardInterrupt:
        comparison.group.interrupt("the comparison was interrupted")
        comparison.save()
        raise RunInterrupted(folder) from None
    finally:
        # This empty folder only reserved the name. Each contender has its own logs.
        (folder / layout.LOGS).rmdir()


class _InterleavedRounds:
    """The steps of a comparison, each of which updates `comparison.json`."""

    def __init__(
        self,
        plans: Mapping[str, Plan],
        rounds: int,
        varied: Collection[str],
        folder: Path,
        listener: RunListener,
        stored: Mapping[str, Run],
    ) -> None:
        self._stored = stored
        self._varied, self._folder, self._listener = varied, folder, listener
        self._rounds = 0 if next(iter(plans.values())).settings.mode is Mode.ACCURACY else rounds
        config = {
            "repeat": Setting(value=self._rounds, source="comparison"),
            # This shared id later shows that the contenders' folders hold the same rounds.
            "comparison": Setting(value=os.urandom(8).hex(), source="comparison"),
        }
        self._finds_peak = next(iter(plans.values())).settings.find_peak
        config |= PEAK_CONFIG if self._finds_peak else {}
        plans = {name: with_short_rounds(plan) for name, plan in plans.items()}
        self.group = CandidateGroup(plans, folder, listener, config)
        self._extra_config = config
        self._trials: defaultdict[str, list[Run]] = defaultdict(list)
        self._searches: dict[str, RepeatedSearch] = {}

    def prepare(self) -> None:
        group = self.group
        self.save()
        served = [name for name, runner in group.runners.items() if runner.plan.source.url]
        local = [name for name in group.runners if name not in served]
        group.each(lambda _, runner: runner.prepare(), local)
        if lender := next((group.runners[name] for name in local if name in group.active), None):
            config = describe_config(lender.plan, lender.prepared, lender.plan.loadgen)
            for name in served:
                self._replan(name, borrowing(group.runners[name].plan, config))
        group.each(lambda _, runner: runner.prepare(), served)
        if len({runner.plan.settings.given().get(_BATCH) for runner in group.runners.values()}) > 1:
            group.each(lambda _, runner: _require_batch_size(runner))
        if group.active:
            terms = on_equal_terms(group.each(lambda _, runner: (runner.plan, runner.prepared)))
            group.each(lambda name, runner: runner.size(*terms[name]))
        if self._finds_peak:
            self._searches = group.each(lambda _, runner: RepeatedSearch(runner, "round"))
        self.save()
        if not group.active:
            raise group.combined_error()
        estimates_s: Counter[str] = Counter()
        for name in group.active:
            estimates_s.update(group.runners[name].passes.estimates_s())
        passes = self._rounds * (USUAL_PROBES if self._finds_peak else 1)
        total_s = estimates_s.total() + (passes - 1) * estimates_s["performance"]
        rounds = f" in {counted(self._rounds, 'round')}" if self._rounds else ""
        names = ", ".join([*self._stored, *group.active])
        self._listener.say(f"Comparing {names}{rounds}: about {rough_duration(total_s)}")

    def time_rounds(self) -> None:
        names = self.group.active
        orders = shuffled_rounds(len(names), self._rounds, random.Random())
        for number, order in enumerate(orders, 1):
            stage = f"round {number} of {self._rounds}"
            in_order = [names[at] for at in order]
            if self._finds_peak:
                summaries = self._search(in_order, stage)
            else:
                summaries = self.group.each(self._time, in_order, stage)
            if summaries:
                line = ", ".join(f"{name} {summaries[name]}" for name in names if name in summaries)
                self._listener.say(f"{stage.capitalize()}: {line}")
                self.save()

    def finish(self) -> None:
        self.group.each(
            lambda name, runner: runner.finish(
                self._searches[name].conclusion()
                if self._finds_peak
                else conclude_by_median(self._trials[name], "round"),
                accuracy_is_optional=not runner.plan.settings.is_given("mode"),
            )
        )

    def save(self, with_blocks: bool = False) -> Comparison:
        runs = {**self._stored, **self.group.runs()}
        comparison = compare_runs(runs, self._folder.absolute(), self._varied, with_blocks)
        write_comparison(self._folder, comparison)
        return comparison

    def _replan(self, name: str, plan: Plan) -> None:
        """Give a contender that has not been prepared another plan, in the same folder."""
        writer = self.group.runners[name].writer
        remove(writer.folder)
        # The old writer passes on only the notes that it has not shown, under the contender's name.
        self.group.runners[name] = TrialRunner(plan, writer, extra_config=self._extra_config)

    def _time(self, name: str, runner: TrialRunner) -> str:
        """Run one contender's trial of this round, and return a summary of it."""
        self._trials[name].append(trial := runner.time(layout.REPEATS))
        return describe_round(trial)

    def _search(self, order: Sequence[str], stage: str) -> dict[str, str]:
        """Run one search of each contender, and summarise them. Their probes take turns."""
        searches = {name: self._searches[name].probes() for name in order}
        while order:
            probes = self.group.each(lambda name, _: next(searches[name], None), order, stage)
            for name, probe in probes.items():
                if probe:
                    self._listener.say(f"{stage.capitalize()}, {name}: {describe_probe(probe)}")
            order = [name for name, probe in probes.items() if probe]
        return {
            name: describe_round(self._searches[name].finished[-1]) for name in self.group.active
        }


def _require_batch_size(runner: TrialRunner) -> None:
    """Refuse a contender that is named after a batch size at which it would not run."""
    asked = runner.plan.settings.given().get(_BATCH, 0)
    if (largest := runner.prepared.system.serving.max_batch_size) < asked:
        raise InputError(f"the model takes batches of at most {largest}, not {asked}")
