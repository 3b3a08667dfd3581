"""The figures that come from the table of requests, on times that are written out here."""

import numpy as np
import pytest

import spanbench
from spanbench.harness.protocol.requests import ClientLog
from spanbench.harness.rules.request_figures import Bounds, Successes

MS = 1_000_000


def requests(*rows):
    """Each row is the ms of the issue, first token and end, then the tokens and the failure."""
    issued, first, end, tokens, failure = np.array(rows).T
    unknown = np.full(len(rows), -1)
    return Successes(
        {
            "issued_ns": issued * MS,
            "first_token_ns": first * MS,
            "last_token_ns": np.where(first, end, 0) * MS,
            "end_ns": end * MS,
            "output_tokens": tokens,
            "later_tokens": np.where(first == end, 0, tokens - 1),
            "failure": failure,
            "input_tokens": unknown,
            "cached_tokens": unknown,
            "reads": np.where(first == end, 1, tokens),
            "counter": -unknown,
        }
    )


def test_a_failure_is_in_no_figure_but_the_duration():
    found = requests((100, 150, 190, 5, 0), (0, 1, 2, 2, 1))
    tokens = found.tokens(2.0, None, timed=True)
    assert (tokens.first_token_ns["min"], tokens.per_output_token_ns["min"]) == (50 * MS, 10 * MS)
    assert (tokens.per_second, tokens.mean_cached, found.duration_s) == (10, None, 0.19)


def test_an_answer_that_is_empty_or_in_one_piece_gives_no_time_of_zero():
    found = requests((0, 0, 30, 0, 0), (0, 90, 90, 9, 0))
    tokens = found.tokens(1.0, None, timed=True)
    assert (tokens.first_token_ns["min"], tokens.per_output_token_ns) == (90 * MS, None)
    notes = " ".join(found.notes_on_streams(9, False))
    assert all(words in notes for words in ("were empty", "in one piece", "not 9"))


@pytest.mark.parametrize(("bound_ms", "share"), [(9, 0), (10, 1)])
def test_an_answer_in_one_piece_does_not_pass_the_bound_per_token_for_free(bound_ms, share):
    assert requests((0, 90, 90, 9, 0)).share_within(Bounds(per_token_ns=bound_ms * MS)) == share


def test_a_few_answers_in_one_piece_were_just_quick():
    found = requests((0, 90, 90, 9, 0), (0, 82, 90, 9, 0), (0, 82, 90, 9, 0))
    assert found.share_within(Bounds(per_token_ns=2 * MS)) == 1


def test_goodput_needs_every_bound_and_each_broken_one_is_named():
    found = requests((0, 10, 50, 5, 0), (0, 80, 120, 5, 0), (0, 10, 170, 5, 0), (0, 10, 990, 99, 0))
    bounds = Bounds(latency_ns=500 * MS, first_token_ns=50 * MS, per_token_ns=20 * MS)
    assert found.share_within(bounds) == 0.25
    assert [reason.text[:6] for reason in found.broken_bounds(bounds, "--qps")] == ["1 of 4"] * 3
    assert found.share_within(Bounds()) == 1


@pytest.mark.parametrize(
    ("cpu_ms", "lag_ms", "late_ms", "is_serial", "expected"),
    [
        (600, 5, 0, False, False),
        (600, 0, 0, True, True),
        (950, 0, 0, False, True),
        (100, 20, 0, False, True),
        (100, 0, 20, False, True),
    ],
)
def test_the_client_is_the_limit_if_it_is_saturated_or_late(
    cpu_ms, lag_ms, late_ms, is_serial, expected
):
    log = ClientLog((), cpu_ms * MS, {"p90": lag_ms * MS}, None, ())
    client = requests((0, 100, 900, 9, 0)).client(log, 1.0, is_serial, late_ms * MS)
    assert client.was_the_limit is expected


@pytest.mark.slow
def test_concurrent_keeps_exactly_its_users_in_flight_in_process(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\ndef load():\n    return lambda x: time.sleep(0.005) or x\n"
    )
    run = spanbench.run(
        "slow.py:load",
        inputs="x:1:float32",
        concurrency=6,
        max_batch_size=2,
        duration=0.3,
        max_latency_ms=10,
    )
    times = run.latencies()
    started = np.sort(times["issued_ns"])
    in_flight = (
        np.arange(len(started)) + 1 - np.sort(times["end_ns"]).searchsorted(started, "right")
    )
    assert in_flight.max() == 6
    # Three batches of 5 ms are ahead of, or hold, each request.
    assert run.performance.latency_ns["p50"] >= 15 * MS
    assert run.performance.samples_per_second <= 400
    assert run.performance.failed_rules == ["latency_bound"]
    assert run.performance.departures == ["Concurrent is not an MLPerf scenario"]
