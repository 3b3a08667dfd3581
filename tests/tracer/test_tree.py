import gc
import itertools
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

from spanbench.tracer.overhead import median_with_interval
from spanbench.tracer.recorder import Recorder
from spanbench.tracer.recording import Site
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


def test_batches_past_the_cap_are_dropped_whole_and_counted():
    recorder = Recorder(max_spans=10)
    layer = recorder.wrap(lambda: None, LAYER)
    run = recorder.wrap_batches(lambda *_: (layer(), layer()))
    for _ in range(5):
        run([1], [0], [0])
    kinds = spans_of(recorder).table["kind"].to_pylist()
    assert sorted(kinds) == ["batch"] * 2 + ["layer"] * 4 + ["query"] * 2
    assert len(kinds) + recorder.finish().dropped == 5 * 4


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
