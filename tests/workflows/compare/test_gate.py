"""The verdict and the checks for CI, on stored runs whose figures are made up."""

import json
import re
from pathlib import Path

import pytest

import spanbench
from spanbench.report.findings.comparison import statements
from spanbench.report.html.comparison_page import comparison_page
from spanbench.report.terminal.comparison import comparison_markdown
from spanbench.store.result import Setting
from spanbench.workflows.compare.contenders import plan_contenders
from spanbench.workflows.compare.stored_baseline import repeated_settings, with_stored_load
from tests.support import ROOT
from tests.workflows.compare.stored import STEADY, contender, stored_run, times

SLOWER = {"fail_if_slower": "5%"}
TOGETHER = {"comparison": "one session"}
NOISY = [15, 60, 14, 90, 30]


def outcome(old, new, **limits):
    """Compare two made-up runs, each given as the keywords of `stored_run`."""
    runs = [
        stored_run(name, **{"times_ms": STEADY} | each)
        for name, each in (("old", old), ("new", new))
    ]
    try:
        return "passed" if spanbench.compare(*runs, **limits).passed else "failed"
    except spanbench.InputError as problem:
        return f"undecided: {problem}"


def headline(*runs, **limits):
    found = statements(spanbench.compare(*runs, **limits))
    return "\n".join(f"{each.title} ({each.text})" for each in found)


def busy(cores, factor=1, **more):
    return {"times_ms": times(factor), "performance": {"competing_cores": cores}, **more}


@pytest.mark.parametrize(
    ("scenario", "metric"),
    [("SingleStream", "p90 latency"), ("MultiStream", "p99 latency"), ("Server", "p99 latency")],
)
def test_half_the_median_does_not_make_up_for_ten_times_the_tail(scenario, metric):
    steady = stored_run("steady", STEADY, scenario=scenario, qps=9)
    spiky = stored_run("spiky", times(0.5), tails_ms=times(20), scenario=scenario, qps=9)
    comparison = spanbench.compare(steady, spiky, out="out", **SLOWER)
    (pair,), (check,) = comparison.pairs, comparison.checks
    assert (pair.ratio, pair.verdict, comparison.passed) == (pytest.approx(0.5), "slower", False)
    assert (check.figure, check.change) == (metric, pytest.approx(9))
    text = comparison_markdown(comparison)
    assert f"steady is 10.0x as fast as spiky in {metric}" in text
    assert re.search(f"p50 latency.*{metric} disagree", text)
    assert f"| {metric} | 20.0 ms | 200 ms |" in text
    assert "Regression" in comparison_page(Path("out")).sections[0].blocks[0].title


def test_the_fastest_of_several_is_chosen_by_the_scenarios_metric():
    runs = [stored_run("slow", times(2)), stored_run("steady", STEADY)]
    runs.append(stored_run("spiky", times(0.5), tails_ms=times(20)))
    assert "steady is the fastest" in headline(*runs)


def test_a_better_median_does_not_win_while_the_tail_leans_the_other_way():
    runs = stored_run("old", STEADY), stored_run("new", times(0.5), tails_ms=NOISY)
    assert spanbench.compare(*runs).pairs[0].verdict == "inconclusive"
    assert "as fast" not in headline(*runs)
    assert re.search("p90 latency is not ruled out", headline(*runs, **SLOWER))


def test_a_worse_median_is_a_regression_even_with_a_better_tail():
    assert outcome({}, {"times_ms": times(1.2), "tails_ms": times(1.3)}, **SLOWER) == "failed"


def tokens(per_second, first_ms=1):
    figures = {"first_token_ns": {"p99": first_ms * 10**6}, "per_output_token_ns": {"p99": 10**6}}
    return {"tokens": {"per_second": per_second, **figures}}


@pytest.mark.parametrize(
    ("scenario", "new", "metric"),
    [
        ("Offline", tokens(50), "time per token"),
        ("SingleStream", tokens(50), "time per token"),
        ("Server", tokens(100, first_ms=2), "p99 time to first token"),
    ],
)
def test_a_model_cannot_win_by_giving_shorter_answers(scenario, new, metric):
    old = stored_run("old", STEADY, performance=tokens(100), scenario=scenario, qps=9)
    new = stored_run("new", times(0.5), performance=new, scenario=scenario, qps=9)
    comparison = spanbench.compare(old, new, **SLOWER)
    (check,) = comparison.checks
    assert (check.outcome, check.figure, check.change) == ("failed", metric, pytest.approx(1))
    assert comparison.pairs[0].verdict != "faster"


