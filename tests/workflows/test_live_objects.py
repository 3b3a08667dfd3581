"""Models and arrays that exist only in the caller's memory, and results that pandas can take."""

import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import spanbench
from spanbench.conf.inputs import parse_input
from spanbench.datasets.arrays import Arrays
from spanbench.datasets.base import DatasetRequest
from spanbench.harness.protocol.timings import Timings, read_arrivals_ns, write_timings
from spanbench.workflows.live_objects import with_arrays_saved
from tests.support import ROOT, logged

X = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
SHAPE = "x:4:float32"


@pytest.mark.full
@pytest.mark.slow
def test_a_module_that_no_file_defines_is_scored_with_its_own_weights_and_left_unchanged():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout, self.head = torch.nn.Dropout(0.9), torch.nn.Linear(4, 3)

        def forward(self, x):
            return self.head(self.dropout(x))

    model = Net()
    labels = model.head(torch.tensor(X)).argmax(dim=1)
    labels[:10] = (labels[:10] + 1) % 3
    data = {"x": torch.tensor(X, requires_grad=True), "labels": labels}
    run = spanbench.run(model, dataset=data, mode="accuracy")
    assert (run.accuracy.metrics["top1"], run.config["backend"].value) == (75, "pytorch")
    assert model.training
    assert not Path(run.config["model"].value).exists()
    assert all(fact in repr(run) for fact in ("Net", "pytorch", "top1 75"))


@pytest.mark.full
@pytest.mark.slow
def test_a_keras_model_is_sent_with_its_own_layers():
    import keras

    class Doubling(keras.layers.Layer):
        def call(self, x):
            return x * 2

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), Doubling()])
    run = spanbench.run(model, dataset={"x": X, "expected": model(X)}, mode="accuracy")
    assert run.accuracy.metrics["max_abs_error"] < 1e-5


@pytest.mark.full
@pytest.mark.slow
def test_closures_are_compared_with_each_other_and_with_a_stored_run():
    def scaling_by(factor):
        return lambda x: x * factor

    brief = {"duration": 0.05, "rounds": 1, "fail_if_different": True}
    first = spanbench.compare(scaling_by(2), scaling_by(3), dataset=X, **brief)
    assert [each.name for each in first.contenders] == ["lambda", "lambda-2"]
    assert [check.outcome for check in first.checks] == ["failed"]
    assert len(repr(first)) < 200
    stored = spanbench.load(next(path.parent for path in first.folder.glob("*2/result.json")))
    again = spanbench.compare(stored, scaling_by(3), rounds=1, fail_if_different=True)
    assert [check.outcome for check in again.checks] == ["passed"]


@pytest.mark.slow
def test_the_child_imports_from_the_callers_folders_or_says_that_it_cannot(tmp_path, monkeypatch):
    (folder := tmp_path / "code").mkdir()
    (folder / "own_layers.py").write_text("def negate(x):\n    return -x\n")
    monkeypatch.syspath_prepend(folder)
    from own_layers import negate

    settings = {"dataset": {"x": X, "expected": -X}, "mode": "accuracy"}
    assert spanbench.run(negate, **settings).accuracy.metrics["max_abs_error"] == 0
    sys.path.remove(str(folder))
    with pytest.raises(spanbench.InputError, match=r"own_layers.*FILE\.py:FUNCTION"):
        spanbench.run(negate, **settings)


@pytest.mark.parametrize(
    ("model", "fact"),
    [
        (lambda x, lock=threading.Lock(): x, r"lock.*FILE\.py:FUNCTION"),  # noqa: B008
        (lambda: None, "call it"),
        (threading.Thread, r"Thread\(\)"),
        (X, "ndarray cannot be called"),
    ],
)
def test_what_cannot_be_sent_as_a_model_is_refused_with_the_reason(model, fact):
    with pytest.raises(spanbench.InputError, match=fact):
        spanbench.run(model, inputs=SHAPE)
    assert not Path("runs").exists()


