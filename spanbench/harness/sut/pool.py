"""The samples that LoadGen has loaded, laid out so that most batches are views and not copies."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from spanbench.datasets.base import Array

Sample = Sequence[Array]
_ALIGNMENT_BYTES = 64
"""Some frameworks copy an input that is not aligned to this before they use it."""


@dataclass
class ShapeGroup:
    """The samples of one shape, stacked in the order that LoadGen loaded them.

    A MultiStream or Offline query asks for consecutive samples in that order.
    """

    indices: list[int]
    arrays: list[Array]


class SamplePool:
    mixes_shapes = False
    """Whether `gather` takes samples of several shapes."""

    def __init__(self, load_sample: Callable[[int], Sample], copy_inputs: bool = False) -> None:
        self._load_sample = load_sample
        self._copy_inputs = copy_inputs
        self._row_of: dict[int, int] = {}
        self.order: list[int] = []
        self.groups: list[ShapeGroup] = []
        # The SUT holds on to these two dictionaries, so they are refilled and never replaced.
        self.group_of: dict[int, int] = {}
        self.batch_of_one: dict[int, Sample] = {}

    def load(self, indices: list[int]) -> None:
        """Replace the pool's samples. An index can repeat, as MultiStream pads its last query."""
        self.unload()
        self.order = indices
        # Samples of the first one's shape, which is usually all, go straight to their rows. A
        # second copy would raise the peak, as freed memory does not always go back to the system.
        usual, others = ShapeGroup([], []), dict[object, list[tuple[int, Sample]]]()
        for index in indices:
            sample = self._load_sample(index)
            usual.arrays = usual.arrays or _empty_stack(len(indices), sample)
            shapes = [array.shape for array in sample]
            if shapes == [stacked.shape[1:] for stacked in usual.arrays]:
                _append(usual, index, sample)
            else:
                others.setdefault(tuple(shapes), []).append((index, sample))
        if indices:
            self._add(usual)
        for members in others.values():
            group = ShapeGroup([], _empty_stack(len(members), members[0][1]))
            members.reverse()
            while members:
                _append(group, *members.pop())
            self._add(group)

    def unload(self) -> None:
        for contents in (self.groups, self.group_of, self.batch_of_one, self._row_of):
            contents.clear()

    def checksum(self) -> list[int]:
        """Return checksums that change if the model writes to the samples."""
        return [zlib.crc32(_as_buffer(array)) for group in self.groups for array in group.arrays]

    def sizes(self) -> dict[int, int]:
        """Return the number of input values in each sample."""
        sizes = [sum(array[:1].size for array in group.arrays) for group in self.groups]
        return {index: sizes[group] for index, group in self.group_of.items()}

    def gather(self, indices: list[int]) -> Sample:
        """Return the batch of these samples, which must all have one shape."""
        first = indices[0]
        group, start = self.groups[self.group_of[first]], self._row_of[first]
        end = start + len(indices)
        if group.indices[start:end] == indices and not self._copy_inputs:
            return [array[start:end] for array in group.arrays]
        rows = [self._row_of[index] for index in indices]
        return [array.take(rows, axis=0) for array in group.arrays]

    def _add(self, group: ShapeGroup) -> None:
        # Rows that were never written take no memory.
        group.arrays = [stacked[: len(group.indices)] for stacked in group.arrays]
        for row, index in reversed(list(enumerate(group.indices))):
            self.group_of[index], self._row_of[index] = len(self.groups), row
            self.batch_of_one[index] = tuple(stacked[row : row + 1] for stacked in group.arrays)
        self.groups.append(group)


def _as_buffer(array: Array) -> bytes | memoryview:
    # An array of strings holds their addresses, which change if the model replaces one.
    return array.tobytes() if array.dtype.hasobject else array.reshape(-1).view(np.uint8).data


def _empty_stack(count: int, like: Sample) -> list[Array]:
    return [_aligned_empty((count, *array.shape), array.dtype) for array in like]


def _append(group: ShapeGroup, index: int, sample: Sample) -> None:
    for stacked, array in zip(group.arrays, sample, strict=True):
        stacked[len(group.indices), ...] = array
    group.indices.append(index)


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    if dtype.hasobject:
        return np.empty(shape, dtype)
    size_bytes = math.prod(shape) * dtype.itemsize
    memory = np.empty(size_bytes + _ALIGNMENT_BYTES, dtype=np.uint8)
    skip = -memory.ctypes.data % _ALIGNMENT_BYTES
    return memory[skip : skip + size_bytes].view(dtype).reshape(shape)
