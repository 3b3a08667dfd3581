import math
from pathlib import Path

import pytest

import spanbench
from spanbench.analysis.tuning import standings
from spanbench.analysis.tuning.metric import estimated_peak_ns
from spanbench.report.findings import tuning as words
from spanbench.store.comparison import FigureRatio, Pair
from spanbench.store.tuning import KeptAccuracy, Speedup, Tried, Tuning, load_tuning, write_tuning
from spanbench.workflows.report import write_report
from spanbench.workflows.tune.confirmation import why_not_a_win
from tests.browser import NARROW, WIDE
from tests.support import ROOT

FIXTURE = ROOT / "tests/fixtures/tuning-format-1"


def tried(name, time_ms, kept=None, margin=0.005, **settings):
    accuracy = kept and KeptAccuracy(
        metric="top1",
        value=80 * kept,
        baseline_value=80,
        samples=200,
        kept=kept,
        low=kept - margin,
        high=kept + margin,
        met=kept >= 0.99,
    )
    settings = {"backend": "b"} | settings
    return Tried(name=name, settings=settings, first_ns=time_ms * 1e6, accuracy=accuracy)


def search(*candidates, **fields):
    return Tuning(
        model_name="m",
        scenario="Offline",
        min_accuracy=0.99,
        budget_s=60,
        settings={},
        fingerprints={},
        status="ok",
        metric="time per sample",
        candidates=[tried("base", 10, 1, backend="a"), *candidates],
        **fields,
    )


def names(candidates):
    return [each.name for each in candidates]


def test_a_build_that_lost_accuracy_is_out_with_any_threads():
    tuning = search(
        tried("lossy", 2, 0.9, quantize="int8-static", threads="2"),
        tried("lossy, 1 thread", 1, quantize="int8-static", threads="1"),
        tried("plain", 5, threads="2"),
    )
    assert names(standings.challengers(tuning)) == ["plain"]


def test_dynamic_int8_that_fails_in_batches_may_still_pass_alone():
    dynamic = {"quantize": "int8-dynamic"}
    tuning = search(
        tried("32", 2, 0.9, max_batch_size="32", **dynamic),
        tried("8", 2, max_batch_size="8", **dynamic),
        tried("1", 3, max_batch_size="1", **dynamic),
    )
    assert names(standings.challengers(tuning)) == ["1"]
    assert standings.entrants(tuning) == []


@pytest.mark.parametrize(
    ("time_ms", "kept", "has_gain"),
    [(5, 1, True), (20, 1, False), (5, 0.9, False), (5, None, False)],
)
def test_only_a_faster_candidate_that_passed_is_worth_a_larger_budget(time_ms, kept, has_gain):
    assert standings.has_unconfirmed_gain(search(tried("other", time_ms, kept))) == has_gain


def test_only_close_candidates_race_and_a_stall_in_one_trial_is_forgiven():
    stalled = tried("stalled", 9, threads="3")
    stalled.first_median_ns = 1e6
    others = tried("best", 2, 1, threads="1"), tried("near", 2.2, threads="2")
    tuning = search(*others, stalled, tried("far", 4, threads="4"))
    assert names(standings.entrants(tuning)) == ["best", "near", "stalled"]


@pytest.mark.parametrize(
    ("other", "skipped"),
    [
        (tried("much slower", 4, max_batch_size="8", threads="1"), [1, 8]),
        (tried("much slower", 4, max_batch_size="64", threads="1"), [64, 128]),
        (tried("inside the noise", 2.2, max_batch_size="8", threads="1"), []),
        (tried("slowed by its threads", 4, max_batch_size="8", threads="2"), []),
    ],
)
def test_no_batch_is_tried_beyond_one_that_did_clearly_worse(other, skipped):
    leader = tried("leader", 2, max_batch_size="32", threads="1")
    steps = {n: leader.settings | {"max_batch_size": str(n)} for n in (1, 8, 16, 32, 64, 128)}
    tuning = search(leader, other)
    found = [n for n in steps if standings.is_past_a_worse_batch(tuning, leader, steps[n])]
    assert found == skipped


def test_builds_that_began_close_to_the_best_are_tried_with_its_batch():
    small, large = {"max_batch_size": "32"}, {"max_batch_size": "256"}
    tuning = search(
        tried("plain", 3, 1, **small),
        tried("close", 3.5, 1, quantize="int8-static", **small),
        tried("lossy", 3, 0.9, dtype="bfloat16", **small),
        tried("plain, 256", 1, **large),
    )
    tuning.candidates[0].settings |= small
    assert standings.rivals_at_the_best_load(tuning) == [
        {"backend": "b", "quantize": "int8-static"} | large
    ]


