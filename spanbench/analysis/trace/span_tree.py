"""A trace as arrays, with operations on its tree and self times that count no moment twice."""

from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanbench.analysis.trace.columns import Attributes, Labels
from spanbench.analysis.trace.intervals import Floats, Ints, Mask, gaps, shared, sums
from spanbench.analysis.trace.uniform_sample import uniform_sample
from spanbench.conf.choices import TraceLevel
from spanbench.errors import InputError, one_line
from spanbench.store import layout
from spanbench.store.result import Result, setting
from spanbench.store.run_folder import Run
from spanbench.store.tables import read_table
from spanbench.tracer.tree import NO_PARENT, roots

GPU_WORK = ("kernel", "memcpy", "memset")
_REPEATING = ["trace_id", "name", "kind", "layer", "attributes"]
_USED = [*_REPEATING, "span_id", "parent_id", "start_ns", "end_ns"]


class ViewUnavailableError(InputError):
    """The run lacks the data that a view needs. The message says how to record it."""


def unavailable(result: Result, what: str, level: TraceLevel) -> ViewUnavailableError:
    """Return an error that says why the run has no `what`, which `level` would record."""
    again = f"run it again with --trace-level {level}"
    if level is TraceLevel.SYSTEM and setting(result, "device") == "cpu":
        why = f"it ran on the CPU; {again} and --device cuda"
    elif (trace := result.trace) is None:
        why = f"it was not traced; {again}"
    elif reason := trace.unavailable.get(level):
        why = f"--trace-level {level} was unavailable: {reason}"
    elif "scenario" not in result.config:
        why = f"they come from `spanbench run` with --trace-level {level}"
    elif TraceLevel.parse(trace.level).includes(level):
        why = f"--trace-level {level} recorded none"
    else:
        why = f"it was traced at level {trace.level}; {again}"
    return ViewUnavailableError(f"this run has no {what}: {why}")


