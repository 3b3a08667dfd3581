"""Preprocessed samples on disk, each under a fingerprint of its source bytes and its recipe.

The fingerprint spreads them evenly over 256 folders, and each folder keeps to its share of the
limit. So no run has to count the whole cache, or to lock it.
"""

import io
import os
import random
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from spanbench.datasets.base import Array
from spanbench.store.atomic import replacing
from spanbench.store.cache_space import SAMPLES, cache_folder, is_sample, limit_bytes

_FOLDERS = 256
_SPARE_DISK_BYTES = 1_000_000_000
"""Left free, as the run's own folder may be on the same disk."""


def cached_sample(key: str, make: Callable[[], Array]) -> Array:
    path = cache_folder() / SAMPLES / key[:2] / f"{key[2:32]}.npy"
    # An entry that is absent or damaged is made again.
    with suppress(OSError, ValueError, EOFError):
        stored: Array = np.load(path)
        return stored
    np.save(contents := io.BytesIO(), sample := make())
    # A full or read-only cache only costs time.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if _make_room(path.parent, contents.tell()):
            with replacing(path) as partial:
                partial.write_bytes(contents.getbuffer())
    return sample


def _make_room(folder: Path, needed_bytes: int) -> bool:
    room_bytes = limit_bytes() // _FOLDERS - needed_bytes
    if room_bytes < 0 or shutil.disk_usage(folder).free < _SPARE_DISK_BYTES:
        return False
    sizes = [
        (each.path, each.stat().st_size) for each in os.scandir(folder) if is_sample(each.name)
    ]
    room_bytes -= sum(size for _, size in sizes)
    while room_bytes < 0:
        # At random: a pass reads in order, so dropping the oldest would drop what is needed next.
        path, size = sizes.pop(random.randrange(len(sizes)))
        Path(path).unlink(missing_ok=True)
        room_bytes += size
    return True
