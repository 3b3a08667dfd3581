"""Token figures, against a mock whose delays are known."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.serving.mock import mock_server, prompt_words
from tests.serving.scored import received_in_scored_pass, run
from tests.serving.servers import SMOLLM

pytestmark = pytest.mark.slow


def within_2_percent_or_1_ms(expected_ms):
    return pytest.approx(expected_ms * 1e6, rel=0.02, abs=1e6)


@pytest.mark.full
@pytest.mark.alone
@pytest.mark.parametrize("streams", [1, 256])
def test_token_times_are_the_servers_delays(cli, streams):
    first_token_ms, per_token_ms, tokens = 200, 50, 12
    with mock_server(first_token_ms=first_token_ms, per_token_ms=per_token_ms) as mock:
        flags = f"--concurrency {streams} --output-tokens {tokens} --duration 2"
        done, result = run(cli, mock.openai, flags)
        received = received_in_scored_pass(mock)
    performance = result["performance"]
    figures = performance["tokens"]
    assert (done.status, performance["errors"]) == (0, {}), done.out
    assert max(entry["in_flight"] for entry in received) == streams
    assert performance["samples"] == len(received)
    assert figures["first_token_ns"]["p50"] == within_2_percent_or_1_ms(first_token_ms), done.out
    for name in ("per_output_token_ns", "chunk_gap_ns"):
        assert figures[name]["p50"] == within_2_percent_or_1_ms(per_token_ms), done.out
    busy_s = max(e["sent"][-1] for e in received) - min(e["received"] for e in received)
    assert figures["per_second"] == pytest.approx(tokens * len(received) / busy_s, rel=0.02)
    assert (figures["counted_by"], figures["mean_output"]) == ("server", tokens)
    assert not performance["client"]["was_the_limit"]


@pytest.mark.parametrize(
    ("flags", "counted_by", "count"),
    [
        pytest.param("", "chunks", 4, marks=pytest.mark.full),
        (f"--tokenizer {SMOLLM} --option api=completions", "tokenizer", 13),
    ],
)
def test_a_server_with_no_usage_no_done_and_no_ignore_eos(cli, flags, counted_by, count):
    quirks = {"usage": False, "done": False, "reject_ignore_eos": True, "tokens_per_chunk": 4}
    with mock_server(first_token_ms=5, per_token_ms=10, **quirks) as mock:
        flags += " --concurrency 4 --output-tokens 13 --duration 0.5"
        done, result = run(cli, mock.openai, flags)
    figures = result["performance"]["tokens"]
    assert (done.status, result["performance"]["errors"]) == (0, {})
    assert (figures["counted_by"], figures["mean_output"]) == (counted_by, count)
    assert figures["per_output_token_ns"]["p50"] == pytest.approx(120e6 / (count - 1), rel=0.3)
    assert "ignore_eos" in done.err


@pytest.mark.full
def test_a_first_chunk_of_many_tokens_does_not_get_a_slow_server_within_its_bound(cli):
    """To LoadGen, 15 tokens follow the first in 80 ms. Really 4 do."""
    with mock_server(per_token_ms=20, first_chunk_tokens=12) as mock:
        flags = "--scenario Server --qps 150 --duration 1 --max-tpot-ms 15 --max-ttft-ms 5000"
        done, result = run(cli, mock.openai, f"{flags} --output-tokens 16 --tokenizer {SMOLLM}")
    performance = result["performance"]
    assert performance["tokens"]["per_output_token_ns"]["p50"] == pytest.approx(20e6, rel=0.1)
    assert (done.status, performance["failed_rules"]) == (3, ["token_bound"])


def test_a_slow_server_delays_no_arrival_and_its_queue_is_in_the_figures(cli):
    """The server takes 160 requests a second, and 400 arrive."""
    with mock_server(first_token_ms=100, slots=16, prefix_cache=True) as mock:
        flags = "--scenario Server --qps 400 --duration 1 --max-ttft-ms 600 --output-tokens 2"
        done, result = run(cli, mock.openai, flags)
        received = received_in_scored_pass(mock)
    performance = result["performance"]
    assert (done.status, performance["errors"]) == (3, {})
    assert "token_bound" in performance["failed_rules"]
    assert re.search(r"600 ms to the first token, [\d.]+ m?s a token", " ".join(done.out.split()))
    # About 60% of the requests are still there when the last one arrives.
    assert max(entry["in_flight"] for entry in received) > 0.3 * len(received)
    waits_s = np.array([entry["sent"][0] - entry["received"] for entry in received])
    first_token_s = performance["tokens"]["first_token_ns"]["p90"] / 1e9
    assert first_token_s == pytest.approx(np.quantile(waits_s, 0.9), rel=0.15)
    good_share = performance["goodput_per_second"] / performance["samples_per_second"]
    assert good_share == pytest.approx(np.mean(waits_s <= 0.6), abs=0.1)

    prompts = Counter(tuple(prompt_words(entry["body"])) for entry in received)
    assert max(prompts.values()) == 1
    assert performance["tokens"]["mean_cached"] < 2
    assert not any("traceparent" in entry["headers"] for entry in received)
    gauges = pq.read_table("run/performance/server_metrics.parquet").to_pylist()
    assert max(row["value"] for row in gauges if "num_requests_waiting" in row["name"]) > 50
    assert "num_requests_waiting" in Path("run/report.html").read_text()


@pytest.mark.full
def test_the_audit_does_not_compare_the_answers_to_prompts_that_were_made_unique(cli):
    with mock_server(first_token_ms=2) as mock:
        run(cli, mock.openai, "--duration 0.2 --output-tokens 2")
        done = cli("audit", "run")
    assert done.status == 0, done.out + done.err
    assert all(words in done.out for words in ("reuse_prompts=true", "answers with text"))
