"""The choice of samples for a pass that cannot use the whole data set.

LoadGen only ever asks for its first N samples, and data is often sorted, as by length or by class.
A draw maps each of LoadGen's indices to an index of the data set. An empty draw maps nothing.
"""

import random
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise

Draw = tuple[int, ...]


def draw_evenly(count: int, total: int, seed: int | None) -> Draw:
    """Split `range(total)` into `count` equal parts, and return one random index from each.

    A fixed stride would always hit the same class in data whose classes take turns. The draw is
    empty if there is no seed, or if every sample is wanted.
    """
    if seed is None or count >= total:
        return ()
    # Of all the generator's methods, only this one is the same in every version of Python.
    uniform = random.Random(seed).random
    parts = pairwise(number * total // count for number in range(count + 1))
    return tuple(start + int(uniform() * (end - start)) for start, end in parts)


def with_whole_items(drawn: Draw, item_ends: Sequence[int]) -> Draw:
    """Add the other samples of each drawn item, because a part of an item cannot be scored."""
    return samples_of(dict.fromkeys(bisect_right(item_ends, index) for index in drawn), item_ends)


def samples_of(items: Iterable[int], item_ends: Sequence[int] | None) -> Draw:
    """Return the samples of these items. With no `item_ends`, an item is one sample."""
    if not item_ends:
        return tuple(items)
    starts = [0, *item_ends]
    return tuple(index for item in items for index in range(starts[item], item_ends[item]))


def skipping(held_out: Sequence[int], drawn: Draw, count: int) -> Draw:
    """Turn a draw of `count` samples from those that are not held out into one from the whole.

    `held_out` is in rising order.
    """
    if not held_out:
        return drawn
    # Each entry is the number of kept samples that come before a held-out one.
    kept_before = [index - number for number, index in enumerate(held_out)]
    return tuple(place + bisect_right(kept_before, place) for place in drawn or range(count))
