"""The summary of some times, with the keys and the percentiles that LoadGen's results have."""

import numpy as np
from numpy.typing import ArrayLike

from spanbench.store.detail_log import PERCENTILES


def distribution(times_ns: ArrayLike) -> dict[str, int] | None:
    """Return None if there are no times. As in LoadGen, no percentile is interpolated."""
    ordered = np.sort(np.asarray(times_ns))
    if not len(ordered):
        return None
    figures = {"min": ordered[0], "mean": ordered.mean(), "max": ordered[-1]}
    figures |= {f"p{p:g}": ordered[int(len(ordered) * p / 100)] for p in PERCENTILES}
    return {name: round(float(value)) for name, value in figures.items()}
