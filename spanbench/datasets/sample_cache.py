"""Preprocessed samples on disk, each under a fingerprint of its source bytes and its recipe."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from spanbench.datasets.base import Array
from spanbench.store.atomic import replacing
from spanbench.store.cache import cache_folder


def cached_sample(key: str, make: Callable[[], Array]) -> Array:
    path = cache_folder() / "samples" / key[:2] / f"{key[2:32]}.npy"
    # An entry that is absent or damaged is made again.
    with suppress(OSError, ValueError, EOFError):
        stored: Array = np.load(path)
        return stored
    sample = make()
    # A full or read-only cache only costs time.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            np.save(partial, sample)
    return sample