@pytest.mark.parametrize(
    ("winner", "samples", "is_held_back"),
    [("256", 328, True), ("256", 512, False), ("128", 328, False)],
)
def test_a_batch_that_few_samples_held_back_is_pointed_out(winner, samples, is_held_back):
    sizes = [tried(size, 2, 1, max_batch_size=size) for size in ("128", "256")]
    tuning = search(*sizes, finalist=winner, accuracy_samples=samples, available_samples=samples)
    assert ("A batch above 256 may be faster" in " ".join(words.warnings(tuning))) == is_held_back


def test_the_likely_loser_is_the_change_that_slowed_its_own_backend_most():
    tuning = search(
        tried("plain", 5),
        tried("dynamic", 40, quantize="int8-dynamic"),
        tried("half", 7, dtype="bfloat16"),
        tried("slow backend", 90, backend="c"),
    )
    assert names(standings.likely_loser(tuning)) == ["plain", "dynamic"]


@pytest.mark.parametrize(
    ("ratio", "high", "verdict", "overall", "why"),
    [
        (0.5, 0.6, "faster", "faster", None),
        (0.9, 1.1, "inconclusive", "faster", "within the noise"),
        (0.9, 0.95, "inconclusive", "inconclusive", "other processes"),
        (0.99, 0.995, "faster", "faster", "under 2%"),
        (0.5, 0.6, "faster", "inconclusive", "is worse"),
    ],
)
def test_only_the_scenarios_own_metric_can_win(ratio, high, verdict, overall, why):
    interval = {"ratio": ratio, "low": ratio**2 / high, "high": high}
    pair = Pair(baseline="a", candidate="b", verdict=overall, **interval)
    found = why_not_a_win(pair, FigureRatio(name="p90 latency", verdict=verdict, **interval))
    assert why in found if why else found is None


@pytest.mark.parametrize(("margin", "doubt"), [(0.005, None), (0.03, "tell 99% from 97%")])
def test_too_few_samples_are_pointed_out(margin, doubt):
    tuning = search(tried("int8", 2, 1, margin, quantize="int8-static"), finalist="int8")
    warnings = " ".join(words.warnings(tuning))
    assert doubt in warnings if doubt else not warnings


def test_a_share_just_under_the_minimum_is_not_rounded_up_to_it():
    assert words.kept_text(tried("", 1, 0.98996).accuracy) == "98.9%"


def test_a_stored_search_of_format_1_opens():
    tuning = load_tuning(FIXTURE)
    assert tuning.winner.settings["quantize"] == "int8-static"
    assert words.statements(tuning)[0].title.endswith("times as fast as pytorch")


@pytest.mark.slow
@pytest.mark.parametrize("width", [WIDE, NARROW])
def test_the_page_draws_every_timed_candidate_and_keeps_text_as_text(open_page, width):
    name = "<script>alert(1)</script>"
    failed = Tried(name="broken", settings={"backend": "d"}, status="failed", error="<b>no</b>")
    winner = tried(name, 2, 0.995, quantize="int8-static")
    winner.final_ns = [2e6] * 3
    others = tried("lossy", 1, 0.8, dtype="bfloat16"), tried("slow", 40, backend="c"), failed
    speedup = Speedup(ratio=5, low=4, high=6, rounds=3)
    write_tuning(Path(), search(winner, *others, finalist=name, speedup=speedup))

    page = open_page(write_report([Path()]), width=width)

    drawn = {each["name"]: (each["x"], each["y"]) for each in page.traces("Accuracy against speed")}
    assert drawn["winner"] == ([5], [99.5])
    assert drawn["loses accuracy"][0] == [10]
    assert drawn["not checked"][1][0] < drawn["loses accuracy"][1][0] < 96
    assert "under 96" in page.text
    assert drawn["not checked"][0] == [0.25]
    assert f"{name} is 5.00 times as fast as base" in page.text
    assert "<b>no</b>" in page.text
    assert not page.scrolls_sideways
    assert page.clipped_labels() == []


@pytest.mark.parametrize(
    ("time_ms", "kept", "is_hopeless"), [(5, 1, False), (9, 1, True), (2, 0.9, True)]
)
def test_a_change_that_did_harm_alone_is_not_combined_with_another(time_ms, kept, is_hopeless):
    tuning = search(tried("plain", 5), tried("half", time_ms, kept, dtype="bfloat16"))
    both = {"backend": "b", "dtype": "bfloat16", "option.compile": "true"}
    assert standings.is_hopeless(tuning, both) == is_hopeless
    assert not standings.is_hopeless(tuning, {"backend": "b", "option.compile": "true"})


@pytest.mark.slow
def test_with_no_bound_on_the_whole_query_the_estimated_peak_is_the_full_rate():
    trial = spanbench.run("digits-mlp", backend="numpy", scenario="Offline", duration=0.1)
    full_rate = trial.performance.samples_per_second
    assert estimated_peak_ns(trial, math.inf) == pytest.approx(1e9 / full_rate)
