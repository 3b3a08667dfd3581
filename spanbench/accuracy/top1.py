"""Top-1, as MLCommons' `accuracy-imagenet.py` scores it."""

from collections.abc import Iterable

import numpy as np

from spanbench.accuracy.base import Score
from spanbench.datasets.classification import RESPONSE_DTYPE, Classification
from spanbench.errors import InputError


def score(dataset: Classification, responses: Iterable[tuple[int, bytes]]) -> Score:
    correct: dict[int, bool] = {}
    for index, response in responses:
        if not 0 <= index < len(dataset):
            raise InputError(f"the log has sample {index}, but the data set has {len(dataset)}")
        if len(response) != RESPONSE_DTYPE.itemsize:
            raise InputError(
                f"the response to sample {index} has {len(response)} bytes, not one float32 class"
            )
        # MultiStream repeats samples to fill its last query. The first answer counts.
        if index not in correct:
            correct[index] = np.frombuffer(response, RESPONSE_DTYPE)[0] == dataset.labels[index]
    if not correct:
        raise InputError("the accuracy log has no responses")
    good, total = int(sum(correct.values())), len(correct)
    percent = 100 * good / total
    return Score(total, {"top1": percent}, f"accuracy={percent:.3f}%, good={good}, total={total}")
