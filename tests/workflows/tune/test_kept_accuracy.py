import json
from pathlib import Path

import numpy as np
import pytest

from spanbench.analysis.tuning.kept_accuracy import kept_accuracy, paired_interval
from spanbench.store.outputs import BatchRow, SavedOutputs, write_outputs
from spanbench.store.tuning import Scores

RANDOM = np.random.default_rng(0).normal(size=(100, 10)).astype(np.float32)


def answered(name, logged=RANDOM, outputs=None, metrics=None, by_item=None, in_batches=()):
    """A run folder with an accuracy pass. `outputs` has an array for each output."""
    (folder := Path(name, "accuracy")).mkdir(parents=True)
    log = [{"qsl_idx": n, "data": each.tobytes().hex()} for n, each in enumerate(logged)]
    (folder / "mlperf_log_accuracy.json").write_text(json.dumps(log))
    scores = Scores(samples=len(logged), metrics=metrics or {}, by_item=by_item or {})
    (folder / "scores.json").write_text(scores.model_dump_json())
    alone = {n: [each[n : n + 1] for each in outputs or [logged]] for n in range(4)}
    write_outputs(Path(name, "outputs.npz"), SavedOutputs(alone, dict(in_batches)))
    return Path(name)


def kept(baseline, candidate):
    return kept_accuracy(answered("a", **baseline), answered("b", **candidate), 0.99, False)


def test_the_paired_interval_is_the_published_one():
    # Fagerland, Lydersen and Laake (2014) give -0.508 to -0.013 for 1 gain and 7 losses in 21.
    changes = np.array([100] + [-100] * 7 + [0] * 13)
    assert paired_interval(changes) == pytest.approx((-50.8, -1.3), abs=0.05)


@pytest.mark.parametrize(("right", "met"), [(99, True), (98, False)])
def test_accuracy_is_relative_to_the_baseline(right, met):
    def top1(count):
        items = [100.0] * count + [0.0] * (200 - count)
        return {"metrics": {"top1": count / 2}, "by_item": {"top1": items}}

    found = kept(top1(100), top1(right))

    assert (found.kept, found.met) == (pytest.approx(right / 100), met)
    assert found.low < 0.97 < found.kept < found.high


@pytest.mark.parametrize(
    ("before", "after", "metric", "share"),
    [
        ({"exact_match": 80, "f1": 90}, {"exact_match": 40, "f1": 81}, "f1", 0.9),
        ({"wer": 5, "word_accuracy": 95}, {"wer": 24, "word_accuracy": 76}, "word_accuracy", 0.8),
        (
            {"rouge1": 40, "rouge2": 20, "rougeL": 30, "gen_len": 9},
            {"rouge1": 40, "rouge2": 10, "rougeL": 30, "gen_len": 1},
            "rouge2",
            0.5,
        ),
        ({"loss": 2}, {"loss": 4}, "loss", 0.5),
    ],
)
def test_the_metric_is_mlperfs_and_an_error_is_better_when_lower(before, after, metric, share):
    found = kept({"metrics": before}, {"metrics": after})
    assert (found.metric, found.kept, found.met) == (metric, pytest.approx(share), False)


@pytest.mark.parametrize(
    "metrics",
    [{"top1": 0}, {"max_abs_error": 1e-7, "rms_error": 1e-8}, {"log_likelihood": -2, "count": 100}],
)
def test_a_score_of_nothing_or_a_rounding_error_falls_back_to_agreement(metrics):
    found = kept({"metrics": metrics}, {"metrics": metrics, "logged": -RANDOM})
    assert (found.metric, found.kept) == ("agreement", 0)


@pytest.mark.parametrize(
    ("theirs", "ours", "share"),
    [
        pytest.param(RANDOM, RANDOM * np.float32(1.001), 1, id="rounding"),
        pytest.param(RANDOM, RANDOM.astype(np.float16), 1, id="half precision"),
        pytest.param(RANDOM, RANDOM * 2, 0, id="same ranks, other values"),
        pytest.param(RANDOM + 1000, RANDOM * 0 + 1000, 0, id="a constant near every answer"),
        pytest.param(RANDOM, RANDOM * np.nan, 0, id="NaN"),
        pytest.param(RANDOM, RANDOM[:, :5].copy(), 0, id="another shape"),
        pytest.param(
            np.arange(0, 1000, 10, dtype=np.float32)[:, None],
            np.arange(1, 1001, 10, dtype=np.float32)[:, None],
            0,
            id="neighbouring classes",
        ),
    ],
)
def test_raw_outputs_agree_only_if_they_are_close(theirs, ours, share):
    assert kept({"logged": theirs}, {"logged": ours}).kept == share


def test_a_close_output_with_another_best_class_does_not_agree():
    theirs = RANDOM.copy()
    theirs[:5, :2] = 5, 4.99
    ours = theirs.copy()
    ours[:5, :2] = 4.99, 5
    assert kept({"logged": theirs}, {"logged": ours}).kept == 0.95


def test_full_agreement_on_few_samples_leaves_doubt():
    # With no failure in n, the exact lower bound is 0.025 to the power of 1/n.
    assert kept({}, {}).low == pytest.approx(0.025 ** (1 / 100))


@pytest.mark.parametrize("baseline_differs_too", [False, True])
def test_a_second_output_that_is_wrong_only_in_batches_fails_the_check(baseline_differs_too):
    plain = {"outputs": [RANDOM, RANDOM]}
    mixed = plain | {"in_batches": {BatchRow(64, 0, 0): [RANDOM[:1], RANDOM[1:2]]}}
    assert kept(mixed if baseline_differs_too else plain, mixed).met == baseline_differs_too


def test_a_wrong_second_output_fails_the_check():
    found = kept({"outputs": [RANDOM, RANDOM]}, {"outputs": [RANDOM, RANDOM + 1]})
    assert (found.kept, found.met) == (1, False)
    assert "output 2" in found.why
