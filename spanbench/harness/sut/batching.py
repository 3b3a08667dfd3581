"""How samples are split into batches, and which batch shapes must therefore be warmed up."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from spanbench.agents.base import Predict
from spanbench.conf.choices import Scenario
from spanbench.datasets.base import Array
from spanbench.harness.protocol.system import Serving
from spanbench.harness.sut.lengths import groups_to_warm, length_padding
from spanbench.harness.sut.pool import SamplePool

Batches = Iterator[tuple[list[int], list[int]]]
SplitQuery = Callable[[list[int], list[int], SamplePool, int], Batches]


def bucket_sizes(max_batch_size: int) -> tuple[int, ...]:
    """Return the sizes to pad batches to, which are the powers of two and the largest size.

    Few shapes are then compiled, and no batch is more than half padding.
    """
    return (*(2**power for power in range((max_batch_size - 1).bit_length())), max_batch_size)


def query_splitter(serving: Serving) -> SplitQuery:
    return _split_each_pass if serving.splits_at_end_of_data else _split_query


def _split_each_pass(
    ids: list[int], indices: list[int], pool: SamplePool, max_batch_size: int
) -> Batches:
    """Split an Offline query, which is the loaded samples over and over, one pass at a time."""
    for start in range(0, len(ids), len(pool.order)):
        one_pass = slice(start, start + len(pool.order))
        yield from _split_query(ids[one_pass], indices[one_pass], pool, max_batch_size)


def _split_query(
    ids: list[int], indices: list[int], pool: SamplePool, max_batch_size: int
) -> Batches:
    """Yield a query's ids and sample indices in batches that the pool can gather."""
    if len(pool.groups) == 1 or pool.mixes_shapes:
        for start in range(0, len(ids), max_batch_size):
            yield ids[start : start + max_batch_size], indices[start : start + max_batch_size]
        return
    filling: dict[int, tuple[list[int], list[int]]] = {}
    for sample_id, index in zip(ids, indices, strict=True):
        group = pool.group_of[index]
        batch_ids, batch_indices = filling.setdefault(group, ([], []))
        batch_ids.append(sample_id)
        batch_indices.append(index)
        if len(batch_ids) == max_batch_size:
            yield filling.pop(group)
    yield from filling.values()


def padding(predict: Predict, serving: Serving) -> Predict:
    """Return a `predict` that takes any batch size and length.

    It repeats the last sample to reach a size that the model takes, and drops the extra outputs.
    """
    predict = length_padding(predict, serving)
    if serving.padded_sizes in ((), (1,)):
        return predict

    def padded(inputs: Sequence[Array]) -> Sequence[Array]:
        size = len(inputs[0])
        size_run = serving.size_run(size)
        if size == size_run:
            return predict(inputs)
        return without_extra_rows(predict(with_extra_rows(inputs, size_run)), size, size_run)

    return padded


def with_extra_rows(batch: Sequence[Array], size_run: int) -> Sequence[Array]:
    rows = np.arange(size_run)
    return [array.take(rows, axis=0, mode="clip") for array in batch]


def without_extra_rows(outputs: Sequence[Array], size: int, size_run: int) -> Sequence[Array]:
    return [out[:size] if out.shape[:1] == (size_run,) else out for out in outputs]


def batches_to_warm(
    pool: SamplePool, serving: Serving, scenario: Scenario, samples_per_query: int
) -> list[list[int]]:
    """Return one batch of each shape that the test can give the model, smallest first.

    A model that generates text gets only the largest batch, and padded samples only a few lengths.
    """
    batches = {}
    lengths = [samples_per_query]
    if serving.splits_at_end_of_data:
        lengths = _batch_sizes(samples_per_query, len(pool.order))
    for length in lengths:
        for number, sizes in _possible_sizes(pool, serving, scenario, length).items():
            indices = pool.groups[number].indices
            for size in sizes:
                batch = list(itertools.islice(itertools.cycle(indices), size))
                batches[number, serving.size_run(size)] = batch
    if serving.generates:
        # Each decoding step has a new shape and a call is slow, so warm-up only reserves memory.
        return [max(batches.values(), key=lambda batch: pool.gather(batch)[0].size)]
    return sorted(batches.values(), key=len)


def _possible_sizes(
    pool: SamplePool, serving: Serving, scenario: Scenario, samples_per_query: int
) -> dict[int, Sequence[int]]:
    """Return the batch sizes that can occur, for each group of samples in the pool."""
    largest = serving.max_batch_size
    numbers = groups_to_warm(pool, serving) if pool.mixes_shapes else range(len(pool.groups))
    if scenario is Scenario.SERVER or serving.concurrency:
        largest = min(largest, serving.concurrency or largest)
        return dict.fromkeys(numbers, range(1, largest + 1))
    if pool.mixes_shapes:
        return dict.fromkeys(numbers, _batch_sizes(samples_per_query, largest))
    if scenario is not Scenario.OFFLINE and len(pool.groups) > 1:
        largest = min(largest, samples_per_query)
        return dict.fromkeys(numbers, range(1, largest + 1))
    # The query is the loaded set over and over, so each group's share of it is known.
    repeats, rest = divmod(samples_per_query, len(pool.order))
    counts = Counter(pool.group_of[index] for index in pool.order[:rest])
    counts.update(
        {number: repeats * len(group.indices) for number, group in enumerate(pool.groups)}
    )
    return {number: _batch_sizes(count, largest) for number, count in counts.items()}


def _batch_sizes(sample_count: int, largest: int) -> list[int]:
    return [size for size in (sample_count % largest, min(sample_count, largest)) if size]
