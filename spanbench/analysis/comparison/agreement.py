"""Check whether two runs give the same answers to the same samples."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from spanbench.accuracy.log import read_responses
from spanbench.accuracy.values import Rounding, has_infinite_mask, non_finite
from spanbench.analysis.comparison.text_answers import text_agreement
from spanbench.analysis.served import answers_in_text
from spanbench.analysis.statistics.scored_pass import batch_columns
from spanbench.datasets.base import Array
from spanbench.datasets.classification import NO_CLASS, RESPONSE_DTYPE
from spanbench.errors import InputError
from spanbench.store import layout
from spanbench.store.comparison import Agreement
from spanbench.store.output_checks import OutputChecks
from spanbench.store.outputs import Answer, BatchRow, SavedOutputs, read_outputs
from spanbench.store.result import setting
from spanbench.store.run_folder import Run

MIN_EQUAL_SHARE = 0.99
_NOTABLE_SAMPLE_SHARE = 0.01
_DISCRETE_RESPONSES = {"top1", "rouge1", "wer"}
"""The metrics whose responses are classes, tokens or text, which can be compared exactly."""
_RAW_RESPONSES = "max_abs_error"
"""With this metric the responses are raw outputs, even if top-1 is scored from them too."""
_NO_CLASS_RESPONSE = np.array(NO_CLASS, RESPONSE_DTYPE).tobytes()
_NOT_AS_ALONE = "one of them answers a sample differently than it does alone"


@dataclass(frozen=True)
class Answers:
    """What one run kept of its model's answers."""

    outputs: SavedOutputs
    checks: OutputChecks
    dtype: str | None = None
    timed_sizes: Container[int] | None = None
    """The batch sizes that held a notable share of the timed samples, if they are known."""


def agreement(baseline: Run, candidate: Run) -> Agreement | None:
    """Compare two runs' answers. Return None if their samples differ or either kept no outputs."""
    if answers_in_text(baseline) or answers_in_text(candidate):
        return text_agreement(baseline, candidate)
    samples = {run.environment.data_fingerprint for run in (baseline, candidate)}
    theirs, ours = _answers_of(baseline), _answers_of(candidate)
    shared = theirs.outputs.alone.keys() & ours.outputs.alone.keys()
    if len(samples) > 1 or None in samples or not shared:
        return None
    found = compare_answers(theirs, ours)
    if responses := _response_pairs(baseline, candidate):
        unequal = sum(a != b or a == _NO_CLASS_RESPONSE for a, b in responses)
        found.predictions = count = len(responses)
        found.equal_predictions = (count - unequal) / count
        if unanswered := sum(_NO_CLASS_RESPONSE in pair for pair in responses):
            found.differs = found.non_finite = True
            found.why = f"the scores of {unanswered:,} of {count:,} samples hold NaN or infinity"
        # One unequal prediction is allowed however few samples there are, as it may be a near tie.
        elif unequal > 1 and found.equal_predictions < MIN_EQUAL_SHARE:
            why = f"{unequal:,} of {count:,} predictions differ"
            found.differs, found.why = True, f"{found.why}; {why}" if found.why else why
    return found


def compare_answers(theirs: Answers, ours: Answers) -> Agreement:
    """Compare raw outputs. A prediction is the arg-max along the first output's last axis."""
    rounding = Rounding(list(theirs.outputs.alone.values()), [theirs.dtype, ours.dtype])
    sides = {"the baseline": theirs, "the contender": ours}
    pairs = list(_answer_pairs(theirs, ours))
    faults = [
        f"{where}{fault}"
        for where, expected, found in pairs
        if (fault := rounding.difference(expected, found) if expected and found else _NOT_AS_ALONE)
    ]
    names = theirs.checks.names, ours.checks.names
    if names[0] != names[1] and sorted(names[0]) == sorted(names[1]):
        faults.insert(0, f"the outputs are in another order: {_listed_names(*names)}")
    # Seeds can make the first answers of two random models equal, which proves nothing.
    if varying := [name for name, side in sides.items() if not side.checks.repeatable]:
        faults.insert(0, f"the answers of {' and '.join(varying)} vary from call to call")
    unusable = {name: fault for name, side in sides.items() if (fault := _non_finite_in(side))}
    if unusable:
        what = " or ".join(dict.fromkeys(unusable.values()))
        faults.insert(0, f"the answers of {' and '.join(unusable)} hold {what}")
    outputs = [pair for _, expected, found in pairs for pair in zip(expected, found, strict=False)]
    largest = max((_largest_difference(*pair) for pair in outputs), default=math.inf)
    equal = [
        each
        for where, expected, found in pairs
        if not where
        for each in _equal_predictions(expected[0], found[0])
    ]
    notes = [note for name, side in sides.items() for note in _limits_of_check(name, side)]
    if all(names) and len(names[0]) == len(names[1]) and sorted(names[0]) != sorted(names[1]):
        notes.append(
            f"the outputs were matched by position; they are named {_listed_names(*names)}"
        )
    return Agreement(
        differs=bool(faults),
        why=faults[0] if faults else None,
        largest_difference=largest if math.isfinite(largest) else None,
        equal_predictions=sum(equal) / len(equal) if equal else None,
        predictions=len(equal),
        non_finite=bool(unusable),
        notes=notes,
    )


