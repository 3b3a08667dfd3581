from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import spanbench
from spanbench.conf.choices import Scenario
from spanbench.conf.inputs import parse_input
from spanbench.conf.settings import check_settings
from spanbench.datasets.base import DatasetRequest
from spanbench.datasets.synthetic import Synthetic
from spanbench.harness.sut.batching import batches_to_warm, query_splitter
from spanbench.harness.sut.pool import SamplePool
from spanbench.workflows.run.plan import plan_run
from tests import onnx_files
from tests.support import (
    SCENARIOS,
    brief,
    factory,
    full_except,
    held_out_digits,
    log_every_response,
    logged,
    responses,
)


def samples_for(*inputs):
    return Synthetic(DatasetRequest(inputs=tuple(map(parse_input, inputs))))


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    ("shape", "workers"), [("3", 1), pytest.param("2-4", 2, marks=pytest.mark.slow)]
)
def test_each_response_is_its_own_samples_and_no_batch_shape_is_cold(
    tmp_path, calls, scenario, shape, workers
):
    spec = f"x:{shape}:float32"
    run = spanbench.run(
        factory("spy"),
        inputs=spec,
        count=23,
        max_batch_size=5,
        workers=workers,
        user_conf=log_every_response(tmp_path),
        **brief(scenario),
    )
    assert run.status == "ok"
    answers, samples = responses(run.folder, "performance"), samples_for(spec)
    assert len(answers) == run.performance.samples
    for index, answer in answers:
        assert answer.tolist() == samples.load(index)[0].tolist()

    def seen(timed):
        return {(c["thread"], *c["shape"]) for c in calls() if c["timed"] == timed}

    assert seen(timed=True) <= seen(timed=False)
    assert {shape[2] for shape in seen(timed=True)} == ({3} if shape == "3" else {2, 3, 4})
    timed_sizes = Counter(call["shape"][0] for call in calls() if call["timed"])
    assert timed_sizes == Counter(run.batches()["size"].to_pylist())
    assert max(timed_sizes) <= 5


@pytest.mark.parametrize("scenario", ["SingleStream", "Offline"])
def test_a_response_too_large_to_copy_arrives_whole(tmp_path, scenario):
    conf = log_every_response(tmp_path)
    conf.write_text(conf.read_text() + "*.*.min_duration = 0\n*.*.min_query_count = 70")
    spec = "x:5000:float32"
    run = spanbench.run(factory("identity"), inputs=spec, scenario=scenario, user_conf=conf)
    answers, samples = responses(run.folder, "performance"), samples_for(spec)
    assert len(answers) == 70
    assert all(np.array_equal(answer, samples.load(index)[0]) for index, answer in answers)


def test_single_stream_runs_on_loadgens_thread_on_the_loaded_sample_itself(calls):
    run = spanbench.run(factory("spy"), inputs="x:16:float32", count=4, **brief("SingleStream"))
    timed = [call for call in calls() if call["timed"]]
    assert all(call["main"] for call in timed)
    places = sorted({(call["address"], call["first"]) for call in timed})
    assert np.diff([address for address, _ in places]).tolist() == [16 * 4] * 3
    assert run.performance.latency_ns["min"] >= 1_000_000


def test_server_batches_across_queries_off_loadgens_thread(calls):
    settings = brief("Server") | {"qps": 4000}
    run = spanbench.run(factory("spy"), inputs="x:4:float32", **settings)
    assert not any(call["main"] for call in calls() if call["timed"])
    assert run.performance.mean_batch_size > 2


@pytest.mark.alone
def test_a_model_that_holds_the_interpreter_lock_does_not_delay_servers_arrivals():
    settings = brief("Server") | {"qps": 2000, "max_batch_size": 32}
    run = spanbench.run(factory("holds_the_interpreter_lock"), inputs="x:4:float32", **settings)
    # About 20 queries fall due during each call of 10 ms.
    assert run.performance.mean_batch_size > 16.5


def test_server_waits_for_a_fuller_batch_only_when_told_to():
    run = spanbench.run(
        factory("identity"), inputs="x:4:float32", max_batch_delay_ms=30_000, **brief("Server")
    )
    *full, last = run.batches()["size"].to_pylist()
    assert set(full) == {8}
    assert last <= 8
    assert run.performance.latency_ns["max"] < 30e9


def test_offline_completes_each_batch_as_it_finishes():
    run = spanbench.run(factory("sleeps_5_ms"), inputs="x:4:float32", **brief("Offline"))
    # Answers held until the end would all have one latency.
    latency_ns, batches = run.performance.latency_ns, run.batches().num_rows
    assert batches > 5
    assert latency_ns["max"] - latency_ns["min"] >= (batches - 1) * 5e6


@pytest.mark.slow
@pytest.mark.parametrize("scenario", full_except(SCENARIOS, "Server"))
@pytest.mark.parametrize("batch", [pytest.param(1, marks=pytest.mark.slow), 7])
def test_a_fixed_batch_model_answers_every_sample_rightly(scenario, batch):
    weight = onnx_files.linear("fixed.onnx", batch=batch)
    run = spanbench.run("fixed.onnx", dataset="digits", mode="both", **brief(scenario))
    pixels, labels = held_out_digits()
    expected = (pixels @ weight).argmax(1)
    assert run.status == "ok"
    assert {i: answer[0] for i, answer in responses(run.folder)} == dict(enumerate(expected))
    assert run.accuracy.metrics["top1"] == pytest.approx(100 * np.mean(expected == labels))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_an_accuracy_pass_in_chunks_covers_the_first_count_samples(tmp_path, scenario):
    (tmp_path / "user.conf").write_text("*.*.performance_sample_count_override = 5")
    run = spanbench.run(
        factory("first_ten"),
        dataset="digits",
        count=23,
        mode="accuracy",
        scenario=scenario,
        user_conf="user.conf",
        workers=2,
    )
    expected = held_out_digits()[0][:23, :10].argmax(1)
    assert {i: answer[0] for i, answer in responses(run.folder)} == dict(enumerate(expected))
    assert (run.accuracy.samples, run.accuracy.subset, run.performance) == (23, True, None)


