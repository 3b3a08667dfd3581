"""The checks of a data set before any pass, which count its samples and read each one."""

import hashlib
import os
from bisect import bisect_left
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from spanbench.conf.inputs import InputSpec
from spanbench.datasets.base import Dataset, item_count, samples_in
from spanbench.errors import InputError
from spanbench.harness.passes.quantizing import NOTHING_HELD_OUT, HeldOut
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.events import Phase
from spanbench.harness.rules.drawing import skipping
from spanbench.harness.sut.pool import Sample
from spanbench.models.input_arrays import array_dtype
from spanbench.models.signature import check_sample

MAX_LOADED_SAMPLES = 1024
MAX_LOADED_BYTES = 1_000_000_000


def sample_bytes(sample: Sample) -> int:
    return max(1, sum(np.asarray(array).nbytes for array in sample))


def sample_counts(
    dataset: Dataset,
    name: str,
    items: int | None,
    loaded_count: int | None,
    connection: SupervisorConnection,
    held_out: HeldOut = NOTHING_HELD_OUT,
) -> tuple[int, int]:
    """Return how many samples the run uses, and how many LoadGen holds in memory at once."""
    if not len(dataset):
        raise InputError(f"{name} has no samples")
    if (items or 0) > (total := item_count(dataset) - len(held_out.items)):
        connection.note(f"{name} has only {total:,} samples, so all of them are used")
    (last_item,) = skipping(held_out.items, (min(items or total, total) - 1,), 1)
    end = samples_in(dataset, last_item + 1)
    sample_count = end - bisect_left(held_out.samples, end)
    # In data that is sorted by length, the first sample is not typical.
    probed = sorted({0, sample_count // 2, sample_count - 1})
    mean_bytes = fmean(sample_bytes(dataset.load(index)) for index in probed)
    if loaded_count is None:
        loaded_count = min(MAX_LOADED_SAMPLES, max(1, int(MAX_LOADED_BYTES / mean_bytes)))
    loaded_count = min(sample_count, loaded_count or sample_count)
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if loaded_count * mean_bytes > memory_bytes:
        raise InputError(
            f"{loaded_count:,} loaded samples would take {loaded_count * mean_bytes / 1e9:,.1f} "
            f"GB, and this machine has {memory_bytes / 1e9:,.1f} GB; load fewer with "
            "performance_sample_count_override in user.conf"
        )
    return sample_count, loaded_count


def read_samples(
    dataset: Dataset,
    name: str,
    inputs: tuple[InputSpec, ...],
    indices: Sequence[int],
    connection: SupervisorConnection,
) -> tuple[str, list[Sample]]:
    """Read every sample that will run, so that a bad one is named now and caches are full.

    Return their fingerprint, and one sample of each shape, with the largest first. The others hold
    zeros that take no memory, because COCO has hundreds of shapes.
    """
    connection.begin(Phase("checking samples", steps=len(indices)))
    digest = hashlib.sha256()
    shapes: dict[tuple[tuple[int, ...], ...], None] = {}
    largest: Sample = ()
    for index in indices:
        sample = [np.asarray(array) for array in dataset.load(index)]
        check_sample(inputs, sample, name)
        for array in sample:
            # An array of Python's strings holds only their addresses.
            digest.update(
                ascii(array.tolist()).encode() if array.dtype == object else array.tobytes()
            )
        shapes[tuple(array.shape for array in sample)] = None
        if not largest or sample_bytes(sample) > sample_bytes(largest):
            largest = sample
        connection.step()
    if len(labels := np.asarray(getattr(dataset, "labels", ()))):
        digest.update(labels[list(indices)].tobytes())
    del shapes[tuple(array.shape for array in largest)]
    largest = [
        array.astype(array_dtype(spec.dtype), copy=False)
        for array, spec in zip(largest, inputs, strict=True)
    ]
    zeros = [np.zeros((), array.dtype) for array in largest]
    others = [list(map(np.broadcast_to, zeros, each)) for each in shapes]
    return digest.hexdigest(), [largest, *others]
