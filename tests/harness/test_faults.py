import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import COMMAND, factory, result_in, wait_until

pytestmark = pytest.mark.slow

DIGITS = ("--dataset", "digits", "--out", "out")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_no_process_is_left(calls):
    last = calls()[-1]
    wait_until(lambda: is_gone(last["pid"]) and is_gone(last["helper"]))


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("raises", [], "ValueError: [bold]boom[/bold] (factories.py, line"),
        pytest.param(
            "raises",
            ["--scenario", "Server", "--qps", 500],
            "ValueError: [bold]boom[/bold]",
            marks=pytest.mark.full,
        ),
        pytest.param(
            "raises",
            ["--scenario", "Offline"],
            "ValueError: [bold]boom[/bold]",
            marks=pytest.mark.full,
        ),
        ("raises", ["--scenario", "MultiStream", "--workers", 2], "ValueError: [bold]boom[/bold]"),
        ("crashes", [], "SIGSEGV"),
        ("exits_quietly", [], "status 0"),
        pytest.param("calls_sys_exit", [], "SystemExit", marks=pytest.mark.full),
        ("hangs", ["--timeout", 2], " 2 s"),
        pytest.param(
            "hangs",
            ["--timeout", 2, "--scenario", "Server", "--qps", 50],
            "--timeout",
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_faulty_model_fails_the_run_with_its_cause(cli, calls, model, flags, cause):
    done = cli("run", factory(model), *DIGITS, "--duration", 1, *flags)
    result = result_in("out")
    assert (done.status, result["status"], result["performance"]) == (1, "failed", None)
    assert done.error == f"error: {result['error']}"
    assert result["error"].startswith("the performance pass")
    assert cause in result["error"]
    if "exit" not in model:
        assert "factories.py" in Path("out/logs/performance.log").read_text()
    assert_no_process_is_left(calls)


def test_loading_has_its_own_limit(cli, calls):
    done = cli(
        "run", factory("hangs_while_loading"), *DIGITS, "--timeout", 0.1, "--load-timeout", 4
    )
    assert done.status == 1
    assert "fetching the model" in done.error
    assert "--load-timeout" in done.error
    assert_no_process_is_left(calls)


def test_a_failed_query_is_never_scored_and_the_finished_pass_is_kept(cli, calls):
    done = cli("run", factory("raises_in_accuracy"), *DIGITS, "--mode", "both", "--duration", 0.1)
    result = result_in("out")
    assert (done.status, result["status"], result["accuracy"]) == (1, "failed", None)
    assert result["performance"]["valid"]
    assert "VALID" in done.out
    assert not Path("out/accuracy").exists()
    assert '"data" : ""' not in Path("out/logs/unfinished/mlperf_log_accuracy.json").read_text()


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (signal.SIGINT, 130),
        pytest.param(signal.SIGTERM, 130, marks=pytest.mark.full),
        (signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_stopping_the_command_leaves_a_readable_folder_and_no_process(calls, stop, status):
    command = subprocess.Popen(
        # A test runner started in the background would pass on an ignored SIGINT.
        [
            "env",
            "--default-signal=INT",
            COMMAND,
            "run",
            factory("hangs"),
            *DIGITS,
            "--duration",
            "1",
        ],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    log = Path(os.environ["SPY_LOG"])
    wait_until(lambda: log.exists() and "faulted" in log.read_text())
    os.killpg(command.pid, stop)
    _, errors = command.communicate(timeout=60)
    assert (command.returncode, result_in("out")["status"]) == (status, "interrupted")
    assert "Traceback" not in errors
    assert_no_process_is_left(calls)


@pytest.mark.parametrize(
    ("model", "status", "facts"),
    [
        ("raises_at_once", 1, "1x4 float32.*ValueError"),
        ("returns_nothing", 2, "no array"),
        ("returns_an_empty_list", 2, r"no array.*\[\]"),
        ("takes_one_sample_only", 1, "--max-batch-size 1"),
        ("one_row_whatever_the_batch", 2, r"\b1 row.*\b2\b"),
        ("not_a_model", 2, r"\bint\b"),
        ("identiy", 2, "'identity'"),
        ("subtracts", 2, r"\(a, b\).*\(x\)"),
    ],
)
def test_an_unusable_model_is_found_before_timing(cli, model, status, facts):
    done = cli(
        "run", factory(model), "--input", "x:4:float32", "--scenario", "Offline", "--out", "out"
    )
    assert (done.status, result_in("out")["status"]) == (status, "failed")
    assert re.search(facts, done.error)
    assert not Path("out/performance").exists()