@pytest.mark.parametrize("scenario", ["SingleStream", "Offline"])
def test_a_model_that_writes_to_its_input_does_not_spoil_the_samples(tmp_path, scenario):
    conf = log_every_response(tmp_path)
    conf.write_text(conf.read_text() + "*.*.min_duration = 0\n*.*.min_query_count = 300")
    spec = "x:4:float32"
    run = spanbench.run(
        factory("doubles_in_place"), inputs=spec, count=64, scenario=scenario, user_conf=conf
    )
    answers, samples = responses(run.folder, "performance"), samples_for(spec)
    assert len(answers) == 300
    assert all(np.array_equal(answer, 2 * samples.load(index)[0]) for index, answer in answers)
    assert any("writes to its input" in note for note in run.notes)


@pytest.mark.parametrize(
    ("scenario", "metric", "p99"),
    [
        ("SingleStream", "early_stopping_latency_ss", "result_99.00_percentile_latency_ns"),
        (
            "MultiStream",
            "early_stopping_latency_ms",
            "result_99.00_percentile_per_query_latency_ns",
        ),
        ("Server", "result_completed_samples_per_sec", "result_99.00_percentile_latency_ns"),
        ("Offline", "result_samples_per_second", "result_99.00_percentile_latency_ns"),
    ],
)
def test_the_score_is_loadgens_official_figure_whatever_audit_config_says(
    tmp_path, scenario, metric, p99
):
    (tmp_path / "audit.config").write_text("*.*.mode = 1\n")
    run = spanbench.run(
        factory("identity"), inputs="x:4:float32", max_batch_size=3, **brief(scenario)
    )
    log = logged(run.folder)
    assert (run.performance.metric, run.performance.value) == (metric, log[metric])
    assert run.performance.latency_ns["p99"] == log[p99]
    assert run.performance.samples == log["result_query_count"] * log["generated_samples_per_query"]


def test_the_timed_child_imports_only_what_it_needs_and_honours_threads_and_dtype(calls):
    spanbench.run(
        factory("environment_spy"), dataset="synthetic", inputs="x:4:float32", threads=1,
        dtype="float64", duration=0.1,
    )  # fmt: skip
    (seen,) = calls()
    heavy = {"pydantic", "rich", "typer", "pyarrow", "sklearn", "torch", "onnxruntime", "psutil"}
    assert not heavy & set(seen["modules"])
    assert (seen["blas_threads"], seen["dtype"], seen["telemetry"]) == ([1], "float64", "1")
    assert seen["cores"] == 1


def test_a_model_that_writes_to_only_some_inputs_is_caught_and_timed_again(tmp_path):
    spec, conf = "x:2:float32", log_every_response(tmp_path)
    conf.write_text(conf.read_text() + "*.*.min_duration = 0\n*.*.min_query_count = 2000")
    run = spanbench.run(factory("spoils_only_large_inputs"), inputs=spec, count=99, user_conf=conf)
    answers, samples = responses(run.folder, "performance"), samples_for(spec)
    assert samples.load(0)[0].max() < 0.95 < max(answer.max() for _, answer in answers)
    assert all(np.array_equal(answer, samples.load(index)[0]) for index, answer in answers)
    assert run.config["copy_inputs"].value is True


def test_nan_outputs_in_an_accuracy_pass_are_pointed_out():
    run = spanbench.run(factory("nan_for_some"), dataset="digits", mode="accuracy")
    assert any("accuracy pass hold NaN" in note for note in run.notes)


@pytest.mark.slow
def test_an_accuracy_count_in_user_conf_leaves_the_performance_set_alone(tmp_path):
    (tmp_path / "user.conf").write_text("*.*.accuracy_sample_count_override = 10")
    run = spanbench.run(
        factory("first_ten"), dataset="digits", mode="both", user_conf="user.conf", duration=0.1
    )
    assert (run.accuracy.samples, run.accuracy.subset) == (10, True)
    assert logged(run.folder)["effective_performance_sample_count"] == 360


def test_overridden_mlperf_rules_are_listed():
    run = spanbench.run(
        factory("identity"), inputs="x:4:float32", rules="mlperf", **brief("Server")
    )
    assert run.performance.departures == [
        "a shorter duration",
        "another latency bound",
        "a model that has no rules",
        "synthetic samples",
    ]


@pytest.mark.parametrize("lengths", [[3] * 10, [3, 5] * 5])
def test_under_mlperfs_rules_no_offline_batch_crosses_the_end_of_the_data(lengths):
    settings = check_settings(model=factory("identity"), scenario="Offline", rules="mlperf")
    serving = replace(plan_run(settings).serving, max_batch_size=4)
    pool = SamplePool(lambda index: [np.zeros(lengths[index])])
    pool.load(list(range(10)))
    ids = list(range(27))
    batches = list(query_splitter(serving)(ids, [n % 10 for n in ids], pool, 4))
    assert sorted(n for batch, _ in batches for n in batch) == ids
    assert all(len({n // 10 for n in batch}) == 1 for batch, _ in batches)
    warmed = batches_to_warm(pool, serving, Scenario.OFFLINE, len(ids))
    assert {pool.gather(indices)[0].shape for _, indices in batches} == {
        pool.gather(indices)[0].shape for indices in warmed
    }