def _answers_of(run: Run) -> Answers:
    # A run from before these checks existed saved only the answers to single samples.
    largest = 1 if setting(run, "scenario") == "SingleStream" else setting(run, "max_batch_size")
    unchecked = OutputChecks(unchecked_batch_sizes=tuple(range(2, (largest or 1) + 1)))
    outputs = read_outputs(run.folder / layout.OUTPUTS)
    checks = run.output_checks or unchecked
    return Answers(outputs, checks, setting(run, "dtype"), _timed_sizes(run))


def _timed_sizes(run: Run) -> set[int] | None:
    try:
        (sizes,) = batch_columns(run, "size")
    except InputError:
        return None
    shares = np.bincount(sizes, weights=sizes) / sizes.sum()
    return set(np.flatnonzero(shares >= _NOTABLE_SAMPLE_SHARE).tolist())


def _answer_pairs(theirs: Answers, ours: Answers) -> Iterator[tuple[str, Answer, Answer]]:
    """Yield the answers that should be equal, each pair after the words that say where it is from.

    An answer is empty if it was too large to save.
    """
    for sample, expected in theirs.outputs.alone.items():
        if sample in ours.outputs.alone:
            yield "", expected, ours.outputs.alone[sample]
    for place in sorted(theirs.outputs.in_batches.keys() | ours.outputs.in_batches.keys()):
        if not (_is_unknown(theirs, place) or _is_unknown(ours, place)):
            where = f"in a batch of {place.size}, "
            yield where, _answer_at(theirs, place), _answer_at(ours, place)


def _answer_at(side: Answers, place: BatchRow) -> Answer:
    """Return a row's answer. A row that was not saved has the answer of its sample alone."""
    return side.outputs.in_batches.get(place) or side.outputs.alone.get(place.sample, [])


def _is_unknown(side: Answers, place: BatchRow) -> bool:
    """Return whether batching changes this side's answers, at a size that it had no time to try."""
    return bool(side.outputs.in_batches) and place.size in side.checks.unchecked_batch_sizes


def _non_finite_in(side: Answers) -> str | None:
    outputs = (output for answer in side.outputs.alone.values() for output in answer)
    return side.checks.non_finite or next(filter(None, map(non_finite, outputs)), None)


def _limits_of_check(name: str, side: Answers) -> Iterator[str]:
    checks, timed = side.checks, side.timed_sizes
    unchecked = [size for size in checks.unchecked_batch_sizes if timed is None or size in timed]
    if checks.repeatable and unchecked:
        text = f"the answers of {name} were not checked in batches of {_as_ranges(unchecked)}"
        yield f"{text}, only of {_as_ranges([1, *checks.batch_sizes])}"
    if side.outputs.in_batches:
        sizes = sorted({place.size for place in side.outputs.in_batches})
        yield f"{name} answers a sample differently in batches of {_as_ranges(sizes)} than alone"
    if any(has_infinite_mask(each) for answer in side.outputs.alone.values() for each in answer):
        yield f"the answers of {name} hold minus infinity, which was taken for a mask"


def _as_ranges(numbers: Sequence[int]) -> str:
    """Return rising numbers as text, such as `1, 4 to 7`."""
    runs = groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    groups = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{each[0]} to {each[-1]}" if each[1:] else str(each[0]) for each in groups)


def _listed_names(theirs: Sequence[str], ours: Sequence[str]) -> str:
    return f"{', '.join(ours)}, and in the baseline {', '.join(theirs)}"


def _largest_difference(expected: Array, found: Array) -> float:
    """Return the largest absolute difference, or infinity if the two cannot be subtracted."""
    are_numbers = {expected.dtype.kind, found.dtype.kind} <= set("biufc")
    if not are_numbers or expected.squeeze().shape != found.squeeze().shape:
        return math.inf
    expected, found = expected.ravel(), found.ravel()
    unequal, wide = expected != found, np.result_type(expected, found, np.float64)
    largest = float(np.abs(expected[unequal].astype(wide) - found[unequal]).max(initial=0))
    return math.inf if math.isnan(largest) else largest


def _equal_predictions(expected: Array, found: Array) -> list[bool]:
    if expected.squeeze().shape != found.squeeze().shape or not expected.size:
        return []
    found, kinds = found.reshape(expected.shape), {expected.dtype.kind, found.dtype.kind}
    if kinds <= set("biu"):
        equal = expected == found
    elif kinds <= set("biuf") and expected.ndim > 1 and expected.shape[-1] > 1:
        equal = expected.argmax(-1) == found.argmax(-1)
        equal &= np.isfinite(expected.max(-1)) & np.isfinite(found.max(-1))
    else:
        return []
    return list(map(bool, np.ravel(equal)))


def _response_pairs(baseline: Run, candidate: Run) -> list[tuple[bytes, bytes]]:
    """Return both responses to each sample that both accuracy passes answered, if comparable."""
    answers = []
    for run in (baseline, candidate):
        log = run.folder / layout.ACCURACY / layout.ACCURACY_LOG
        metrics = set(run.accuracy.metrics) if run.accuracy else set()
        if not _DISCRETE_RESPONSES & metrics or _RAW_RESPONSES in metrics or not log.is_file():
            return []
        answers.append(dict(read_responses(log)))
    theirs, ours = answers
    return [(theirs[index], ours[index]) for index in theirs.keys() & ours.keys()]
