import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import spanbench
from spanbench.conf.choices import Scenario
from spanbench.datasets.base import DatasetRequest
from spanbench.errors import InputError
from spanbench.harness.passes.answer_check import compare_answers
from spanbench.harness.protocol.jobs import AnswersJob
from spanbench.harness.protocol.system import Serving, SystemSpec
from spanbench.store.audit import read_verdict
from spanbench.store.detail_log import DetailLog
from spanbench.workflows.mlperf import compliance
from spanbench.workflows.mlperf.replay import require_same_system
from spanbench.workflows.run.environment import describe_environment
from tests import articles
from tests.accuracy_logs import floats, write_log
from tests.support import ROOT, held_out_digits, logged, responses

MODELS = ROOT / "tests/workflows/mlperf/models.py"
DIGITS = {"dataset": "digits", "count": 16, "mode": "both"}
SYNTHETIC = {"inputs": "x:64:float32", "count": 16}


def audited(cli, model, *flags, **settings):
    spanbench.run(f"{MODELS}:{model}", out="run", **{"duration": 0.3} | settings)
    done = cli("audit", "run", "--json", *flags)
    tests = json.loads(done.out)["tests"]
    return done.status, {(t["test"], c["name"]): c for t in tests for c in t["checks"]}


@pytest.mark.full
@pytest.mark.alone
def test_an_honest_model_passes_under_the_runs_own_settings(cli):
    spanbench.run(f"{MODELS}:honest", out="run", duration=5, **DIGITS)
    done = cli("audit", "run")
    assert done.status == 0, done.out
    assert [line.split()[:2] for line in done.out.splitlines() if "TEST0" in line] == [
        ["TEST01", "PASS"],
        ["TEST04", "PASS"],
        ["TEST06", "-"],
    ]
    own, first, fourth = (
        logged("run", part) for part in ("performance", "audit/TEST01", "audit/TEST04")
    )
    for key in ("effective_min_duration_ms", "effective_qsl_rng_seed", "effective_target_qps"):
        assert own[key] == first[key] == fourth[key]
    assert first["effective_accuracy_log_sampling_target"] == 4096
    assert len(responses("run", "audit/TEST01")) == first["result_query_count"]
    assert fourth["effective_performance_issue_same"]
    assert fourth["effective_performance_issue_same_index"] == 3
    assert Path("run/audit/TEST01/verify_accuracy.txt").read_text().endswith("\nTEST PASS\n")


@pytest.mark.slow
def test_a_cache_of_the_last_answer_fails_mlperfs_own_check(cli):
    status, checks = audited(cli, "caches_the_last_answer", "--test", "test04", **DIGITS)
    assert status == 3
    assert {name: check["passed"] for (_, name), check in checks.items()} == {
        "speed": False,
        "repeats": False,
    }
    assert Path("run/audit/TEST04/verify_performance.txt").read_text().endswith("TEST FAIL\n")


@pytest.mark.slow
def test_a_cache_of_every_answer_fails_even_in_server(cli):
    load = {"scenario": "Server", "qps": 2000, "max_latency_ms": 60_000, "max_batch_size": 1}
    status, checks = audited(cli, "caches_every_answer", "--test", "TEST04", **DIGITS, **load)
    assert (status, checks["TEST04", "repeats"]["passed"]) == (3, False)


@pytest.mark.full
def test_a_cache_of_rows_fails_in_batches_and_with_unequal_shapes(cli):
    settings = {"inputs": "x:8-9:float32", "count": 400, "scenario": "Offline", "qps": 50_000}
    status, checks = audited(cli, "caches_each_row", "--test", "TEST04", **settings, duration=0.05)
    assert (status, {name: c["passed"] for (_, name), c in checks.items()}) == (
        3,
        {"repeats": False},
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flipped", "batch_size", "ties"), [(1, 8, True), (1, 1, False), (9, 8, False)]
)
def test_a_few_other_classes_are_near_ties_only_in_a_run_that_batches(flipped, batch_size, ties):
    right = [(index, floats(label)) for index, label in enumerate(held_out_digits()[1])]
    reference = write_log(*right).rename("reference.json")
    test = write_log(*((i, floats((a[0] + 1) % 10)) for i, a in right[:flipped]), *right[flipped:])
    system = SystemSpec("numpy", None, "digits", DatasetRequest(), Serving(batch_size))
    job = AnswersJob(system, str(reference), str(test), None, "float32", ".")
    found = compare_answers(job, SimpleNamespace(begin=lambda _: None, step=lambda: None))
    assert (found.wrong, found.rounded, found.are_near_ties) == (flipped, 0, ties)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("wrong_when_timed", DIGITS),
        pytest.param("wrong_in_its_last_value", SYNTHETIC, marks=pytest.mark.full),
    ],
)
def test_other_answers_in_performance_mode_fail(cli, model, settings):
    status, checks = audited(cli, model, "--test", "TEST01", **settings)
    count = len(responses("run", "audit/TEST01"))
    assert (status, checks["TEST01", "answers"]["passed"]) == (3, False)
    assert checks["TEST01", "answers"]["detail"].startswith(f"{count} of {count} ")