def both(name, old, new, **shared):
    return {name: old, **shared}, {name: new, **shared}


OTHER_BYTES = {"environment": {"data_fingerprint": "other"}}


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (*both("samples_per_query", 32, 8, scenario="MultiStream"), "32 against 8"),
        (*both("samples_per_query", 32, 8, scenario="MultiStream", **TOGETHER), "32 against 8"),
        (*both("qps", 40, 90, scenario="Server"), "40 against 90"),
        (*both("inputs", ["x:128:int64"], ["x:16:int64"], dataset="synthetic"), "x:16:"),
        (*both("inputs", ["n:scalar:int64:=9"], ["n:scalar:int64:=5"], dataset="synthetic"), "=5"),
        (*both("generation", {"max_new_tokens": 128}, {"max_new_tokens": 8}), "max_new_tokens"),
        (*both("loadgen.performance_sample_count_override", 8, 4), "8 against 4"),
        (*both("loadgen.performance_issue_same", False, True), "issue_same"),
        ({}, {"dataset": "synthetic"}, "digits against synthetic"),
        ({}, OTHER_BYTES, "samples"),
    ],
)
@pytest.mark.parametrize("flag", ["fail_if_slower", "fail_if_more_memory"])
def test_runs_that_did_different_work_are_not_gated(old, new, said, flag):
    assert re.match(f"undecided.*different work.*{said}", outcome(old, new, **{flag: "5%"}))


def test_stored_runs_that_did_different_work_have_no_winner():
    old = stored_run("old", STEADY, scenario="MultiStream", samples_per_query=32)
    new = stored_run("new", times(0.5), scenario="MultiStream", samples_per_query=8)
    assert re.match("No verdict.*32 against 8", headline(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"backend": "jax", "threads": 1, "dtype": "float16", "max_batch_size": 4}),
        both("qps", 40, 90, scenario="Offline"),
        ({}, {"inputs": ["renamed:64:float16"], **OTHER_BYTES}),
        both("inputs", ["x:3x9x9:float32"], ["x:9x9x3:float32"], dataset="synthetic"),
        # A run that scores all its data takes the fingerprint of more than the timed samples.
        ({"count": 5000}, {"count": 5000, "mode": "performance", **OTHER_BYTES}),
    ],
)
def test_another_way_to_do_the_same_work_is_gated(old, new):
    assert outcome(old, new | {"times_ms": times(2)}, **SLOWER) == "failed"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (busy(0.5, **TOGETHER), busy(0.5, 1.2, **TOGETHER), "failed"),
        (busy(1.9, **TOGETHER), busy(1.9, 1.2, **TOGETHER), "failed"),
        (busy(0.5, **TOGETHER), busy(0.5, **TOGETHER), "passed"),
        (busy(0.5), busy(0.5, 1.2), "failed"),
        ({}, busy(0.5, 3), "failed"),
        ({}, busy(0.5), "passed"),
        # Losing one core of two explains up to twice the time.
        ({}, busy(1, 1.8), "undecided"),
        (busy(1), {}, "undecided"),
        (busy(1.9), busy(1.9, 2), "undecided"),
        (busy(1.6, threads=1, **TOGETHER), busy(1.6, 4.5, threads=2, **TOGETHER), "undecided"),
        (busy(0.5), busy(0.5) | {"times_ms": [8, 16, 9, 15, 12]}, "undecided"),
        (busy(0.5), busy(0.5) | {"times_ms": [12, 14, 12.5, 16, 13]}, "undecided"),
        ({}, {"times_ms": [12, 14, 12.5, 16, 13]}, "failed"),
        ({}, busy(1, tails_ms=times(3)), "undecided"),
    ],
)
def test_a_busy_machine_gets_only_the_verdicts_that_it_supports(old, new, expected):
    assert outcome(old, new, **SLOWER).startswith(expected)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"top1": 95}, {"top1": 75}, "failed"),
        ({"top1": 95}, {"top1": 94.05}, "passed"),
        ({"top1": 50}, {"top1": 49.4}, "failed"),
        ({"top1": 75}, {"top1": 95}, "passed"),
        ({"wer": 5}, {"wer": 6}, "failed"),
        ({"wer": 6}, {"wer": 5}, "passed"),
        ({"wer": 0}, {"wer": 1}, "failed"),
        ({"rms_error": 0.1}, {"rms_error": 0.2}, "failed"),
        ({"rms_error": 1e-7}, {"rms_error": 4e-7}, "passed"),
        ({"f1": 90, "exact_match": 80}, {"f1": 91, "exact_match": 70}, "failed"),
        ({"rouge1": 40, "gen_len": 900}, {"rouge1": 40, "gen_len": 700}, "passed"),
        ({"top1": 95}, {"f1": 95}, "undecided"),
        ({"top1": 95}, None, "undecided"),
        (None, {"top1": 95}, "undecided"),
    ],
)
def test_accuracy_is_gated_on_every_metric_in_its_own_direction(old, new, expected):
    found = outcome({"scores": old}, {"scores": new}, fail_if_less_accurate="1%")
    assert found.startswith(expected)


