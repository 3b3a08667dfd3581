"""Placing a graph's operators: each under the call that it belongs to, and under its layers.

A graph runs no code for a layer, so a layer's span is derived: it covers one unbroken run of its
operators. A compiler may run some of them early, and one span from first to last would then
claim other layers' time.
"""

from dataclasses import replace

import numpy as np

from spanbench.tracer.recording import BLOCK_PREFIX, Column, Recording, Site
from spanbench.tracer.tree import NO_PARENT, nest

_DERIVED = (("derived", True),)


def place_spans(recording: Recording, keep_operators: bool) -> tuple[Recording, Column]:
    """The recording with derived spans added at its end, and each span's parent."""
    on_host = np.flatnonzero(recording.call_ns == 0)
    parent = np.full(len(recording.site), NO_PARENT)
    nested = nest(recording.thread[on_host], recording.start_ns[on_host], recording.end_ns[on_host])
    parent[on_host] = np.where(nested == NO_PARENT, NO_PARENT, on_host[nested])
    in_graph = np.flatnonzero(recording.call_ns)
    if not len(in_graph):
        return recording, parent
    parent[in_graph] = _calls(recording, in_graph)
    recording, parent = _with_layers(recording, parent, in_graph)
    if keep_operators:
        return recording, parent
    kept = np.flatnonzero(recording.call_ns == 0)
    position = np.cumsum(recording.call_ns == 0) - 1
    columns = ("site", "start_ns", "end_ns", "thread", "call_ns")
    return (
        replace(recording, **{name: getattr(recording, name)[kept] for name in columns}),
        np.where(parent[kept] == NO_PARENT, NO_PARENT, position[parent[kept]]),
    )


def _calls(recording: Recording, operators: Column) -> Column:
    """The `predict` span that was open on each operator's thread at its `call_ns`."""
    is_predict = np.array([site.kind == "predict" for site in recording.sites])[recording.site]
    found = np.full(len(operators), NO_PARENT)
    for thread in np.unique(recording.thread[is_predict]):
        # A thread makes one call at a time, so these are in order.
        calls = np.flatnonzero(is_predict & (recording.thread == thread))
        asking = np.flatnonzero(recording.thread[operators] == thread)
        moment_ns = recording.call_ns[operators[asking]]
        call = calls[np.searchsorted(recording.start_ns[calls], moment_ns, side="right") - 1]
        inside = (recording.start_ns[call] <= moment_ns) & (moment_ns <= recording.end_ns[call])
        found[asking] = np.where(inside, call, NO_PARENT)
    return found


def _with_layers(
    recording: Recording, parent: Column, operators: Column
) -> tuple[Recording, Column]:
    site_of: dict[str, int] = {}
    rows: list[list[int]] = []
    """Site, start, end, thread and parent."""
    count = len(parent)
    operators = operators[np.lexsort((recording.start_ns[operators], parent[operators]))]
    # By parent and scope, the derived spans around the operator before this one.
    still_open: dict[tuple[int, str], int] = {}
    for operator, above, site, start_ns, end_ns, thread in zip(
        operators.tolist(),
        parent[operators].tolist(),
        recording.site[operators].tolist(),
        recording.start_ns[operators].tolist(),
        recording.end_ns[operators].tolist(),
        recording.thread[operators].tolist(),
        strict=True,
    ):
        around = {}
        for scope in recording.sites[site].scopes if above != NO_PARENT else ():
            if (number := still_open.get((above, scope))) is None:
                number = len(rows)
                rows.append(
                    [
                        site_of.setdefault(scope, len(site_of)),
                        start_ns,
                        end_ns,
                        thread,
                        above,
                    ]
                )
            row = rows[number]
            row[2] = max(row[2], end_ns)
            around[above, scope], above = number, count + number
        parent[operator], still_open = above, around
    added = np.array(rows, dtype=np.int64).reshape(-1, 5).T
    extended = replace(
        recording,
        sites=(*recording.sites, *map(_site_for, site_of)),
        site=np.concatenate([recording.site, len(recording.sites) + added[0]]),
        start_ns=np.concatenate([recording.start_ns, added[1]]),
        end_ns=np.concatenate([recording.end_ns, added[2]]),
        thread=np.concatenate([recording.thread, added[3]]),
        call_ns=np.concatenate([recording.call_ns, np.zeros_like(added[0])]),
    )
    return extended, np.concatenate([parent, added[4]])


def _site_for(scope: str) -> Site:
    if scope.startswith(BLOCK_PREFIX):
        return Site(scope.removeprefix(BLOCK_PREFIX), "block", "model", None, _DERIVED)
    return Site(scope, "layer", "framework", scope, _DERIVED)
