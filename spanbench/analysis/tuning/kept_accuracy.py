"""Find how much of the baseline's accuracy a candidate keeps, on the same samples."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import betaincinv

from spanbench.accuracy.log import read_responses
from spanbench.datasets.base import Array
from spanbench.errors import RunError
from spanbench.store import layout
from spanbench.store.outputs import SavedOutputs, read_outputs
from spanbench.store.result import lower_is_better
from spanbench.store.tuning import AGREEMENT, KeptAccuracy, Scores, load_scores

MAX_ERROR_IN_SPREADS = 0.1
"""A raw output agrees if it is off by at most this share of how much the answers vary."""
_ROUNDING = 1e-4
_Z_95 = 1.96
_FULL_SCORE = 100
_MLPERF_METRICS = (
    ("top1",),
    ("f1",),
    ("map",),
    ("dice_mean",),
    ("word_accuracy",),
    ("rouge1", "rouge2", "rougeL"),
)


def kept_accuracy(baseline: Path, candidate: Path, minimum: float, generates: bool) -> KeptAccuracy:
    """Compare the accuracy passes in two run folders."""
    theirs, ours = load_scores(baseline), load_scores(candidate)
    if metrics := _judged_metrics(theirs):
        kept = [kept_score(theirs, ours, metric, minimum) for metric in metrics]
        return min(kept, key=lambda each: each.kept)
    return _kept_answers(baseline, candidate, minimum, generates)


def _judged_metrics(scores: Scores) -> Sequence[str]:
    """Return MLPerf's metrics for this task, or else the first.

    A share of a score of 0, or of an error that is only rounding, would mean nothing. A scorer's
    later metrics do not stand in for its first, because they may only count the samples.
    """
    usable = [n for n, value in scores.metrics.items() if value > 0 and not n.endswith("_error")]
    known = (names for names in _MLPERF_METRICS if names[0] in scores.metrics)
    return [name for name in next(known, list(scores.metrics)[:1]) if name in usable]


def kept_score(baseline: Scores, candidate: Scores, metric: str, minimum: float) -> KeptAccuracy:
    if baseline.samples != candidate.samples:
        raise RunError(f"it was scored on {candidate.samples:,} samples, not {baseline.samples:,}")
    before, after = baseline.metrics[metric], candidate.metrics.get(metric, math.nan)
    if not math.isfinite(after):
        raise RunError(f"its {metric} is not a number")
    kept = after / before
    if lower_is_better(metric):
        # An error of 0 is as good as can be, but its ratio would be infinite.
        kept = before / after if after > 0 else 1.0
    result = KeptAccuracy(
        metric=metric,
        value=after,
        baseline_value=before,
        samples=baseline.samples,
        kept=kept,
        met=_reaches(kept, minimum),
    )
    if metric in baseline.by_item and not lower_is_better(metric):
        changes = np.subtract(candidate.by_item[metric], baseline.by_item[metric])
        result.low, result.high = (1 + change / before for change in paired_interval(changes))
    return result


def paired_interval(changes: Array) -> tuple[float, float]:
    """Return the 95% interval of the mean change in scores that run from 0 to 100.

    This is Bonett and Price's interval, which adds one item that gains everything and one that
    loses everything. Without them, a few unchanged answers would seem to prove that none changes.
    """
    padded = np.append(changes, [_FULL_SCORE, -_FULL_SCORE])
    margin = _Z_95 * padded.std() / math.sqrt(len(padded))
    return float(padded.mean() - margin), float(padded.mean() + margin)


def _reaches(kept: float, minimum: float) -> bool:
    return kept >= minimum or math.isclose(kept, minimum)


def _kept_answers(baseline: Path, candidate: Path, minimum: float, generates: bool) -> KeptAccuracy:
    folders = baseline, candidate
    theirs, ours = (
        dict(read_responses(f / layout.ACCURACY / layout.ACCURACY_LOG)) for f in folders
    )
    if theirs.keys() != ours.keys():
        raise RunError("it did not answer the same samples as the baseline")
    saved = [read_outputs(folder / layout.OUTPUTS) for folder in folders]
    expected = None if generates else _as_raw_outputs([*theirs.values()], saved[0])
    if expected is None or not _have_fractions(expected):
        agreeing = [float(theirs[index] == ours[index]) for index in theirs]
    else:
        found = _as_raw_outputs([ours[index] for index in theirs], saved[1])
        agreeing = agreement_of_outputs(expected, found, ranks=True) if found else [0.0] * len(ours)
    count, total = len(agreeing), sum(agreeing)
    why = None if generates else _fault_in_other_outputs(*saved)
    return KeptAccuracy(
        metric=AGREEMENT,
        value=_FULL_SCORE * total / count,
        baseline_value=_FULL_SCORE,
        samples=count,
        kept=total / count,
        # This is Clopper and Pearson's interval.
        low=float(betaincinv(total, count - total + 1, 0.025)) if total else 0.0,
        high=float(betaincinv(total + 1, count - total, 0.975)) if total < count else 1.0,
        met=_reaches(total / count, minimum) and not why,
        why=why,
    )


def _as_raw_outputs(responses: Sequence[bytes], saved: SavedOutputs) -> list[Array] | None:
    """Read responses as the model's first output. Return None if they are something else."""
    examples = [answer[0] for answer in saved.alone.values()]
    if not examples or examples[0].dtype.kind != "f":
        return None
    sizes, width = set(map(len, responses)), _row_width(examples)
    for dtype in (examples[0].dtype, np.dtype(np.float32)):
        row_bytes = width * dtype.itemsize
        is_like_an_example = any(each.size * dtype.itemsize in sizes for each in examples)
        if is_like_an_example and not any(size % row_bytes for size in sizes):
            return [np.frombuffer(each, dtype).reshape(-1, width) for each in responses]
    return None


