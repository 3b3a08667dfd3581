"""Build a comparison from run folders: speed ratios, differences by block, and answers."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, median

from spanbench.analysis.comparison.agreement import agreement
from spanbench.analysis.comparison.block_differences import block_differences, time_by_layer
from spanbench.analysis.comparison.figures import Figure, judged_figures, other_token_figures
from spanbench.analysis.comparison.pairs import TimedRun, judge_pair
from spanbench.analysis.comparison.setting_differences import (
    differences,
    shared_environment,
    shared_settings,
)
from spanbench.analysis.comparison.text_answers import why_texts_are_not_compared
from spanbench.analysis.comparison.work import different_samples
from spanbench.analysis.served import answers_in_text, is_served
from spanbench.analysis.statistics.repeats import (
    busiest_cores,
    invalid_rounds,
    metric_name,
    round_time_ns,
    timed_rounds,
)
from spanbench.conf.settings import SETTINGS
from spanbench.errors import InputError
from spanbench.store.comparison import BlockTimes, Comparison, Contender, Difference
from spanbench.store.result import Performance, Status, has_latencies, setting
from spanbench.store.run_folder import Run

_WORST_FIRST: tuple[Status, ...] = ("interrupted", "failed", "invalid", "ok")
_UNFAIR_IF_UNEQUAL = {
    "data_fingerprint": "their samples were not the same, so their answers are not compared",
    **{name: each.unfair_if_unequal for name, each in SETTINGS.items() if each.unfair_if_unequal},
    "cpu": "they ran on different CPUs, {}",
    "gpu": "they ran on different GPUs, {}",
}
_ROUGH_OVERHEAD = 1.5
_UNLIKE_LENGTHS = 1.2


def compare_runs(
    runs: Mapping[str, Run],
    folder: Path | None = None,
    varied: Collection[str] = (),
    with_blocks: bool = True,
) -> Comparison:
    """Compare runs against the first one that was timed to the end.

    Settings named in `varied` are meant to differ, so they cause no warning.
    """
    sides = [TimedRun(name, run, timed_rounds(run)) for name, run in runs.items()]
    if not all(setting(run, "find_peak") for run in runs.values()):
        # A peak cannot be compared with a latency, so such a run counts as one pass at its rate.
        sides = [
            TimedRun(side.name, _as_one_pass(side.run), list(map(_as_one_pass, side.rounds)))
            for side in sides
        ]
    timed = [side for side in sides if side.valid_ns and not side.dropped_out]
    scenarios = dict.fromkeys(setting(side.run, "scenario") for side in sides if side.rounds)
    if len(scenarios) > 1:
        raise InputError(
            f"the runs are of {' and '.join(scenarios)}, whose times mean different things; "
            "run them in one --scenario"
        )
    baseline = (timed or [side for side in sides if side.run.accuracy] or sides)[0]
    sessions = {setting(side.run, "comparison") for side in sides}
    interleaved = len(sessions) == 1 and None not in sessions
    pairs = list(itertools.combinations(timed, 2))
    figures = judged_figures([side.rounds[0] for side in timed]) if timed else []
    shown = [*figures[1:], *other_token_figures([baseline.run])]
    # A run that failed early has no resolved settings, so it is left out of the differences.
    started = [side for side in sides if side.run.status != "failed" or side.rounds] or sides
    unequal = _for_every_contender(differences([side.run for side in started]), started, sides)
    blocks, block_warnings = _blocks(baseline, started) if with_blocks else ([], [])
    statuses = {side.run.status for side in sides}
    return Comparison(
        status=next(status for status in _WORST_FIRST if status in statuses),
        baseline=baseline.name,
        metric=metric_name(baseline.run),
        interleaved=interleaved,
        shared=shared_settings([side.run for side in started]),
        environment=shared_environment([side.run for side in started]),
        contenders=[_contender(side, baseline, shown, folder) for side in sides],
        pairs=[judge_pair(*pair, figures, interleaved, len(pairs)) for pair in pairs],
        differences=unequal,
        blocks=blocks,
        warnings=[
            *_warnings(sides, unequal, varied, interleaved),
            *(text for side in timed for text in _text_warnings(baseline, side, varied)),
            *block_warnings,
        ],
        folder=folder,
    )


def _as_one_pass(run: Run) -> Run:
    config = {name: each for name, each in run.config.items() if name != "find_peak"}
    return run.model_copy(update={"config": config})


def _contender(
    side: TimedRun, baseline: TimedRun, metrics: Sequence[Figure], folder: Path | None
) -> Contender:
    run = side.run
    valid = [each.performance for each in side.rounds if each.performance and round_time_ns(each)]

    def typical(figure: Callable[[Performance], float | None]) -> float | None:
        measured = [value for each in valid if (value := figure(each)) is not None]
        return median(measured) if measured else None

    def token_times(field: str) -> dict[str, float]:
        found = list(filter(None, (getattr(each.tokens, field, None) for each in valid)))
        names = [name for name in ("p50", "p90", "p99") if found and all(name in f for f in found)]
        return {name: median(each[name] for each in found) for name in names}

    passes, served = [each.performance for each in side.rounds if each.performance], is_served(run)
    peaks_qps = [each.peak_qps for each in valid if each.peak_qps]
    inside = folder is not None and run.folder.is_relative_to(folder)
    return Contender(
        name=side.name,
        folder=str(run.folder.relative_to(folder) if folder and inside else run.folder),
        status=run.status,
        busy_rounds=sum(bool(busiest_cores(each)) for each in side.rounds if round_time_ns(each)),
        error=run.error,
        rounds_ns=side.times_ns,
        time_ns=geometric_mean(side.valid_ns) if valid else None,
        p99_ns=typical(lambda each: each.latency_ns["p99"]) if has_latencies(run) else None,
        samples_per_second=typical(lambda each: each.samples_per_second),
        tokens_per_second=typical(lambda each: each.tokens.per_second if each.tokens else None),
        load_s=None if served else typical(lambda each: each.load_s),
        peak_memory_bytes=None if served else typical(lambda each: each.peak_memory_bytes),
        peak_qps=geometric_mean(peaks_qps) if peaks_qps else None,
        accuracy=run.accuracy,
        agreement=None if side is baseline else agreement(baseline.run, run),
        metrics_ns={
            each.name: geometric_mean(times_ns)
            for each in metrics
            if (times_ns := list(filter(None, each.rounds_ns(side.rounds))))
        },
        rounds_memory_bytes=[] if served else [each.peak_memory_bytes for each in valid],
        queries=typical(lambda each: each.queries),
        samples=typical(lambda each: each.samples),
        other_data=different_samples(baseline.run, run),
        served=served,
        first_token_ns=token_times("first_token_ns"),
        per_output_token_ns=token_times("per_output_token_ns"),
        goodput_per_second=typical(lambda each: each.goodput_per_second),
        errors=dict(side.errors),
        rounds_with_errors=sum(bool(each.errors) for each in passes),
        client_limited_rounds=sum(each.client.was_the_limit for each in passes if each.client),
    )


def _for_every_contender(
    found: list[Difference], started: Sequence[TimedRun], sides: Sequence[TimedRun]
) -> list[Difference]:
    """Give each difference a value for every contender, using None for those that never started."""
    for difference in found:
        by_name = dict(zip((side.name for side in started), difference.values, strict=True))
        difference.values = [by_name.get(side.name) for side in sides]
    return found


def _blocks(baseline: TimedRun, sides: Sequence[TimedRun]) -> tuple[list[BlockTimes], list[str]]:
    traced = [side for side in sides if side.run.trace and not is_served(side.run)]
    if len(traced) < 2:
        return [], []
    times, warnings = {}, []
    for side in sorted(traced, key=lambda side: side is not baseline):
        trace = side.run.trace
        try:
            by_layer = time_by_layer(side.run)
        except InputError as problem:
            warnings.append(f"{side.name}'s blocks are left out: {problem}")
            continue
        if not (trace and by_layer):
            why = trace and trace.unavailable.get("framework")
            warnings.append(f"{side.name} has no layers: {why or 'use --trace-level framework'}")
            continue
        times[side.name] = by_layer
        if trace.overhead and trace.overhead.low > _ROUGH_OVERHEAD:
            cost = f"{trace.overhead.ratio:.1f} times as long"
            warnings.append(f"{side.name} took {cost} when traced, so its block times are rough")
        if setting(side.run, "device") != "cpu":
            warnings.append(f"{side.name}'s block times are only the host's time to launch work")
    one_model = len({setting(side.run, "model_name") for side in traced}) == 1
    return block_differences(times, one_model) if len(times) > 1 else [], warnings


def _text_warnings(baseline: TimedRun, side: TimedRun, varied: Collection[str]) -> Iterator[str]:
    """Say what keeps a server's generation from being like the other contender's."""
    runs = baseline.run, side.run
    if side is baseline or not any(map(answers_in_text, runs)):
        return
    names = f"{baseline.name} and {side.name}"
    if why := why_texts_are_not_compared(*runs):
        yield f"the answers of {names} are not compared: {why}"
    theirs, ours = (run.performance and run.performance.tokens for run in runs)
    if not (theirs and ours):
        return
    for name, tokens in ((baseline.name, theirs), (side.name, ours)):
        if tokens.counted_by == "chunks":
            yield f"{name} counts chunks, which can hold several tokens each; give --tokenizer"
    for what, lengths in (
        ("input", (theirs.mean_input, ours.mean_input)),
        ("output", (theirs.mean_output, ours.mean_output)),
    ):
        known = list(filter(None, lengths))
        if known and max(known) > _UNLIKE_LENGTHS * min(known) and f"{what}_tokens" not in varied:
            yield (
                f"not like for like: {names} had {known[0]:,.0f} and {known[1]:,.0f} {what} tokens "
                "in a request, on average"
            )


def _warnings(
    sides: Sequence[TimedRun],
    unequal: list[Difference],
    varied: Collection[str],
    interleaved: bool,
) -> Iterator[str]:
    for side in sides:
        name, run = side.name, side.run
        if run.status in ("failed", "interrupted"):
            yield f"{name} {'failed' if run.status == 'failed' else 'did not finish'}: {run.error}"
        for invalid in invalid_rounds(side.rounds, "round"):
            yield f"{name} is left out where it was {invalid}"
        if run.accuracy and (target := run.accuracy.target) and not target.met:
            yield f"{name} is under its accuracy target of {target.minimum:.2f}"
        if run.status == "ok" and not side.rounds:
            yield f"{name} has no performance pass, so its speed is not compared"
        passes = [each.performance for each in side.rounds if each.performance]
        if any(each.traced for each in passes):
            yield f"{name} was traced while it was timed, so its times include the trace's cost"
        if any(each.compilations for each in passes):
            yield f"{name} compiled while it was timed, and its times include that"
    for difference in unequal:
        if (
            text := _UNFAIR_IF_UNEQUAL.get(difference.setting)
        ) and difference.setting not in varied:
            values = " against ".join(dict.fromkeys(map(str, filter(None, difference.values))))
            yield f"not like for like: {text.format(values)}"
    if not interleaved and sum(bool(side.valid_ns) for side in sides) > 1:
        yield (
            "these runs were not interleaved, so any change in the machine between them counts as "
            "a difference, and the intervals do not allow for it"
        )
