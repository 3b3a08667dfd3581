"""Comparisons and repeats that really run their models."""

import json
import os
import re
import signal
import statistics
import subprocess
from pathlib import Path

import numpy as np
import pytest

import spanbench
from tests.browser import NARROW
from tests.support import COMMAND, factory, held_out_digits, logged, result_in
from tests.workflows.compare.stored import contender

pytestmark = pytest.mark.slow

INPUT = ("--input", "x:64:float32")
ROUNDS = 5


@pytest.fixture(scope="module")
def contest(tmp_path_factory):
    """A quick contender, a slow one, and between them one that fails."""
    folder = tmp_path_factory.mktemp("contest")
    models = map(contender, ("quick", "fails_in_its_second_round", "slow"))
    options = f"--rounds {ROUNDS} --duration 0.1 --trace-level model --trace-queries 100 --json"
    done = subprocess.run(
        [COMMAND, "compare", *models, *INPUT, *options.split(), "--out", folder / "out"],
        env=os.environ | {"ROUND_MARK": str(folder / "mark")},
        capture_output=True,
        text=True,
        check=False,
    )
    return done, json.loads(done.stdout), folder / "out"


def rounds_of(contest, number):
    _, comparison, folder = contest
    return sorted((folder / comparison["contenders"][number]["folder"] / "repeats").iterdir())


def test_the_ratio_is_that_of_loadgens_own_logs(contest):
    _, comparison, folder = contest
    quick, slow = (
        [logged(each)["result_50.00_percentile_latency_ns"] for each in rounds_of(contest, number)]
        for number in (0, 2)
    )
    (pair,) = comparison["pairs"]
    assert (pair["baseline"], pair["candidate"]) == ("models-quick", "models-slow")
    assert pair["ratio"] == pytest.approx(statistics.geometric_mean(np.divide(slow, quick)))
    assert (1 < pair["low"] < pair["ratio"] < pair["high"], pair["verdict"]) == (True, "slower")
    assert comparison == json.loads((folder / "comparison.json").read_text())


def test_rounds_are_interleaved_and_take_turns_to_go_first(contest):
    quick, slow = (
        [spanbench.load(each).batches()["start_ns"][0].as_py() for each in rounds_of(contest, n)]
        for n in (0, 2)
    )
    by_round = list(zip(quick, slow, strict=True))
    assert all(max(by_round[n]) < min(by_round[n + 1]) for n in range(ROUNDS - 1))
    assert {first < second for first, second in by_round} == {True, False}


def test_a_failing_contender_loses_only_itself(contest):
    done, comparison, folder = contest
    assert (done.returncode, comparison["status"]) == (1, "failed")
    outcomes = [(each["status"], len(each["rounds_ns"])) for each in comparison["contenders"]]
    assert outcomes == [("ok", ROUNDS), ("failed", 1), ("ok", ROUNDS)]
    assert "MemoryError: no room" in done.stderr
    assert not list(folder.rglob(".*"))


def test_the_difference_is_placed_in_its_block(contest):
    block = contest[1]["blocks"][0]
    assert block["path"] == "decode"
    assert block["times_ns"]["models-slow"] - block["times_ns"]["models-quick"] > 4e6


def test_its_contenders_are_runs_that_still_pair_up(contest):
    _, comparison, folder = contest
    again = spanbench.compare(*(folder / each["folder"] for each in comparison["contenders"]))
    assert again.interleaved
    assert [pair.low for pair in again.pairs] == [pair["low"] for pair in comparison["pairs"]]


def test_its_page_shows_every_round(contest, open_page):
    _, comparison, folder = contest
    page = open_page(folder / "report.html", width=NARROW)
    drawn = {trace["name"]: trace["y"] for trace in page.traces("Each round")}
    assert drawn["models-slow"] == pytest.approx(
        np.divide(comparison["contenders"][2]["rounds_ns"], 1e6)
    )
    assert page.rows("Where the difference is")[0]["Block"] == "decode"
    assert "MemoryError: no room" in page.text
    assert not page.scrolls_sideways


