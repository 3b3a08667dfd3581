"""Work out the least time in which this machine could do each operator's work."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spanbench.analysis.trace.columns import Attributes, Labels
from spanbench.analysis.trace.grouping import Rows, relabelled
from spanbench.analysis.trace.intervals import Floats, Ints, Mask
from spanbench.analysis.trace.span_tree import SpanTree
from spanbench.store.result import Result, setting
from spanbench.store.roof import Roof
from spanbench.store.tables import read_table

_PLAIN_DTYPE = "float32"
_NARROWER_DTYPES = ("tf32", "float16", "bfloat16", "int8")


@dataclass(frozen=True)
class Ceiling:
    """One limit of the machine, in FLOP/s or bytes/s."""

    measured: float
    used: float
    """This is higher than `measured` if an operator was seen to go faster."""


@dataclass(frozen=True)
class Limits:
    compute_ns: Floats
    """The time that each span's FLOPs need at the peak rate."""
    memory_ns: Floats
    """The time that each span's bytes need at the full bandwidth."""
    peaks: dict[str, Ceiling]
    """The peak for each type that the model multiplies in, with the busiest type first."""
    shortcut_peaks: dict[str, Ceiling]
    """The peak of the operators that can skip some FLOPs, for each type in which they beat it."""
    bandwidths: dict[int, Ceiling]
    """The bandwidth by size of data, with the smallest size first."""


def product_dtypes(trace_path: Path, result: Result) -> list[str] | None:
    """Return the types that a stored trace multiplies in, or None if it has no costs."""
    attributes = Attributes(read_table(trace_path, ["attributes"], ["attributes"])["attributes"])
    if np.isnan(attributes.number("op.bytes")).all():
        return None
    return _as_computed(attributes.text("op.dtype"), result).texts


def find_limits(tree: SpanTree, counted: Mask, time_ns: Floats, roof: Roof) -> Limits:
    """Return the limits of the `counted` operators, each of which took `time_ns`.

    No operator beats its limit on average, because a ceiling that one beat is raised to its rate.
    """
    flops, moved, weights, shortcut = (
        np.nan_to_num(tree.attribute(f"op.{key}"))
        for key in ("flops", "bytes", "weight_bytes", "has_shortcut")
    )
    dtypes = _as_computed(tree.text_attribute("op.dtype"), tree.result)
    place = (tree.layer.codes, tree.name.codes, tree.text_attribute("op.node").codes)
    # Single calls are too short to judge by, so equal calls at one place are taken together.
    kinds = (*place, dtypes.codes, *map(_codes, (flops, moved, weights, shortcut)))
    sites = Rows(tree, counted & (time_ns > 0), *kinds)
    first, mean_s = sites.first, sites.sum(time_ns) / np.bincount(sites.row) / 1e9
    peak, peaks, shortcut_peaks = np.full(sites.count, np.inf), {}, {}
    by_flops = np.argsort([-flops[dtypes.among(name)].sum() for name in dtypes.texts])
    for name in [dtypes.texts[code] for code in by_flops] or [_PLAIN_DTYPE]:
        own, skips = dtypes.among(name)[first], shortcut[first] > 0
        rates, measured = flops[first] / mean_s, _measured_peak(roof, name)
        peak[own] = plain = float(rates[own & ~skips].max(initial=measured))
        peaks[name] = Ceiling(measured, plain)
        peak[own & skips] = fastest = float(rates[own & skips].max(initial=plain))
        if fastest > plain:
            shortcut_peaks[name] = Ceiling(plain, fastest)
    # A weight is next used after all the others, so it stays in a cache only if they all fit.
    distinct = Rows(tree, counted & (weights > 0), *place, _codes(weights))
    all_weights = float(weights[distinct.first].sum())
    memory_s, bandwidths = _memory_s(roof, moved[first], weights[first], all_weights, mean_s)
    compute_ns, memory_ns = np.zeros((2, tree.count))
    compute_ns[sites.spans] = 1e9 * (flops[first] / peak)[sites.row]
    memory_ns[sites.spans] = 1e9 * memory_s[sites.row]
    return Limits(compute_ns, memory_ns, peaks, shortcut_peaks, bandwidths)


def _as_computed(dtypes: Labels, result: Result) -> Labels:
    """A graph calls its numbers float32 even when the device multiplies them as TF32."""
    names = {_PLAIN_DTYPE: "tf32"} if setting(result, "dtype") == "tf32" else {}
    return relabelled(dtypes, [names.get(name, name) for name in dtypes.texts])


def _measured_peak(roof: Roof, dtype: str) -> float:
    """A narrow type can always be computed as float32, however slowly a framework emulates it."""
    plain = roof.flops_per_s.get(_PLAIN_DTYPE) or max(roof.flops_per_s.values())
    own = roof.flops_per_s.get(dtype, plain)
    return max(own, plain) if dtype in _NARROWER_DTYPES else own


def _memory_s(
    roof: Roof, moved: Floats, weights: Floats, all_weights: float, mean_s: Floats
) -> tuple[Floats, dict[int, Ceiling]]:
    """Return the time that each site needs to move its bytes, and the bandwidths."""
    sizes = sorted(roof.bytes_per_s)
    measured = _never_rising(np.array([roof.bytes_per_s[size] for size in sizes]))
    own_step = _step(sizes, moved)
    weight_step = _step(sizes, np.maximum(moved, all_weights * (weights > 0)))

    def needed_s(rates: Floats) -> Floats:
        found: Floats = (moved - weights) / rates[own_step] + weights / rates[weight_step]
        return found

    used, faster = measured.copy(), needed_s(measured) > mean_s
    np.maximum.at(used, weight_step[faster], (moved / mean_s)[faster])
    used = _never_rising(used)
    ceilings = map(Ceiling, measured.tolist(), used.tolist())
    return needed_s(used), dict(zip(sizes, ceilings, strict=True))


def _step(sizes: list[int], data_bytes: Floats) -> Ints:
    """Return the position of the largest measured size that is no larger than the data."""
    return np.maximum(np.searchsorted(sizes, data_bytes, side="right") - 1, 0)


def _never_rising(rates: Floats) -> Floats:
    """Less data can always move as fast as more, so a lower reading for it is only overhead."""
    return np.maximum.accumulate(rates[::-1])[::-1]


def _codes(values: Floats) -> Ints:
    return np.unique(values, return_inverse=True)[1]
