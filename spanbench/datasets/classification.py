"""Respond for a classifier as MLPerf does, with the class number as one float32."""

from collections.abc import Sequence
from functools import cache
from math import isfinite

import numpy as np

from spanbench.conf.inputs import format_shape
from spanbench.datasets.base import Array
from spanbench.errors import InputError

RESPONSE_DTYPE = np.dtype(np.float32)
NO_CLASS = -9999
"""The response for scores that have no finite maximum. MLCommons' script cannot read a NaN."""


def best_classes(scores: Array, label_offset: int) -> Array:
    """Return the response for each row of scores, which is the class with the highest score.

    An arg-max picks NaN and infinity before any number, so only the chosen score needs a check.
    """
    rows, score_count = scores.shape
    chosen = scores.argmax(1)
    chosen[~np.isfinite(scores[np.arange(rows), chosen])] = -1
    classes: Array = _class_numbers(score_count, label_offset)[chosen]
    return classes


@cache
def _class_numbers(score_count: int, label_offset: int) -> Array:
    """Return each score's class and then `NO_CLASS`. A look-up is quicker than a sum and a cast."""
    return np.append(np.arange(score_count) + label_offset, NO_CLASS).astype(RESPONSE_DTYPE)


class MayClassify:
    """This is the base class of the data sets whose response can be the best of some scores.

    Warm-up shows which shapes hold one sample's scores. Timed answers of those skip every check.
    """

    def __init__(self) -> None:
        self._responses_by_shape: dict[tuple[int, ...], list[Array]] = {}

    def respond(self, outputs: Sequence[Array], indices: list[int]) -> Array | Sequence[Array]:
        scores = outputs[0]
        if responses := self._responses_by_shape.get(scores.shape):
            best = scores.argmax()
            return responses[best] if isfinite(scores.item(best)) else responses[-1]
        return self._check_and_respond(scores, indices)

    def _check_and_respond(self, output: Array, indices: list[int]) -> Array | Sequence[Array]:
        raise NotImplementedError

    def _best_classes(self, scores: Array, batch_size: int, label_offset: int) -> Array:
        """Return `best_classes` for an output that has been checked to hold scores."""
        if batch_size == 1 == len(scores) and scores.shape not in self._responses_by_shape:
            numbers = _class_numbers(scores.size, label_offset)
            self._responses_by_shape[scores.shape] = list(numbers[:, None])
        return best_classes(scores.reshape(batch_size, -1), label_offset)


class Classification(MayClassify):
    """This is the base class of the data sets that have one label for each sample."""

    response_dtype = RESPONSE_DTYPE
    counts_nan_as_wrong = True
    class_count_fix = ""
    ignores_indices = True

    def __init__(self, labels: Array, class_count: int, label_offset: int) -> None:
        super().__init__()
        self.labels = labels
        self._class_count = class_count
        self._label_offset = label_offset
        self._score_count = class_count - label_offset

    def __len__(self) -> int:
        return len(self.labels)

    def _check_and_respond(self, output: Array, indices: list[int]) -> Array:
        batch_size = len(indices)
        if output.ndim == 2 and output.shape[1] == self._score_count:
            return self._best_classes(output, len(output), self._label_offset)
        if output.size == batch_size and output.dtype.kind in "iu":
            # The model took the arg-max itself, as MLPerf's ResNet-50 does.
            return output.reshape(batch_size).astype(RESPONSE_DTYPE) + self._label_offset
        if output.size == batch_size * self._score_count and self._score_count in output.shape:
            return self._best_classes(output, batch_size, self._label_offset)
        fix = self.class_count_fix
        if output.size == batch_size * (self._class_count + 1):
            fix += "; if class 0 is a background class, set label_offset = -1 in a manifest"
        raise InputError(
            f"the model's first output is {format_shape(output.shape)} for a batch of "
            f"{batch_size}, but this data set needs {self._score_count} scores for each sample{fix}"
        )
