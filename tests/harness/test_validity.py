import json
import re

import pytest

import spanbench
from spanbench.store.result import Performance
from tests.support import ROOT, SCENARIOS, factory, full_except, logged, result_in

SLEEPER = ("run", factory("sleeps_5_ms"), "--input", "x:4:float32")


@pytest.mark.alone
@pytest.mark.parametrize("scenario", full_except(SCENARIOS, "SingleStream", "Server"))
@pytest.mark.parametrize(
    "backend", ["onnxruntime", pytest.param("pytorch", marks=pytest.mark.full)]
)
def test_digits_mlp_is_valid_with_no_tuning_flags(cli, backend, scenario):
    done = cli("run", "digits-mlp", "--backend", backend, "--scenario", scenario, "--out", "out")
    log = logged("out")
    assert (done.status, log["result_validity"], log["errors"]) == (0, "VALID", []), done.out
    assert re.search(r"digits-mlp .* \d+ s", done.err), "the expected duration is announced"
    assert log["effective_min_duration_ms"] == 10_000 or "shortened" in done.err


@pytest.mark.alone
@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param("SingleStream", marks=pytest.mark.full),
        pytest.param("MultiStream", marks=pytest.mark.full),
        "Offline",
    ],
)
def test_a_model_that_does_nothing_stays_valid_in_bounded_memory(scenario):
    run = spanbench.run(factory("identity"), inputs="x:4:float32", scenario=scenario)
    assert run.status == "ok"
    assert run.performance.peak_memory_bytes < 1.2e9
    shortened = logged(run.folder)["effective_min_duration_ms"] < 10_000
    assert shortened == any("shortened" in note for note in run.notes)


@pytest.mark.alone
@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        (["--scenario", "Offline", "--qps", "10"], "minimum_duration"),
        (["--scenario", "Server", "--qps", "300", "--max-latency-ms", "1"], "latency_bound"),
        pytest.param(
            [
                "--scenario",
                "Server",
                "--qps",
                "500",
                "--max-latency-ms",
                "150",
                "--max-batch-size",
                "128",
                "--max-batch-delay-ms",
                "400",
            ],
            "latency_bound",
            marks=pytest.mark.full,
        ),
        pytest.param(
            ["--scenario", "Server", "--qps", "5000", "--max-batch-size", "1"],
            "latency_bound",
            marks=pytest.mark.full,
        ),
    ],
)
def test_an_invalid_run_names_a_flag_and_a_value_that_make_it_valid(cli, flags, rule):
    first = cli(*SLEEPER, "--duration", 1, *flags, "--out", "first")
    result = result_in("first")
    (reason,) = result["performance"]["reasons"]
    assert (first.status, result["status"], result["error"]) == (3, "invalid", reason)
    assert result["performance"]["failed_rules"] == [rule]
    assert "INVALID" in first.out
    fix = re.search(r"(--\S+ [\d.]+ ?)+", reason)[0].split()
    second = cli(*SLEEPER, "--duration", 1, *flags, *fix, "--out", "second")
    assert second.status == 0, second.out


@pytest.mark.parametrize(
    ("conf", "rule", "facts"),
    [
        ("*.*.target_latency = 500", "minimum_duration", r"\*\.SingleStream\.target_latency = "),
        ("*.*.max_query_count = 70", "ended_early", "max_query_count"),
        (
            "*.*.min_query_count = 5\n*.*.min_duration = 1",
            "early_stopping",
            r"\b5\b.*\b64\b.*--duration",
        ),
    ],
)
def test_a_user_conf_that_spoils_the_run_is_obeyed_and_blamed(tmp_path, conf, rule, facts):
    (tmp_path / "user.conf").write_text(conf)
    run = spanbench.run(factory("sleeps_5_ms"), inputs="x:4:float32", user_conf="user.conf")
    assert (run.status, logged(run.folder)["result_validity"]) == ("invalid", "INVALID")
    assert run.performance.failed_rules == [rule]
    assert re.search(facts, run.performance.reasons[0])
    assert (run.performance.value is None) == (rule == "early_stopping")


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario", ["SingleStream", pytest.param("Offline", marks=pytest.mark.full)]
)
def test_a_pass_that_outruns_its_calibration_is_resized_and_repeated(scenario):
    run = spanbench.run(
        factory("slow_while_calibrating"), inputs="x:4:float32", scenario=scenario, duration=1
    )
    assert (run.status, logged(run.folder)["errors"]) == ("ok", [])
    assert any("repeated" in note for note in run.notes)


def test_a_result_from_before_failed_rules_gets_them_from_its_reasons():
    stored = json.loads((ROOT / "tests/fixtures/run-format-1/result.json").read_text())
    old_reasons = {
        "early stopping: 459 queries ran, and it needs 662 with 1 late": "early_stopping",
        "latency bound: stopped when over 10 queries were waiting; use --qps 5": "latency_bound",
        "LoadGen logged an error: early stopping: no": "loadgen_error",
    }
    performance = Performance(**stored["performance"] | {"reasons": list(old_reasons)})
    assert performance.failed_rules == list(old_reasons.values())
