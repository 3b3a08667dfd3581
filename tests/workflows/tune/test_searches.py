"""Whole searches, on models whose right answer is planted."""

import json
import runpy
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest

from spanbench.conf.source import Source
from spanbench.models.fetch import fetch
from spanbench.report.terminal.tuning import TuneDisplay
from spanbench.workflows.run.environment import usable_cores
from spanbench.workflows.tune import job
from spanbench.workflows.tune.request import read_request
from tests.support import COMMAND, held_out_digits, responses, result_in, wait_until
from tests.workflows.tune.models import CALL_S, INPUT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(usable_cores() < 2, reason="one core leaves no threads to search"),
]

QUICK = ("--budget", "10m", "--duration", "0.2", "--trace-level", "none", "--out", "tuned")


def model(name):
    return f"{Path(__file__).with_name('models.py')}:{name}"


def stored():
    return json.loads(Path("tuned/tuning.json").read_text())


def with_setting(tuning, key, value):
    return next(each for each in tuning["candidates"] if each["settings"][key] == value)


def test_the_fastest_batch_that_keeps_its_accuracy_wins_and_its_files_work(cli):
    x = np.random.default_rng(0).random((512, 8), dtype=np.float32)
    np.savez("data.npz", x=x, labels=x.argmax(1))
    data = "--dataset", "arrays", "--data-dir", "data.npz"
    load = "--scenario", "Offline", "--threads", "1", "--workers", "1"

    done = cli("tune", model("wrong_in_large_batches"), *data, *load, *QUICK, "--json")

    assert done.status == 0, done.err
    tuning = json.loads(done.out)
    assert tuning == stored()
    assert tuning["baseline"]["settings"] == {"backend": "numpy", "max_batch_size": "32"}
    assert tuning["winner"]["settings"] == {"backend": "numpy", "max_batch_size": "64"}
    assert tuning["winner"]["accuracy"]["value"] == tuning["baseline"]["accuracy"]["value"] == 100
    assert tuning["winner"]["accuracy"]["samples"] == 512
    speedup = tuning["speedup"]
    assert 1 < speedup["low"] <= speedup["ratio"] <= speedup["high"]
    assert min(tuning["winner"]["final_ns"]) >= CALL_S * 1e9 / 64
    broken = with_setting(tuning, "max_batch_size", "128")
    assert (broken["accuracy"]["value"], broken["accuracy"]["met"]) == (0, False)
    crashed = with_setting(tuning, "max_batch_size", "512")
    assert crashed["status"] == "failed"
    assert "SIGABRT" in crashed["error"]
    assert "numpy batch=64" in Path("tuned/report.html").read_text()

    Path("elsewhere").mkdir()
    command = [COMMAND, "run", "../tuned/best.toml", "--duration", "0.2", "--mode", "both"]
    subprocess.run([*command, "--out", "again"], cwd="elsewhere", capture_output=True, check=False)
    again = result_in("elsewhere/again")
    assert again["config"]["max_batch_size"] == {"value": 64, "source": "manifest"}
    assert again["config"]["scenario"]["value"] == "Offline"
    assert again["accuracy"]["metrics"]["top1"] == 100
    program = (
        "import numpy, load_model; print(load_model.predict(numpy.eye(8, dtype='f'))[0].trace())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd="tuned") == b"8.0\n"


@pytest.mark.full
def test_with_no_labels_a_faster_candidate_with_other_answers_is_refused(cli):
    done = cli("tune", model("quick_and_wrong_on_one_thread"), "--input", INPUT, *QUICK)

    assert done.status == 0, done.err
    assert "The baseline, numpy, stands" in done.out
    tuning = stored()
    assert tuning["winner"] is None
    accuracy = with_setting(tuning, "threads", "1")["accuracy"]
    assert (accuracy["metric"], accuracy["kept"]) == ("agreement", 0)
    assert tomllib.loads(Path("tuned/best.toml").read_text())["threads"] != 1


@pytest.mark.full
def test_no_batch_is_recommended_that_the_accuracy_pass_cannot_fill(cli):
    x = np.random.default_rng(0).random((64, 8), dtype=np.float32)
    np.savez("data.npz", x=x, labels=x.argmax(1))
    data = "--dataset", "arrays", "--data-dir", "data.npz"
    load = "--scenario", "Offline", "--threads", "1", "--workers", "1"

    assert cli("tune", model("wrong_in_large_batches"), *data, *load, *QUICK).status == 0

    assert max(int(e["settings"]["max_batch_size"]) for e in stored()["candidates"]) == 64


@pytest.mark.full
def test_the_lines_name_the_constants_and_the_command_names_the_real_interpreter(cli, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    fixed = "--constant", "scale=2.0", "--threads", "1", "--python", Path(sys.executable).name

    assert cli("tune", model("scaled"), "--input", INPUT, *fixed, *QUICK).status == 0

    assert stored()["run_flags"] == ["--python", sys.executable]
    assert "# predict takes ['x', 'scale']" in Path("tuned/load_model.py").read_text()


def test_a_search_that_measured_nothing_starts_again_with_other_settings(cli):
    assert cli("tune", model("missing"), "--input", INPUT, *QUICK).status == 2
    assert "different search" not in cli("tune", model("absent"), "--input", INPUT, *QUICK).error


@pytest.mark.full
def test_a_lucky_trial_in_the_search_makes_no_claim(cli):
    done = cli("tune", model("quick_only_in_the_search"), "--input", INPUT, *QUICK)

    tuning = stored()
    assert with_setting(tuning, "threads", "1")["first_ns"] < tuning["baseline"]["first_ns"]
    assert tuning["winner"] is None
    assert "The baseline, numpy, stands" in done.out


@pytest.mark.full
@pytest.mark.alone
def test_a_search_resumes_after_ctrl_c_and_is_then_only_shown(cli):
    arguments = ["tune", model("quick_on_one_thread"), "--input", INPUT, *QUICK]
    search = subprocess.Popen([COMMAND, *arguments], stdout=subprocess.PIPE, text=True)
    state = Path("tuned/tuning.json")
    wait_until(lambda: state.exists() and any(each["final_ns"] for each in stored()["candidates"]))
    search.send_signal(signal.SIGINT)
    assert "has not finished" in search.communicate()[0]
    before = stored()
    assert (search.returncode, before["status"], before["winner"]) == (130, "interrupted", None)
    assert "its min_accuracy is 0.99" in cli(*arguments, "--min-accuracy", "90%").error

    assert cli(*arguments).status == 0

    after = stored()
    assert after["winner"]["settings"]["threads"] == "1"
    assert after["spent_s"] > before["spent_s"]
    assert [e["first_ns"] for e in after["candidates"]] == [
        e["first_ns"] for e in before["candidates"]
    ]
    seen = set(before["baseline"]["final_ns"]) | set(
        with_setting(before, "threads", "1")["final_ns"]
    )
    assert not seen & {*after["baseline"]["final_ns"], *after["winner"]["final_ns"]}
    assert "finished earlier" in cli(*arguments).err
    assert stored() == after


@pytest.mark.full
@pytest.mark.alone
def test_ctrl_c_after_the_verdict_keeps_it(monkeypatch):
    def interrupt(_trials):
        raise KeyboardInterrupt

    monkeypatch.setattr(job, "check_other_builds", interrupt)
    given = {"inputs": INPUT, "threads": 1, "duration": 0.1, "trace_level": "none", "out": "tuned"}
    search = job.Tune(read_request(model("quick_on_one_thread"), (), None, None, given))

    with pytest.raises(KeyboardInterrupt), TuneDisplay() as display:
        search.run(display, None)

    assert stored()["status"] == "ok"
    assert Path("tuned/best.toml").is_file()


@pytest.mark.full
def test_a_candidate_that_hangs_is_stopped_within_the_budget(cli):
    start_s = time.monotonic()
    done = cli(
        "tune",
        model("never_loads_on_one_thread"),
        "--input",
        INPUT,
        "--budget",
        "60s",
        "--out",
        "tuned",
    )

    assert done.status == 0, done.err
    assert with_setting(stored(), "threads", "1")["status"] == "out_of_time"
    # The model would sleep for an hour.
    assert time.monotonic() - start_s < 120


@pytest.mark.full
@pytest.mark.alone
def test_in_server_the_winner_has_the_higher_peak(cli):
    load = "--scenario", "Server", "--max-latency-ms", "200", "--max-batch-size", "1"
    quick = "--workers", "1", "--budget", "5m", *QUICK[2:]

    done = cli("tune", model("quick_enough_for_server"), "--input", INPUT, *load, *quick)

    assert done.status == 0, done.err
    tuning, best = stored(), tomllib.loads(Path("tuned/best.toml").read_text())
    assert tuning["winner"]["settings"]["threads"] == "1"
    # No rate above the inverse of the time of a call can be kept up.
    assert 1 / (CALL_S / 8) < best["qps"] <= 1.05 / (CALL_S / 32)
    assert (best["scenario"], best["max_latency_ms"]) == ("Server", 200)


@pytest.mark.full
@pytest.mark.alone
def test_a_converted_winner_is_explained_and_its_printed_lines_give_its_answers(cli):
    backends = "--backend", "pytorch", "--backend", "onnxruntime"
    fixed = "--threads", "1", "--option", "weights=weights.safetensors", "--dtype", "float32"
    Path("weights.safetensors").write_bytes(
        Path(fetch(Source(definition="digits-mlp"), False).path).read_bytes()
    )

    done = cli(
        "tune",
        "digits-mlp",
        *backends,
        *fixed,
        "--budget",
        "100s",
        "--duration",
        "0.2",
        "--out",
        "tuned",
    )

    assert done.status == 0, done.err
    tuning = stored()
    assert tuning["winner"]["settings"]["backend"] == "onnxruntime"
    assert {"fc1", "fc2"} <= {
        part for b in tuning["explanations"][0]["blocks"] for part in b["path"].split()
    }
    assert all((Path("tuned") / file).is_file() for file in tuning["model_files"])
    printed = done.out.partition("own program:")[2].partition("\n")[2].partition("\nSaved in")[0]
    assert "spanbench" not in printed.replace(str(Path.cwd()), "")
    Path("printed.py").write_text(printed)
    predict, (pixels, _) = runpy.run_path("printed.py")["predict"], held_out_digits()
    logged = responses(Path("tuned") / tuning["winner"]["answers_folder"])
    assert len(logged) == tuning["winner"]["accuracy"]["samples"] > 300
    assert all(predict(pixels[index : index + 1])[0].argmax() == answer for index, answer in logged)
    compared = cli(
        "compare", "tuned/baseline.toml", "tuned/best.toml", "--duration", "0.2", "--json"
    )
    assert json.loads(compared.out)["pairs"][0]["ratio"] < 1


@pytest.mark.full
def test_a_budget_that_is_too_small_names_one_that_is_enough(cli):
    load = "--scenario", "Server", "--max-latency-ms", "200", "--budget", "30s"
    done = cli("tune", model("quick_on_one_thread"), "--input", INPUT, *load)
    assert done.status == 2
    assert "too small to confirm any candidate" in done.error
