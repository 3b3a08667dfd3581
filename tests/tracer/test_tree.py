import gc
import itertools
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

from spanbench.tracer.graph_spans import place_spans
from spanbench.tracer.operators import scopes_of
from spanbench.tracer.overhead import median_with_interval
from spanbench.tracer.recorder import Recorder
from spanbench.tracer.recording import Recording, Site
from spanbench.tracer.spans import build_spans
from spanbench.tracer.tree import nest, roots

forests = st.recursive(st.just([]), lambda inner: st.lists(inner, max_size=4), max_leaves=20)
LAYER = Site("fc", "layer", "framework", "fc")


@given(st.lists(forests, min_size=1, max_size=4), st.randoms())
@settings(derandomize=True, database=None, deadline=None)
def test_any_nesting_on_any_threads_is_recovered_from_times_alone(threads, random):
    spans, names = [], itertools.count()

    def play(children, thread, start, parent, root):
        name, now = next(names), start
        root = name if root is None else root
        for child in children:
            # A child may start and end on its parent's own tick, and touch its sibling.
            now = play(child, thread, now + random.randint(0, 1), name, root)
        end = max(now + random.randint(0, 1), start + 1)
        spans.append((thread, start, end, name, parent, root))
        return end

    for thread, forest in enumerate(threads):
        play(forest, thread, 0, -1, None)
    thread, start, end, name, parent, root = np.array(spans).T
    found = nest(thread, start, end)
    assert np.where(found == -1, -1, name[found]).tolist() == parent.tolist()
    assert name[roots(found)].tolist() == root.tolist()


def spans_of(recorder):
    return build_spans(recorder.finish(), queued=False, one_sample_queries=True)


def test_a_layer_on_the_models_own_thread_is_kept_and_counted_as_an_orphan():
    recorder = Recorder()
    thread = threading.Thread(target=recorder.wrap(lambda: None, LAYER))
    recorder.wrap_batches(lambda *_: (thread.start(), thread.join()))([1], [0], [0])
    spans = spans_of(recorder)
    (layer,) = [row for row in spans.table.to_pylist() if row["kind"] == "layer"]
    assert (layer["parent_id"], spans.orphans) == (None, 1)


def test_a_garbage_collection_appears_inside_the_layer_that_it_stalled():
    recorder = Recorder()
    with recorder.garbage_collections():
        recorder.wrap(gc.collect, LAYER)()
    rows = spans_of(recorder).table.to_pylist()
    (layer,) = [row for row in rows if row["kind"] == "layer"]
    (collection,) = [row for row in rows if row["attributes"] == '{"gc.generation": 2}']
    assert collection["parent_id"] == layer["span_id"]


@pytest.mark.parametrize("count", [6, 8, 9, 11, 50, 400])
def test_the_interval_is_the_narrowest_that_covers_the_median_95_times_in_100(count):
    found = median_with_interval(range(count))
    assert found.high == count - 1 - found.low
    assert 2 * binom.cdf(found.low, count, 0.5) <= 0.05 < 2 * binom.cdf(found.low + 1, count, 0.5)


calls = st.lists(
    st.lists(st.lists(st.sampled_from("ab"), max_size=3), min_size=1), min_size=1, max_size=3
)


@given(st.lists(calls, min_size=1, max_size=3), st.randoms())
@settings(derandomize=True, database=None, deadline=None)
def test_a_graphs_operators_land_under_their_own_call_and_layers(threads, random):
    sites, rows = [Site("predict", "predict", "model")], []
    for thread, its_calls in enumerate(threads):
        now = 1
        for operators in its_calls:
            start = now
            for names in operators:
                sites.append(Site(f"{thread} {start}", "op", "library", scopes=scopes_of(names)))
                rows.append((len(sites) - 1, now, now + 1, thread, random.randint(start, now)))
                now += 1
            rows.append((0, start, now, thread, 0))
            now += 1
    # A profiler lists its events in no particular order.
    rows.sort(key=lambda row: random.random() if row[4] else 1)
    none = np.zeros(0, np.int64)
    recording, parent = place_spans(
        Recording(tuple(sites), *np.array(rows).T, *[none] * 4, 0), True
    )
    site = [recording.sites[number] for number in recording.site]
    covered = np.zeros(len(site), np.int64)
    for op in np.flatnonzero(recording.call_ns):
        chain, above = [], parent[op]
        while site[above].kind == "layer":
            chain.insert(0, site[above].layer)
            covered[above] += 1
            above = parent[above]
        assert tuple(chain) == site[op].scopes
        assert f"{recording.thread[above]} {recording.start_ns[above]}" == site[op].name
    # Each operator lasts one tick, so a layer's span holds its own operators' time and no more.
    layers = [number for number, each in enumerate(site) if each.kind == "layer"]
    assert (recording.end_ns - recording.start_ns)[layers].tolist() == covered[layers].tolist()


@pytest.mark.parametrize(
    ("names", "scopes"),
    [
        (["net", "net.conv"], ("net", "net.conv")),
        (["", "layer1", "layer1.0", "conv1"], ("layer1", "layer1.0", "layer1.0.conv1")),
        (["a.0", "down", "down.0"], ("a.0", "a.0.down", "a.0.down.0")),
        (["jit(f)", "a", "jit(relu)", "ij,jk->ik"], ("a",)),
        (["StatefulPartitionedCall", "net", "dense"], ("net", "net.dense")),
    ],
)
def test_each_frameworks_scopes_become_dotted_paths(names, scopes):
    assert scopes_of(names) == scopes