def samples_of(data, *inputs):
    saved = with_arrays_saved({"dataset": data})
    request = DatasetRequest(str(saved["data_dir"]), inputs=tuple(map(parse_input, inputs)))
    dataset = Arrays(request)
    return [[array.tolist() for array in dataset.load(n)] for n in range(len(dataset))], dataset


def test_arrays_of_any_kind_arrive_in_order():
    assert samples_of(pd.DataFrame(X))[0] == [[row] for row in X.tolist()]
    assert samples_of(X[::-1])[0] == [[row] for row in X[::-1].tolist()]
    ragged = [list(range(length)) for length in range(1, 13)]
    samples, dataset = samples_of({"file": ragged, "labels": pd.Series(range(12))})
    assert (samples, dataset.classes.tolist()) == ([[row] for row in ragged], list(range(12)))


@pytest.mark.parametrize(
    ("settings", "fact"),
    [
        ({"dataset": (X, X)}, "dict"),
        ({"dataset": {"x": X, "labels": [0, 1]}}, "x has 40, labels has 2"),
        ({"dataset": iter(X)}, "has no rows"),
        ({"dataset": [1.0, None]}, "sample 1"),
        ({"dataset": X, "data_dir": "."}, "data_dir"),
    ],
)
def test_data_that_is_not_a_set_of_samples_is_refused(settings, fact):
    with pytest.raises(spanbench.InputError, match=fact):
        spanbench.run("digits-mlp", **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"scenario": "MultiStream", "samples_per_query": 4, "max_batch_size": 1, "workers": 2},
        {"scenario": "Server", "qps": 300, "max_latency_ms": 60_000, "workers": 2},
    ],
)
def test_there_is_a_latency_for_each_of_loadgens_queries(settings):
    def model(x):
        time.sleep(0.02 if settings["scenario"] == "Server" else 0.002)
        return x

    run = spanbench.run(model, inputs=SHAPE, duration=0.1, max_duration=1, **settings)
    frame, log = pd.DataFrame(run.latencies()), logged(run.folder)
    assert len(frame) == log["result_query_count"]
    assert len(frame) != run.batches().num_rows
    if settings["scenario"] == "Server":
        # Queries that LoadGen hands over together share a time, but a batch's queries need not.
        assert frame["issued_ns"].nunique() > run.batches().num_rows
    else:
        assert frame["issued_ns"].is_unique
    assert (frame["issued_ns"] <= frame["start_ns"]).all()
    key = "result_mean_latency_ns" if run.config["qps"].value else "result_mean_query_latency_ns"
    assert frame["latency_ns"].mean() == pytest.approx(log[key], rel=0.5)


def test_arrivals_follow_the_order_of_the_batches(tmp_path):
    timings = Timings(3, workers=2)
    for worker, start_ns, issued_ns in [(1, 20, [3]), (0, 10, [1, 2]), (0, 30, [4, 5])]:
        timings.add(timings.row(issued_ns[0], start_ns, 99, len(issued_ns), worker))
        timings.arrivals_ns[worker].write(np.array(issued_ns).tobytes())
    write_timings(tmp_path / "timings", timings)
    assert read_arrivals_ns(tmp_path / "timings").tolist() == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_a_stored_run_gives_its_views_to_pandas_and_has_a_short_repr(cli):
    run = spanbench.load(ROOT / "tests/fixtures/run-format-1")
    Path("view.csv").write_text(cli("show", run.folder, "--by", "layer", "--top", 0, "--csv").out)
    frame, printed = pd.DataFrame(run.rows("layer")), pd.read_csv("view.csv")
    assert list(frame) == list(printed)
    assert frame["self_ns"].tolist() == printed["self_ns"].tolist()
    assert repr(run) == str(run)
    assert len(repr(run)) < 200
    run.config["scenario"].value = "Offline"
    with pytest.raises(spanbench.InputError, match="Offline"):
        run.latencies()
