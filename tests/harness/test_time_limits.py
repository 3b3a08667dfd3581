"""How long a pass is expected to take, and how `--max-duration` ends it."""

import re
from pathlib import Path

import mlperf_loadgen as lg
import numpy as np
import pytest

import spanbench
from spanbench.conf.settings import check_settings
from spanbench.errors import InputError
from spanbench.harness.protocol.preparation import Calibration
from spanbench.harness.protocol.system import Serving
from spanbench.harness.rules.load_settings import resolve_rules
from spanbench.harness.rules.sizing import size_performance
from tests.support import SCENARIOS, factory, full_except, logged

ONE_SECOND = Calibration(1e9, samples_per_second=1, server_qps=0.5, server_bound_ns=20 * 10**9)
X = {"inputs": "x:16:float32"}


def sized(conf_name="m", loaded=1024, calibration=ONE_SECOND, **flags):
    settings = check_settings(model="m", **flags)
    loadgen, _ = resolve_rules(settings, conf_name, None)
    return size_performance(loadgen, calibration, Serving(), loaded, settings.max_duration)


def test_the_query_floor_is_in_the_estimate_and_is_explained():
    slow = sized(duration=2)
    assert slow.expected_s == 64
    assert re.search("64 queries.*--max-duration", slow.notes[0])
    assert not sized(duration=100).notes


def test_gptjs_ten_minutes_are_a_pass_over_all_of_its_articles():
    five_seconds = Calibration(5e9, 0.2)
    assert sized("gptj", 13_368, five_seconds, rules="mlperf").expected_s == 13_368 * 5


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("loaded", [100, 333])
def test_the_estimate_under_equal_issue_counts_the_samples_that_loadgen_sends(scenario, loaded):
    rate = 10_000
    calibration = Calibration(1e9 / rate, rate, server_qps=rate, server_bound_ns=10**9)
    flags = {"rules": "mlperf", "scenario": scenario, "duration": 0.001}
    plan, sent = sized("3d-unet", loaded, calibration, **flags), []

    def issue(ids, indices):
        sent.extend(ids)
        lg.QuerySamplesComplete([lg.QuerySampleResponse(each, 0, 0) for each in ids])

    settings, logs = lg.TestSettings(), lg.LogSettings()
    settings.scenario, logs.enable_trace = getattr(lg.TestScenario, scenario), False
    for name, value in (plan.loadgen.values | {"server_max_async_queries": 0}).items():
        setattr(settings, name, value)
    sut, library = lg.ConstructFastSUT(issue, list), lg.ConstructQSL(loaded, loaded, len, len)
    lg.StartTestWithLogSettings(sut, library, settings, logs, "")
    lg.DestroyQSL(library)
    lg.DestroyFastSUT(sut)
    assert plan.expected_s == pytest.approx(len(sent) / rate)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("rules", ["quick", "mlperf"])
def test_the_estimate_keeps_to_the_limit(scenario, rules):
    assert 4 <= sized("bert", scenario=scenario, rules=rules, max_duration=5).expected_s <= 6


def test_a_limit_under_the_duration_is_refused():
    with pytest.raises(InputError, match="--max-duration"):
        check_settings(model="m", duration=5, max_duration=2)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", full_except(SCENARIOS, "SingleStream", "Offline"))
def test_a_pass_that_is_cut_keeps_its_figures_and_is_invalid(scenario):
    # Every minimum here takes at least 50 s.
    Path("user.conf").write_text("min_query_count = 10000")
    batches = {"max_batch_size": 1, "user_conf": "user.conf", "max_latency_ms": 60_000}
    run = spanbench.run(
        factory("sleeps_5_ms"), scenario=scenario, max_duration=0.3, qps=100, **batches, **X
    )
    performance = run.performance
    assert (run.status, performance.failed_rules) == ("invalid", ["ended_early"])
    assert float(re.search(r"Try --max-duration (\d+)", run.error)[1]) >= 50
    # 60 samples fit in the limit. LoadGen sends one query past it, and one may straddle it.
    assert 0 < performance.samples <= 60 + 2 * 8
    assert performance.latency_ns["min"] >= 5e6


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario", ["SingleStream", pytest.param("Offline", marks=pytest.mark.full)]
)
def test_a_limit_that_is_enough_shortens_the_default_duration_and_stays_valid(scenario):
    run = spanbench.run(factory("sleeps_5_ms"), scenario=scenario, max_duration=1.2, **X)
    assert run.status == "ok"
    assert 900 < logged(run.folder)["effective_min_duration_ms"] <= 1200


@pytest.mark.slow
def test_an_accuracy_pass_that_is_cut_is_drawn_evenly_and_is_invalid():
    np.savez("d.npz", x=np.float32([[1, 0]] * 4000), labels=np.repeat([0, 1], 2000))
    data = {"dataset": "arrays", "data_dir": "d.npz", "mode": "accuracy"}
    run = spanbench.run(factory("sleeps_5_ms"), max_duration=0.5, **data)
    assert run.status == "invalid"
    assert run.accuracy.subset
    assert run.accuracy.samples <= 100
    assert run.accuracy.metrics["top1"] == pytest.approx(50, abs=100 / run.accuracy.samples)