def test_a_fast_contender_with_other_answers_is_flagged_first(cli):
    models = contender("quick"), contender("instant_and_wrong")
    done = cli("compare", *models, "--dataset", "digits", "--rounds", 1, "--duration", 0.1)
    pixels, labels = held_out_digits()
    right, wrong = pixels[:, 20:30].argmax(1), pixels[:, 30:40].argmax(1)
    lines = [" ".join(line.split()) for line in done.out.splitlines() if line]
    assert re.search("instant_and_wrong.*different.*quick", lines[1])
    assert re.search(f"(?i){np.sum(right != wrong)} of 360.*no verdict.*rounds", " ".join(lines))
    top1 = [f"top-1 {np.mean(found == labels):.2%}" for found in (right, wrong)]
    assert f"Accuracy {top1[0]} {top1[1]}" in lines


def test_server_contenders_get_one_rate_and_one_bound():
    Path("user.conf").write_text("min_query_count = 10")
    comparison = spanbench.compare(
        contender("instant_and_wrong"),
        contender("sleeps_10_ms"),
        inputs="x:64:float32",
        scenario="Server",
        user_conf="user.conf",
        duration=0.1,
        rounds=1,
    )
    logs = [logged(comparison.folder / each.folder / "repeats/1") for each in comparison.contenders]
    ((qps, bound_ns),) = {
        (log["effective_target_qps"], log["effective_target_latency_ns"]) for log in logs
    }
    assert qps <= 50
    assert bound_ns >= 200e6
    # Ten queries are too few for early stopping.
    assert (comparison.status, comparison.pairs) == ("invalid", [])


@pytest.mark.full
def test_two_precisions_agree_within_the_lower_one():
    comparison = spanbench.compare(
        "digits-mlp", backend="numpy", vary={"dtype": ["fp32", "fp16"]}, mode="accuracy"
    )
    assert [each.name for each in comparison.contenders] == ["dtype=float32", "dtype=float16"]
    agreement = comparison.contenders[1].agreement
    assert (agreement.differs, agreement.predictions) == (False, 360)
    assert 1e-4 < agreement.largest_difference < 0.1
    assert not [warning for warning in comparison.warnings if "like for like" in warning]


def test_a_fault_of_every_contender_is_one_error(cli):
    done = cli("compare", contender("quick"), contender("slow"))
    assert (done.status, done.error.count("--input") > 0, done.out) == (2, True, "")


@pytest.mark.full
def test_an_interrupted_comparison_keeps_its_rounds():
    arguments = [*[contender("quick")] * 2, *INPUT, "--duration", "0.1", "--rounds", "500"]
    with subprocess.Popen(
        [COMMAND, "compare", *arguments, "--json", "--out", "out"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as command:
        next(line for line in command.stderr if line.startswith("Round 1 of"))
        command.send_signal(signal.SIGTERM)
        comparison = json.loads(command.communicate()[0])
    assert (command.returncode, comparison["status"]) == (130, "interrupted")
    assert [each["name"] for each in comparison["contenders"]] == [
        "models-quick",
        "models-quick (2)",
    ]
    assert all(each["rounds_ns"] for each in comparison["contenders"])
    assert not list(Path("out").rglob(".*"))


def test_repeats_are_runs_of_their_own_and_the_median_is_the_result(cli, monkeypatch):
    monkeypatch.setenv("SPY_LOG", str(Path("calls").absolute()))
    done = cli("run", factory("spy"), *INPUT, "--duration", 0.1, "--repeat", 3, "--out", "out")
    scores = [logged(f"out/repeats/{n}")["early_stopping_latency_ss"] for n in (1, 2, 3)]
    assert (done.status, done.out.count("VALID, the median")) == (0, 1)
    assert result_in("out")["performance"]["value"] == statistics.median(scores)
    assert logged("out")["early_stopping_latency_ss"] == statistics.median(scores)
    processes = {json.loads(line)["pid"] for line in Path("calls").read_text().splitlines()}
    assert len(processes) == 1 + 3
