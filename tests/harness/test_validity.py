import re

import pytest

import spanbench
from tests.support import SCENARIOS, factory, logged, result_in

SLEEPER = ("run", factory("sleeps_5_ms"), "--input", "x:4:float32")


@pytest.mark.alone
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    "backend", ["onnxruntime", pytest.param("pytorch", marks=pytest.mark.full)]
)
def test_digits_mlp_is_valid_with_no_tuning_flags(cli, backend, scenario):
    done = cli("run", "digits-mlp", "--backend", backend, "--scenario", scenario, "--out", "out")
    log = logged("out")
    assert (done.status, log["result_validity"], log["errors"]) == (0, "VALID", []), done.out
    assert re.search(r"^Running digits-mlp .*: about \d+ s$", done.err, re.MULTILINE)
    assert log["effective_min_duration_ms"] == 10_000 or "shortened" in done.err


@pytest.mark.alone
@pytest.mark.parametrize("scenario", ["SingleStream", "MultiStream", "Offline"])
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
        (["--scenario", "Offline", "--qps", "10"], "minimum duration"),
        (["--scenario", "Server", "--qps", "300", "--max-latency-ms", "1"], "latency bound"),
        (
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
            "latency bound",
        ),
        (["--scenario", "Server", "--qps", "5000", "--max-batch-size", "1"], "latency bound"),
    ],
)
def test_an_invalid_run_names_a_flag_and_a_value_that_make_it_valid(cli, flags, rule):
    first = cli(*SLEEPER, "--duration", 1, *flags, "--out", "first")
    result = result_in("first")
    (reason,) = result["performance"]["reasons"]
    assert (first.status, result["status"], result["error"]) == (3, "invalid", reason)
    assert reason.startswith(rule)
    assert "INVALID" in first.out
    fix = re.search(r"use ((?:--\S+ [\d.]+ ?)+)", reason)[1].split()
    second = cli(*SLEEPER, "--duration", 1, *flags, *fix, "--out", "second")
    assert second.status == 0, second.out


@pytest.mark.parametrize(
    ("conf", "reason"),
    [
        ("*.*.target_latency = 500", r"minimum duration: .*\*\.SingleStream\.target_latency = "),
        ("*.*.max_query_count = 70", "ended early: max_query_count was reached"),
        (
            "*.*.min_query_count = 5\n*.*.min_duration = 1",
            r"early stopping: 5 .* needs 64; use --d",
        ),
    ],
)
def test_a_user_conf_that_spoils_the_run_is_obeyed_and_blamed(tmp_path, conf, reason):
    (tmp_path / "user.conf").write_text(conf)
    run = spanbench.run(factory("sleeps_5_ms"), inputs="x:4:float32", user_conf="user.conf")
    assert (run.status, logged(run.folder)["result_validity"]) == ("invalid", "INVALID")
    assert re.match(reason, run.performance.reasons[0])
    assert (run.performance.value is None) == reason.startswith("early stopping")


@pytest.mark.parametrize("scenario", ["SingleStream", "Offline"])
def test_a_pass_that_outruns_its_calibration_is_resized_and_repeated(scenario):
    run = spanbench.run(
        factory("slow_while_calibrating"), inputs="x:4:float32", scenario=scenario, duration=1
    )
    assert (run.status, logged(run.folder)["errors"]) == ("ok", [])
    assert any("repeated" in note for note in run.notes)
