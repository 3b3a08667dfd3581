"""How long each batch should take, given its size, its length and the samples in it."""

from dataclasses import dataclass

import numpy as np

from spanbench.analysis.tail.recorded import Recorded
from spanbench.analysis.trace.intervals import Floats, Ints, Mask, sums

STALL = 3
"""A batch that takes this many times the usual time for its size has stalled."""
_LEAST_BATCHES = 5
"""A size or a sample needs this many batches before their median counts as its usual time."""
_MOST_FITTED = 20_000
_FIT_ROUNDS = 30
_NOTABLE_SAMPLE = 0.25


@dataclass(frozen=True)
class Expected:
    """The parts of each batch's expected time."""

    for_size_ns: Floats
    for_length_ns: Floats
    """What its length adds, which is negative for a short batch."""
    for_samples_ns: Floats
    """What is added by samples that are slow whenever they run."""
    sample_ns: Floats
    """The same for each sample."""

    @property
    def total_ns(self) -> Floats:
        return self.for_size_ns + self.for_length_ns + self.for_samples_ns


def expected_times(recorded: Recorded) -> Expected:
    duration_ns = recorded.duration_ns
    for_size_ns = usual_for_size(duration_ns[:, None], recorded.size)[:, 0]
    for_length_ns = _for_length(recorded, duration_ns - for_size_ns, for_size_ns)
    if recorded.samples is None:
        return Expected(for_size_ns, for_length_ns, np.zeros_like(duration_ns), np.zeros(0))
    left_ns = duration_ns - for_size_ns - for_length_ns
    batch, samples = recorded.batch_of_sample, recorded.samples
    sample_ns = _always_extra(samples, batch, left_ns)
    # Chance gives every sample a little, which must not add up over a large batch.
    notable_ns = sample_ns[samples] * (sample_ns[samples] > _NOTABLE_SAMPLE * for_size_ns[batch])
    added_ns = np.maximum(
        sums(batch, notable_ns, len(left_ns)), recorded.greatest(sample_ns[samples])
    )
    # A slow sample varies in proportion to its own time, and that is still its doing.
    for_samples_ns = np.where(left_ns < 2 * added_ns, np.maximum(left_ns, 0), added_ns)
    return Expected(for_size_ns, for_length_ns, for_samples_ns, sample_ns)


def usual_for_size(spent_ns: Floats, sizes: Floats | Ints, typical: Mask | None = None) -> Floats:
    """For each batch, return the time that a batch of its size usually spends on each column.

    Only the `typical` batches count, if some were recorded because they were slow.
    """
    typical = np.ones(len(sizes), dtype=bool) if typical is None else typical
    distinct, size_of = np.unique(sizes, return_inverse=True)
    counts = np.bincount(size_of[typical], minlength=len(distinct))
    counted = typical | (counts[size_of] == 0)
    usual_ns = np.array(
        [np.median(spent_ns[counted & (size_of == n)], axis=0) for n in range(len(distinct))]
    )
    common = np.flatnonzero(counts >= min(_LEAST_BATCHES, counts.max()))
    for rare in np.setdiff1d(np.arange(len(distinct)), common):
        # A batch of a rare size may itself have stalled. So its usual time is capped at that of the
        # nearest common size, scaled up in proportion.
        near = common[np.argmin(np.abs(distinct[common] - distinct[rare]))]
        most_ns = usual_ns[near] * max(1, distinct[rare] / distinct[near])
        usual_ns[rare] = np.minimum(usual_ns[rare], most_ns)
    found: Floats = usual_ns[size_of]
    return found


def _for_length(recorded: Recorded, left_ns: Floats, usual_ns: Floats) -> Floats:
    """Fit the time to the lengths and their squares, by least absolute error to ignore stalls."""
    varying = [each / each.max() for each in recorded.lengths.values() if np.ptp(each)]
    if not varying:
        return np.zeros_like(left_ns)
    terms = [np.ones_like(left_ns), *varying, *(each**2 for each in varying)]
    if np.ptp(recorded.size):
        terms += [each * recorded.size for each in terms]
    features = np.column_stack(terms)
    if len(left_ns) < _LEAST_BATCHES * len(terms):
        return np.zeros_like(left_ns)
    fitted = np.random.default_rng(0).permutation(len(left_ns))[:_MOST_FITTED]
    known, target_ns, weights = features[fitted], left_ns[fitted], np.ones(len(fitted))
    close_ns = max(1, 0.001 * float(np.median(usual_ns)))
    for _ in range(_FIT_ROUNDS):
        factors = np.linalg.lstsq(known * weights[:, None], target_ns * weights)[0]
        weights = np.maximum(np.abs(target_ns - known @ factors), close_ns) ** -0.5
    # The fit cannot make a batch's time negative, or explain more time than it took.
    found: Floats = np.clip(features @ factors, -usual_ns, np.maximum(left_ns, 0))
    return found


def _always_extra(samples: Ints, batch: Ints, left_ns: Floats) -> Floats:
    """Return the extra time that each sample's batches share. One batch alone shows nothing."""
    pairs = np.unique(samples * len(left_ns) + batch)
    samples, extra_ns = pairs // len(left_ns), left_ns[pairs % len(left_ns)]
    counts = np.bincount(samples)
    ordered_ns = extra_ns[np.lexsort((extra_ns, samples))]
    # The lower quartile is used, and of a few batches the quickest, as some may have stalled.
    place = np.cumsum(counts) - counts + np.maximum(counts - 1, 0) // (_LEAST_BATCHES - 1)
    return np.where(counts > 1, np.maximum(ordered_ns[place], 0), 0)
