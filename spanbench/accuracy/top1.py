"""Score class numbers by top-1, as MLCommons' `accuracy-imagenet.py` does."""

from dataclasses import replace

import numpy as np

from spanbench.accuracy.base import Responses, Score, first_answers, wrong_size
from spanbench.datasets.base import Array
from spanbench.datasets.classification import NO_CLASS, RESPONSE_DTYPE, Classification
from spanbench.errors import InputError


def score(dataset: Classification, responses: Responses) -> Score:
    return score_classes(dataset.labels, responses)


def score_classes(labels: Array, responses: Responses) -> Score:
    is_right, unanswered = {}, 0
    for index, response in first_answers(labels, responses):
        if len(response) != RESPONSE_DTYPE.itemsize:
            raise wrong_size(index, response, "one float32 class")
        answer = float(np.frombuffer(response, RESPONSE_DTYPE)[0])
        # A class that was logged as int32 has the right size, but reads as a tiny fraction.
        if not answer.is_integer():
            raise InputError(
                f"the response to sample {index} is {answer:g}, not a class number; "
                "check --response-dtype"
            )
        is_right[index] = bool(answer == labels[index])
        unanswered += answer == NO_CLASS
    good, total = sum(is_right.values()), len(is_right)
    note = (
        f"the scores of {unanswered:,} of {total:,} samples hold NaN or infinity, "
        "so those samples count as wrong"
    )
    by_item = {"top1": [100.0 * is_right[index] for index in sorted(is_right)]}
    return replace(top1_score(good, total), notes=[note] if unanswered else [], by_item=by_item)


def top1_score(good: int, total: int) -> Score:
    percent = 100 * good / total
    return Score(total, {"top1": percent}, f"accuracy={percent:.3f}%, good={good}, total={total}")