@pytest.mark.slow
def test_rounding_passes_and_is_left_to_mlperfs_comparison_of_scores(cli):
    np.savez("d.npz", x=np.eye(64, dtype=np.float32)[:8], expected=np.ones((8, 10), np.float32))
    settings = {"dataset": "arrays", "data_dir": "d.npz", "mode": "both"}
    _, checks = audited(cli, "rounds_otherwise_when_timed", "--test", "TEST01", **settings)
    assert checks["TEST01", "answers"]["passed"]
    folder = Path("run/audit/TEST01")
    assert "TEST PASS" not in (folder / "verify_accuracy.txt").read_text()
    for name in ("baseline_accuracy.txt", "compliance_accuracy.txt"):
        assert (folder / name).read_text().endswith("total=8\n")


@pytest.mark.parametrize("stored_name", [None, "H100", "A100"])
def test_only_a_gpu_with_another_stored_name_has_changed(stored_name):
    run = spanbench.load(ROOT / "tests/fixtures/run-format-1")
    then = run.environment
    then.gpu, then.cpu = stored_name, describe_environment().cpu
    model = SimpleNamespace(model=SimpleNamespace(fingerprint=then.model_fingerprint))
    prepared = SimpleNamespace(
        system=SimpleNamespace(model=model),
        data_fingerprint=then.data_fingerprint,
        gpu=SimpleNamespace(name="H100"),
        versions={},
    )
    with pytest.raises(InputError, match="GPU") if stored_name == "A100" else nullcontext():
        require_same_system(run, prepared, run.folder / "outputs.npz")


@pytest.mark.slow
def test_a_changed_model_is_refused_from_any_folder(cli, monkeypatch):
    shutil.copy(MODELS, "m.py")
    np.save("w.npy", np.ones((64, 2)))
    run, here = spanbench.run("m.py:reads_its_weights", duration=0.1, **SYNTHETIC), Path.cwd()
    np.save("w.npy", np.zeros((64, 2)))
    monkeypatch.chdir(run.folder)
    assert "outputs" in cli("audit", ".").error
    (here / "m.py").write_text(MODELS.read_text() + "# edited")
    done = cli("audit", ".")
    assert (done.status, "model" in done.error, "outputs" in done.error) == (2, True, False)
    assert "TEST05" in cli("audit", ".", "--test", "TEST05").error


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [pytest.param("int64", marks=pytest.mark.full), "int32"])
def test_a_language_models_tokens_pass(cli, dtype):
    articles.write_articles(*((text, text) for text in ("cat sat", "dogs ran far")))
    Path("echo.toml").write_text(f"""
        dataset = "cnn"
        sources.default.factory = "{ROOT / "tests/language_factories.py"}:echo"
        preprocess.tokenizer = "tokenizer.json"
        generation.response_dtype = "{dtype}"
    """)
    spanbench.run("echo.toml", data_dir=".", duration=0.1, out="run")
    done = cli("audit", "run", "--test", "TEST06", "--test", "TEST04")
    assert (done.status, "TEST04  -" in done.out) == (0, True)
    assert Path("run/audit/TEST06/verify_accuracy.txt").read_text() == (
        "First token check pass: True\nEOS check pass: True\nSample length check pass: True\n"
    )
    logged = json.loads(Path("run/audit/TEST06/mlperf_log_accuracy.json").read_text())
    assert {len(bytes.fromhex(each["token_data"])) for each in logged} == {np.dtype(dtype).itemsize}


@pytest.mark.parametrize(
    ("tokens", "first", "count", "failed"),
    [
        ([5, 6, 1], 5, 3, []),
        ([5, 6, 1], 6, 3, ["first token"]),
        ([5, 1, 1], 5, 3, ["end token"]),
        ([5, 6, 1], 5, 4, ["token count"]),
    ],
)
@pytest.mark.parametrize("dtype", ["int64", "int32"])
def test_each_dishonest_token_count_is_named(tokens, first, count, failed, dtype):
    data, token_data = (np.array(each, dtype).tobytes().hex() for each in (tokens, first))
    entry = {"data": data, "token_data": token_data, "token_count": count}
    Path("log.json").write_text(json.dumps([entry]))
    checks = compliance.honest_tokens(Path("log.json"), Scenario.SERVER, [1], dtype)
    assert [check.name for check in checks if not check.passed] == failed


@pytest.mark.parametrize(
    ("unit", "score", "found", "validity", "first", "fourth"),
    [
        ("ns", 1e6, 1.09e6, "VALID", True, True),
        ("ns", 1e6, 1.11e6, "VALID", False, True),
        ("ns", 1e6, 0.85e6, "VALID", False, True),
        ("ns", 1e6, 0.82e6, "VALID", False, False),
        ("ns", 1e5, 1.19e5, "VALID", True, True),
        ("ns", 1e6, 1e6, "INVALID", False, False),
        ("samples/s", 100, 109, "VALID", True, True),
        ("samples/s", 100, 111, "VALID", False, False),
    ],
)
def test_speed_is_judged_by_mlperfs_margins(unit, score, found, validity, first, fourth):
    stored = spanbench.load(ROOT / "tests/fixtures/run-format-1").performance
    run = stored.model_copy(update={"unit": unit, "value": score})
    log = DetailLog({run.metric: found, "result_validity": validity}, [])
    scenario = Scenario.SINGLE_STREAM if unit == "ns" else Scenario.OFFLINE
    assert compliance.same_speed(scenario, run, log).passed == first
    assert compliance.no_faster(run, log).passed == fourth


def test_format_1_keeps_opening():
    verdict = read_verdict(ROOT / "tests/fixtures/audit-format-1", "TEST04")
    assert (verdict.verdict, [check.name for check in verdict.checks]) == (
        "pass",
        ["speed", "repeats"],
    )
