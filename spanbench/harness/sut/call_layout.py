"""Translates between batches, which have a row for each sample, and the layout of a model."""

from collections.abc import Sequence

import numpy as np

from spanbench.agents.base import Predict
from spanbench.datasets.base import Array
from spanbench.harness.protocol.system import CallLayout, Serving
from spanbench.harness.sut.batching import padding, with_extra_rows, without_extra_rows
from spanbench.models.input_arrays import Arrange, arranger

_MIN_TEXT_BYTES = 64


def batch_first(predict: Predict, serving: Serving) -> Predict:
    """Return a `predict` that takes any batch, and whose outputs have a row for each sample.

    For a model that already does so, this is `predict` itself.
    """
    return padding(_in_layout(predict, serving), serving)


class CallHalves:
    """What `batch_first` does before a call and after it, for a caller that awaits in between."""

    def __init__(self, serving: Serving) -> None:
        self._serving = serving
        self._arrange = arranger(serving.layout.inputs)
        self._restore = _output_arranger(serving.layout)

    def to_model(self, batch: Sequence[Array]) -> Sequence[Array]:
        if (size_run := self._serving.size_run(len(batch[0]))) != len(batch[0]):
            batch = with_extra_rows(batch, size_run)
        return self._arrange(batch) if self._arrange else batch

    def from_model(self, outputs: Sequence[Array], size: int) -> Sequence[Array]:
        outputs = self._restore(outputs) if self._restore else outputs
        size_run = self._serving.size_run(size)
        return outputs if size_run == size else without_extra_rows(outputs, size, size_run)


def _in_layout(predict: Predict, serving: Serving) -> Predict:
    arrange = arranger(serving.layout.inputs, serving.copy_inputs)
    restore = _output_arranger(serving.layout)
    if not (arrange or restore):
        return predict

    def translated(batch: Sequence[Array]) -> Sequence[Array]:
        outputs = predict(arrange(batch) if arrange else batch)
        return restore(outputs) if restore else outputs

    return translated


def _output_arranger(layout: CallLayout) -> Arrange | None:
    """Return a function that gives outputs a row for each sample, or None if they have that."""
    moved = [(number, axis) for number, axis in enumerate(layout.output_axes) if axis]
    is_unbatched, text_outputs = layout.is_unbatched, layout.text_outputs
    if not (moved or text_outputs or is_unbatched):
        return None

    def restore(given: Sequence[Array]) -> Sequence[Array]:
        outputs = list(given)
        for number, axis in moved:
            # A model may squeeze away the batch axis of a batch of one.
            if axis < (output := outputs[number]).ndim:
                outputs[number] = output.transpose(
                    axis, *range(axis), *range(axis + 1, output.ndim)
                )
        for number in text_outputs:
            outputs[number] = as_bytes(outputs[number])
        return [output[None] for output in outputs] if is_unbatched else outputs

    return restore


def is_text(output: Array) -> bool:
    kind = output.dtype.kind
    return kind in "SU" or (kind == "O" and all(isinstance(x, str | bytes) for x in output.flat))


def as_bytes(strings: Array) -> Array:
    """Return strings as UTF-8 along a new last axis, which is filled up with zeros.

    The axis has a least length, so that a label's bytes do not depend on the rest of its batch.
    """
    encoded = [x if isinstance(x, bytes) else x.encode(errors="replace") for x in strings.flat]
    width = max([_MIN_TEXT_BYTES, *map(len, encoded)])
    return np.array(encoded, f"S{width}").view(np.uint8).reshape(*strings.shape, width)