def _row_width(examples: Sequence[Array]) -> int:
    """Return the length of the last axis, or 1 if it changes with the sample."""
    widths = {each.shape[-1] if each.ndim else 1 for each in examples}
    return max(1, widths.pop()) if len(widths) == 1 else 1


def _have_fractions(outputs: Sequence[Array]) -> bool:
    """Whole numbers are classes or counts, of which a neighbour is as wrong as any other."""
    return any((each != np.rint(each)).any() for each in outputs)


def agreement_of_outputs(
    expected: Sequence[Array], found: Sequence[Array], ranks: bool
) -> list[float]:
    """Return how far each sample's output agrees with the baseline's, from 0 to 1.

    The error is judged against how much the baseline's answers vary between samples. Against their
    size, a constant would pass for a model whose answers are all near 1,000. With `ranks`, a close
    output still loses each row whose largest value has moved, as the rows may be class scores.
    """
    finite = [np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in expected]
    if len({each.shape for each in finite}) == 1:
        spread = _rms(np.std(finite, axis=0))
    else:
        spread = float(np.concatenate([each.ravel() for each in finite]).std())
    shares = []
    for theirs, ours, values in zip(expected, found, finite, strict=True):
        if theirs.shape != ours.shape:
            shares.append(0.0)
            continue
        unequal = theirs != ours
        errors = np.subtract(ours, theirs, out=np.zeros(ours.shape), where=unequal, dtype=float)
        is_close = _rms(errors) <= max(MAX_ERROR_IN_SPREADS * spread, _ROUNDING * _rms(values))
        has_ranks = ranks and is_close and theirs.size
        shares.append(_share_of_equal_ranks(theirs, ours) if has_ranks else float(is_close))
    return shares


def _share_of_equal_ranks(expected: Array, found: Array) -> float:
    chosen = np.take_along_axis(expected, found.argmax(-1, keepdims=True), -1)[..., 0]
    # Where the baseline has a tie, either choice is its own.
    return float(np.isclose(chosen, expected.max(-1), rtol=1e-6, atol=0).mean())


def _rms(values: Array) -> float:
    return math.sqrt(np.square(values).sum() / max(1, values.size))


def _fault_in_other_outputs(theirs: SavedOutputs, ours: SavedOutputs) -> str | None:
    """Check the outputs after the first, which are saved for only a few samples."""
    answers = list(ours.alone.items())
    if not theirs.in_batches:
        # The baseline answers alike alone and in a batch, so the candidate's batches must too.
        answers += [(row.sample, answer) for row, answer in ours.in_batches.items()]
    pairs = [(theirs.alone[sample], answer) for sample, answer in answers if sample in theirs.alone]
    if any(len(expected) != len(found) for expected, found in pairs):
        return "it has another number of outputs than the baseline"
    for number in range(1, min((len(answer) for answer, _ in pairs), default=0)):
        expected, found = ([pair[side][number].ravel() for pair in pairs] for side in (0, 1))
        if expected[0].dtype.kind == "f":
            agree = all(agreement_of_outputs(expected, found, ranks=False))
        else:
            agree = all(map(np.array_equal, expected, found))
        if not agree:
            return f"its output {number + 1} differs from the baseline's"
    return None
