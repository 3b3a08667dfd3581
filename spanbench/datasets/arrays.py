"""Read the user's own samples from NumPy files or tables, with any labels or expected outputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spanbench.conf.inputs import InputSpec, format_shape
from spanbench.datasets.array_files import LAYOUT, Column, read_columns
from spanbench.datasets.base import Array, DatasetRequest, without_padding
from spanbench.datasets.classification import MayClassify, best_classes
from spanbench.datasets.files import data_path, wrong_layout
from spanbench.errors import InputError

_LABEL_NAMES = ("labels", "label", "y")
_EXPECTED_NAMES = ("expected", "outputs")


class Arrays(MayClassify):
    """Your own .npz or .npy inputs, with labels or expected outputs; needs --data-dir"""

    needs_data_dir = True
    needs_batch_first = True
    counts_nan_as_wrong = True
    response_dtype = np.dtype(np.float32)

    def __init__(self, request: DatasetRequest) -> None:
        super().__init__()
        self._checked_shapes: set[tuple[int, ...]] = set()
        path = data_path(request, "arrays", LAYOUT)
        input_names = [spec.name for spec in request.inputs]
        arrays, self.notes = read_columns(path, input_names, request.trust_code)
        labels = _pop_one(arrays, _LABEL_NAMES, input_names)
        self.expected = _pop_one(arrays, _EXPECTED_NAMES, input_names)
        self.classes = None if labels is None else _as_classes(labels, path)
        self._class_count = 0 if self.classes is None else int(self.classes.max()) + 1
        self.label_offset = request.label_offset
        self._inputs = _in_models_order(arrays, request.inputs, path)
        if self.expected is not None and self.expected[0].dtype.kind == "U":
            raise InputError(f"{path}: the expected outputs are text; only numbers can be scored")
        self.pad_values = _pad_values(self._inputs, input_names or list(arrays), request.padding)
        padded = zip(self._inputs, self.pad_values, strict=False)
        self._lengths = [*map(len, next((each for each, value in padded if value is not None), ()))]
        self.ignores_indices = not (self._lengths or isinstance(self.expected, list))
        if labels is None and self.expected is None:
            self.unscorable = f"{path} has no array named labels or expected to score against"

    def __len__(self) -> int:
        return len(self._inputs[0])

    def load(self, index: int) -> Sequence[Array]:
        return [np.array(each[index], each[index].dtype.newbyteorder("=")) for each in self._inputs]

    def _check_and_respond(self, output: Array, indices: list[int]) -> Array | Sequence[Array]:
        if isinstance(self.expected, list):
            rows = zip(output.astype(self.response_dtype, copy=False), indices, strict=False)
            return [self._like_expected(row, self.expected[index]) for row, index in rows]
        if self.expected is not None:
            if output.shape not in self._checked_shapes:
                _require_shape(output.shape[1:], self.expected.shape[1:])
                self._checked_shapes.add(output.shape)
        elif self.classes is not None:
            if not self._holds_classes(output, len(indices)):
                return self._best_classes(output, len(indices), self.label_offset)
            output = self.predicted_classes(output, len(indices))
        elif self._lengths:
            lengths = [self._lengths[index] for index in indices]
            return without_padding(output.astype(self.response_dtype, copy=False), lengths)
        return output.astype(self.response_dtype, copy=False)

    def _like_expected(self, row: Array, expected: Array) -> Array:
        """Return one sample's output without any padding, after checking its shape."""
        if self.pad_values and row.ndim:
            row = row[: len(expected)]
        _require_shape(row.shape, expected.shape)
        return row

    def predicted_classes(self, output: Array, batch_size: int) -> Array:
        """Return each sample's class, from an output of either scores or class numbers."""
        if self._holds_classes(output, batch_size):
            return output.reshape(batch_size).astype(np.int64) + self.label_offset
        return best_classes(output.reshape(batch_size, -1), self.label_offset)

    def _holds_classes(self, output: Array, batch_size: int) -> bool:
        """Return whether an output holds class numbers. If not, it must hold enough scores."""
        if output.size == batch_size and output.dtype.kind in "biu":
            return True
        if output.shape in self._checked_shapes:
            return False
        needed = max(2, self._class_count - self.label_offset)
        if len(scores := _squeezed(output.shape[1:])) != 1 or scores[0] < needed:
            raise InputError(
                f"the model's first output is {format_shape(output.shape[1:])} for a sample, but "
                f"the labels need a class number or at least {needed} scores; to compare "
                "values instead, name that array 'expected'"
            )
        self._checked_shapes.add(output.shape)
        return False


def _pad_values(
    columns: Sequence[Column], names: Sequence[str], asked: bool | None
) -> tuple[int | None, ...]:
    """Return 0 for each input whose length varies, or nothing if samples are not to be padded.

    Padding changes the answers of a model that is not told of it, so by default it needs a mask.
    A mask of zeros does not count, as zero then marks the real positions.
    """
    ragged = [column for column in columns if isinstance(column, list)]
    has_mask = any(
        "mask" in name.lower() and isinstance(column, list) and bool(np.any(column[0]))
        for name, column in zip(names, columns, strict=True)
    )
    if not ragged or not (has_mask if asked is None else asked):
        return ()
    can_pad = all(
        len({sample.shape[1:] for sample in column}) == 1
        and column[0].dtype.kind != "U"
        and [*map(len, column)] == [*map(len, ragged[0])]
        for column in ragged
    )
    if asked and not can_pad:
        raise InputError(
            "--option padding: only the first axis of a sample is padded, and it must be equally "
            "long in each input that varies; drop the option"
        )
    return tuple(0 if isinstance(column, list) else None for column in columns) if can_pad else ()


def _require_shape(found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if found != expected and _squeezed(found) != _squeezed(expected):
        raise InputError(
            f"the model's first output is {format_shape(found)} for a sample, "
            f"but the expected one is {format_shape(expected)}"
        )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _pop_one(
    arrays: dict[str, Column], names: Sequence[str], input_names: list[str]
) -> Column | None:
    """Remove and return the first array that has one of `names` and is not a model input."""
    name = next((name for name in names if name in arrays and name not in input_names), None)
    return arrays.pop(name) if name else None


def _as_classes(labels: Column, path: Path) -> Array:
    if (
        isinstance(labels, list)
        or labels.dtype.kind == "U"
        or labels.size != len(labels)
        or not np.all((labels >= 0) & (labels % 1 == 0))
    ):
        raise InputError(
            f"{path}: the labels must be one class number for each sample, from 0; "
            "to compare values instead, name that array 'expected'"
        )
    return np.array(labels, dtype=np.int64).reshape(-1)


def _in_models_order(
    arrays: dict[str, Column], inputs: tuple[InputSpec, ...], path: Path
) -> list[Column]:
    """Match the arrays to the model's inputs: by name, or in order if there are no names to use."""
    names = [spec.name for spec in inputs]
    if not arrays:
        raise wrong_layout(f"{path} has no inputs", LAYOUT)
    if names and set(names) <= arrays.keys():
        return [arrays[name] for name in names]
    positional = all(name.startswith("arr_") for name in arrays)
    if not names or (len(names) == len(arrays) and (len(names) == 1 or positional)):
        return list(arrays.values())
    raise InputError(
        f"the model takes {', '.join(names)}, but {path} has {', '.join(arrays)}; name each array "
        "after its input, and name the true answers 'labels' or 'expected'"
    )