def test_scores_on_other_data_are_not_gated():
    scored = {"scores": {"top1": 95}}
    assert "different data" in outcome(scored, scored | OTHER_BYTES, fail_if_less_accurate="1%")


def memory(megabytes, queries=64):
    used = {"peak_memory_bytes": megabytes * 10**6, "queries": queries, "samples": queries}
    return {"performance": used}


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (memory(600), "failed"),
        (memory(120), "passed"),
        (memory(121), "failed"),
        (memory(0), "undecided"),
        (memory(200, queries=200_000), "undecided"),
    ],
)
def test_memory_is_gated_unless_loadgens_queries_explain_it(new, expected):
    assert outcome(memory(100), new, fail_if_more_memory="20%").startswith(expected)


def test_worse_accuracy_and_memory_are_in_the_headline_without_a_gate():
    old = stored_run("old", STEADY, scores={"top1": 95}, **memory(100))
    new = stored_run("new", STEADY, scores={"top1": 75}, **memory(600))
    assert re.search(r"75\.00%.*95\.00%.*\n.*600 MB.*6\.00x.*100 MB", headline(old, new))
    assert spanbench.compare(old, new).passed
    assert not re.search("Accuracy|Memory", headline(old, old))


def test_a_comparison_saved_without_figures_says_what_it_lacks():
    comparison = spanbench.compare(ROOT / "tests/fixtures/comparison-format-1", fail_if_slower=9999)
    assert "only the p50 latency" in comparison_markdown(comparison)


@pytest.mark.slow
def test_a_failed_check_outranks_an_undecided_one_in_the_exit_status(cli):
    runs = stored_run("old", STEADY, **memory(100)), stored_run("new", STEADY, **memory(600))
    flags = ["--fail-if-less-accurate", "1%"]
    undecided = cli("compare", *runs, *flags)
    assert (undecided.status, "--mode both" in undecided.error) == (2, True)
    failed = cli("compare", *runs, *flags, "--fail-if-more-memory", "20%", "--json")
    checks = json.loads(failed.out)["checks"]
    assert (failed.status, [each["outcome"] for each in checks]) == (3, ["undecided", "failed"])


def test_a_new_model_gets_the_stored_load_but_not_the_old_models_weights_or_trust():
    load = {"loadgen.server_target_qps": 40, "loadgen.server_target_latency_ns": 7_000_000}
    load["loadgen.server_coalesce_queries"] = False
    folder = stored_run("old", STEADY, "calibration", scenario="Server", qps=40, **load)
    run = spanbench.load(folder)
    for name, value in {"options": {"weights": "old.pt"}, "trust_code": True, "workers": 2}.items():
        run.config[name] = Setting(value=value, source="flag")
    given = repeated_settings(run, {"threads": 1}, ())
    (plan,) = plan_contenders(["digits-mlp"], ["numpy"], [], given, {"old": run}).values()
    settings, values = plan.settings, with_stored_load(plan, run).loadgen.values
    assert (settings.options, settings.trust_code) == ({}, False)
    assert (settings.workers, settings.threads, settings.count) == (2, 1, 8)
    assert (values["server_target_qps"], values["server_target_latency_ns"]) == (40, 7_000_000)
    assert values["server_coalesce_queries"] is False


@pytest.mark.full
def test_a_model_is_run_with_a_stored_runs_settings():
    settings = {"scenario": "MultiStream", "samples_per_query": 3, "duration": 0.1}
    old = spanbench.run(contender("instant_and_wrong"), inputs="x:64:float32", **settings)
    comparison = spanbench.compare(old, contender("quick"), rounds=1)
    new = spanbench.load(comparison.folder / comparison.contenders[1].folder)
    assert {name: new.config[name].value for name in settings} == settings
    assert (comparison.baseline, comparison.pairs[0].different_work) == (old.folder.name, [])
