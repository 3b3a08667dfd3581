"""The words in which the terminal and the page give the result of a search."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from spanbench.analysis.comparison.block_differences import OUTSIDE
from spanbench.analysis.tuning import standings
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.report.units import counted, duration_ns, rough_duration, significant
from spanbench.report.wording import Notice
from spanbench.store.tuning import (
    AGREEMENT,
    BASELINE,
    BATCH_KEY,
    BEST,
    MAX_BATCH_SIZE,
    Explanation,
    KeptAccuracy,
    Speedup,
    Tried,
    Tuning,
)

_RESOLUTION = 0.02
"""An interval wider than this cannot tell 99% from 97%."""
_ENOUGH_WITH_NO_INTERVAL = 5000


def title(tuning: Tuning) -> str:
    on = f" on {tuning.dataset}" if tuning.dataset else ""
    tried = counted(len(tuning.candidates), "candidate")
    return (
        f"{tuning.model_name} in {tuning.scenario}{on}: {tried} "
        f"in {rough_duration(tuning.spent_s)} of {rough_duration(tuning.budget_s)}"
    )


def share_text(share: float) -> str:
    return f"{100 * share:.4g}%"


def kept_text(accuracy: KeptAccuracy) -> str:
    """Round down, so that a share just under the minimum never reads as if it met it."""
    return f"{int(1000 * accuracy.kept + 1e-9) / 10:.1f}%"


def speed_text(tuning: Tuning, time_ns: float | None) -> str:
    if not time_ns:
        return "no VALID round"
    if tuning.scenario == "Server":
        return f"{significant(1e9 / time_ns)} queries/s"
    return duration_ns(time_ns)


def metric_text(tuning: Tuning) -> str:
    if tuning.scenario != "Server":
        return tuning.metric
    bound_ms = tuning.latency_bound_ms
    return f"peak rate within {bound_ms:g} ms" if bound_ms else "peak rate within the bounds"


def statements(tuning: Tuning) -> list[Notice]:
    """Return the verdict, and then the accuracy behind it."""
    if not tuning.is_finished:
        detail = "Nothing has been confirmed. Run the same command again to resume."
        return [Notice("The search has not finished", detail, "warn")]
    baseline, finalist, speedup = (
        tuning.candidates[0],
        tuning.named(tuning.finalist),
        tuning.speedup,
    )
    if not finalist:
        return [
            Notice(f"The baseline, {baseline.name}, stands", f"{_sentence(tuning.why_no_winner)}.")
        ]
    valid_ns = [each.time_ns if any(each.final_ns) else None for each in (finalist, baseline)]
    times = f"{metric_text(tuning)} {' against '.join(speed_text(tuning, ns) for ns in valid_ns)}"
    if not tuning.winner:
        measured = (
            f" It was {speedup.ratio:.2f} times as fast{_interval(speedup)}." if speedup else ""
        )
        detail = f"The best other candidate was {finalist.name}, but {tuning.why_no_winner}."
        return [Notice(f"The baseline, {baseline.name}, stands", detail + measured)]
    if speedup:
        headline = f"{finalist.name} is {speedup.ratio:.2f} times as fast as {baseline.name}"
        detail = (
            f"The 95% interval is {speedup.low:.2f} to {speedup.high:.2f}, from {speedup.rounds} "
            f"fresh, interleaved rounds: {times}."
        )
    else:
        headline = f"{finalist.name} meets the bound, and {baseline.name} does not"
        detail = f"In {len(finalist.final_ns)} fresh, interleaved rounds: {times}."
    assert finalist.accuracy, "a finalist has passed an accuracy check"
    return [Notice(headline, detail, "good"), _accuracy(tuning, finalist.accuracy)]


def _sentence(text: str | None) -> str:
    return (text or "")[:1].upper() + (text or "")[1:]


def _interval(speedup: Speedup) -> str:
    return f" (95% interval {speedup.low:.2f} to {speedup.high:.2f})" if speedup.low else ""


def _accuracy(tuning: Tuning, accuracy: KeptAccuracy) -> Notice:
    samples, wanted = counted(accuracy.samples, "sample"), share_text(tuning.min_accuracy)
    interval = ""
    if accuracy.low is not None and accuracy.high is not None:
        interval = f" The 95% interval is {accuracy.low:.1%} to {accuracy.high:.1%}."
    if accuracy.metric == AGREEMENT:
        return Notice(
            f"It gives the baseline's answer for {kept_text(accuracy)} of {samples}",
            f"With no score to keep, {wanted} of the answers had to agree.{interval}",
        )
    return Notice(
        f"It keeps {kept_text(accuracy)} of the baseline's {accuracy.metric}",
        f"It scores {accuracy.value:.2f} against {accuracy.baseline_value:.2f} on the same "
        f"{samples}, and had to keep {wanted}.{interval}",
    )


def warnings(tuning: Tuning) -> Iterator[str]:
    if (winner := tuning.winner) and winner.accuracy:
        is_lossy = bool(winner.settings.keys() & {"dtype", "quantize"})
        if is_lossy and tuning.dataset == SYNTHETIC:
            yield (
                "The answers were compared on random inputs, which say little about a lower "
                "precision on real data. Tune again with --dataset and --data-dir."
            )
        elif is_lossy or winner.accuracy.kept != 1:
            yield from _too_few_samples(tuning, winner.accuracy)
    if tuning.is_finished and tuning.untried:
        yield f"The budget left no time for {', '.join(tuning.untried)}."
    if tuning.is_finished and tuning.scenario in ("Offline", "Server"):
        yield from _batch_held_back(tuning)


def _batch_held_back(tuning: Tuning) -> Iterator[str]:
    sizes = [int(each.settings.get(BATCH_KEY, 0)) for each in tuning.candidates]
    size = int((tuning.winner or tuning.candidates[0]).settings.get(BATCH_KEY, 0))
    if size == max(sizes) and (tuning.accuracy_samples or 1) < 2 * size <= MAX_BATCH_SIZE:
        samples = counted(tuning.accuracy_samples or 1, "sample")
        yield (
            f"A batch above {size} may be faster, but the search tries none larger than the "
            f"{samples} whose accuracy it checks. {_more_samples(tuning)} to try one."
        )


def _more_samples(tuning: Tuning) -> str:
    if tuning.accuracy_samples and tuning.accuracy_samples < tuning.available_samples:
        return "Check more of the data, with a larger --budget,"
    return "Use more data"


def _too_few_samples(tuning: Tuning, accuracy: KeptAccuracy) -> Iterator[str]:
    wanted, samples = tuning.min_accuracy, counted(accuracy.samples, "sample")
    fix = _more_samples(tuning)
    if accuracy.low is None or accuracy.high is None:
        if accuracy.samples < _ENOUGH_WITH_NO_INTERVAL:
            yield (
                f"{accuracy.metric} has no interval here, and on {samples} the share that is kept "
                f"may be partly chance. {fix} before you rely on it."
            )
    elif accuracy.low < wanted:
        doubt = f"to be sure of {share_text(wanted)}"
        if accuracy.high - accuracy.low > _RESOLUTION:
            doubt = f"to tell {share_text(wanted)} from {share_text(wanted - _RESOLUTION)}"
        yield (
            f"There are too few samples {doubt}: on these {accuracy.samples:,}, the winner could "
            f"keep as little as {accuracy.low:.1%}. {fix} before you rely on it."
        )


def outcome(tuning: Tuning, candidate: Tried) -> str:
    """Say in a word or two how a candidate ended."""
    if candidate.status != "ok":
        return candidate.status.replace("_", " ")
    if candidate is tuning.baseline:
        return "baseline"
    if candidate.name == tuning.finalist:
        return "winner" if tuning.winner else "not confirmed"
    check = standings.closest_check(tuning, candidate)
    return "loses accuracy" if check and check.accuracy and not check.accuracy.met else ""


def failures(tuning: Tuning) -> Iterator[tuple[str, str]]:
    """Yield the name of each candidate that dropped out for a cause that its row cannot show."""
    for each in tuning.candidates:
        if cause := each.error or (each.accuracy and each.accuracy.why):
            yield each.name, cause


def next_steps(tuning: Tuning, folder: Path) -> list[Notice]:
    if not tuning.is_finished:
        return []
    best, flags = str(folder / BEST), tuning.run_flags
    steps = [Notice("Run it again", command=shlex.join(["spanbench", "run", best, *flags]))]
    if tuning.winner:
        peak = ["--scenario", "Server", "--find-peak"] if tuning.scenario == "Server" else []
        words = ["spanbench", "compare", str(folder / BASELINE), best, *flags, *peak]
        steps.append(Notice("Check the speed-up", command=shlex.join(words)))
    if tuning.loader:
        steps.append(Notice("Load it in your own program", _how_to_call(tuning), "", tuning.loader))
    return steps


def _how_to_call(tuning: Tuning) -> str:
    settings = (tuning.winner or tuning.candidates[0]).settings
    advice = []
    if size := settings.get("max_batch_size"):
        advice.append(f"with batches of up to {size}")
    if (workers := settings.get("workers", "1")) != "1":
        advice.append(f"from {workers} threads at once")
    return f"Call predict {', '.join(advice)}." if advice else ""


def explanation_title(tuning: Tuning, explanation: Explanation) -> str:
    if tuning.winner and explanation.candidate == tuning.winner.name:
        return f"Why {explanation.candidate} won"
    return f"Why {explanation.candidate} lost to {explanation.reference}"


def explanation_text(explanation: Explanation) -> str:
    """Name the block that differs most, and the operator in which each spends the most time."""
    sentences = []
    for block in explanation.blocks[:1]:
        before, after = (
            block.times_ns[n] or 0 for n in (explanation.reference, explanation.candidate)
        )
        where = "outside the layers" if block.path == OUTSIDE else f"in {block.path}"
        sentences.append(
            f"The largest change is {where}, from {duration_ns(before)} to "
            f"{duration_ns(after)} a sample."
        )
    for name, operators in explanation.operators.items():
        sentences.append(f"{name} spends {operators[0].share:.0%} in {operators[0].name}.")
    return " ".join(sentences)