class SpanTree:
    """A trace in which every array has one entry for each row of the span table."""

    def __init__(self, table: pa.Table, result: Result) -> None:
        self.result, self.count = result, table.num_rows
        parent = pc.index_in(table["parent_id"], value_set=table["span_id"]).fill_null(NO_PARENT)
        self.parent: Ints = parent.to_numpy().astype(np.int64)
        self.start_ns: Ints = table["start_ns"].to_numpy()
        self.end_ns: Ints = np.maximum(table["end_ns"].to_numpy(), self.start_ns)
        self.trace_id, self.name, self.kind, self.layer = (
            Labels.of(table[name]) for name in ("trace_id", "name", "kind", "layer")
        )
        self._attributes = Attributes(table["attributes"])
        self.attribute = self._attributes.number
        self.text_attribute = self._attributes.text
        self.flag = self._attributes.flag
        self._generations = _generations(self.parent)

    @classmethod
    def open(cls, run: Run, with_slowest: bool = False) -> Self:
        """Read the run's uniform sample, and if asked, also its slowest queries."""
        path = run.folder / layout.TRACE
        if run.trace is None:
            raise unavailable(run, "spans", TraceLevel.LIBRARY)
        table = read_table(path, _USED, _REPEATING)
        try:
            tree = cls(table if with_slowest else uniform_sample(table), run)
        except (pa.ArrowException, KeyError, ValueError) as error:
            raise InputError(f"{path} is damaged: {one_line(error)}") from None
        del table
        pa.default_memory_pool().release_unused()
        return tree

    def is_kind(self, *kinds: str) -> Mask:
        return self.kind.among(*kinds)

    @property
    def on_accelerator(self) -> bool:
        """Whether the model ran off the CPU, so that the host's spans only launch the work."""
        device = str(setting(self.result, "device") or "cpu")
        return not device.startswith(("cpu", "remote")) or bool(self.is_kind(*GPU_WORK).any())

    def nearest(self, chosen: Mask) -> Ints:
        """For each span, return itself if chosen, else its nearest chosen ancestor.

        A span that has neither gets `NO_PARENT`.
        """
        found = np.where(chosen, np.arange(self.count), NO_PARENT)
        for spans in self._generations:
            spans = spans[~chosen[spans]]
            found[spans] = found[self.parent[spans]]
        return found

    def above(self, chosen: Mask) -> Ints:
        """Return each span's nearest chosen ancestor, or `NO_PARENT`."""
        return np.append(self.nearest(chosen), NO_PARENT)[self.parent]

    def outermost(self, chosen: Mask) -> Mask:
        found: Mask = chosen & (self.above(chosen) == NO_PARENT)
        return found

    def with_descendants(self, values: Floats, combine: np.ufunc = np.add) -> Floats:
        combined = values.copy()
        for spans in reversed(self._generations):
            combine.at(combined, self.parent[spans], combined[spans])
        return combined

    def without_children(self, values: Floats) -> Floats:
        """Subtract from each span's value the values of its children on the host."""
        children = self._host_children
        return values - sums(self.parent[children], values[children], self.count)

    def gathered(self, values: Floats, owner: Ints) -> Floats:
        """For each span, add up the values of all spans whose `owner` it is."""
        return sums(owner + 1, values, self.count + 1)[1:]

    @cached_property
    def model_calls(self) -> Mask:
        """The `predict` spans, or the host's root spans if the trace marks no calls or batches."""
        if (calls := self.is_kind("predict")).any() or self.is_kind("batch").any():
            return self.outermost(calls)
        roots_on_host: Mask = (self.parent == NO_PARENT) & ~self.is_kind("load", "gc", *GPU_WORK)
        return roots_on_host

    @cached_property
    def in_model(self) -> Mask:
        inside: Mask = self.nearest(self.model_calls) != NO_PARENT
        return inside

    @cached_property
    def self_ns(self) -> Floats:
        """Each span's time on the host, excluding its children. It is 0 for GPU work.

        If several spans of one tree run at the same moment, that moment is split equally between
        them, so a tree's self times add up to its root's duration.
        """
        start, end = self._clipped_ns()
        children, parent = self._host_children, self.parent
        self_ns = self.without_children((end - start).astype(np.float64))
        children = children[np.lexsort((end[children], start[children], parent[children]))]
        earlier, later = children[:-1], children[1:]
        overlapping = later[(parent[later] == parent[earlier]) & (start[later] < end[earlier])]
        if len(overlapping):
            root = roots(parent)
            spans = np.flatnonzero(np.isin(root, root[overlapping]) & ~self.is_kind(*GPU_WORK))
            self_ns[spans] = self._shared_self_ns(spans, root[spans], start[spans], end[spans])
        return self_ns

    @cached_property
    def total_ns(self) -> Floats:
        return self.with_descendants(self.self_ns)

    @cached_property
    def duration_ns(self) -> Floats:
        return (self.end_ns - self.start_ns).astype(np.float64)

    @cached_property
    def gpu(self) -> Ints:
        """The index of the device on which each GPU span ran."""
        return np.nan_to_num(self.attribute("gpu.device")).astype(np.int64)

    @cached_property
    def device_ns(self) -> Floats:
        """Each GPU span's share of its device's busy time. Overlaps are split equally."""
        work, device_ns = np.flatnonzero(self.is_kind(*GPU_WORK)), np.zeros(self.count)
        if len(work):
            device = np.unique(self.gpu[work], return_inverse=True)[1]
            device_ns[work] = shared(device, self.start_ns[work], self.end_ns[work])
        return device_ns

    @cached_property
    def _host_children(self) -> Ints:
        return np.flatnonzero((self.parent != NO_PARENT) & ~self.is_kind(*GPU_WORK))

    def _clipped_ns(self) -> tuple[Ints, Ints]:
        """Return each span's start and end, clipped to its parent's.

        A profiler has its own clock, which can put an operator's edge just outside its call.
        """
        start = self.start_ns.copy()
        end = np.where(self.is_kind(*GPU_WORK), start, self.end_ns)
        for spans in self._generations:
            bounds = start[self.parent[spans]], end[self.parent[spans]]
            start[spans], end[spans] = np.clip(start[spans], *bounds), np.clip(end[spans], *bounds)
        return start, end

    def _shared_self_ns(self, spans: Ints, root: Ints, start: Ints, end: Ints) -> Floats:
        children = np.flatnonzero(self.parent[spans] != NO_PARENT)
        parent = np.searchsorted(spans, self.parent[spans[children]])
        owner, gap_start, gap_end = gaps(parent, start[children], end[children], (start, end))
        # A layer that is waiting between its operators takes no time from a running operator.
        idle = np.zeros(len(spans), dtype=bool)
        idle[parent] = True
        idle &= ~self.is_kind("op")[spans]
        return sums(owner, shared(root[owner], gap_start, gap_end, idle[owner]), len(spans))


def _generations(parent: Ints) -> list[Ints]:
    """Group the spans by depth: the roots' children first, then their children, and so on."""
    depth, above = np.append(parent != NO_PARENT, 0), np.append(parent, NO_PARENT)
    for _ in range(len(above).bit_length()):
        if (above == NO_PARENT).all():
            break
        depth, above = depth + depth[above], above[above]
    if (above != NO_PARENT).any():
        raise ValueError("a span is its own ancestor")
    order = np.argsort(depth[:-1], kind="stable")
    return np.split(order, np.cumsum(np.bincount(depth[:-1]))[:-1])[1:]
