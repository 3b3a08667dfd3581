"""A server that fails: each failure is counted by its cause, and none passes for an answer."""

from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.serving.mock import mock_server
from tests.serving.scored import received_in_scored_pass, run
from tests.tracer.export.receivers import free_ports

pytestmark = pytest.mark.slow

KEY = "sk-made-up-for-this-test"
CAUSES = {
    "429": "http_429",
    "500": "http_500",
    "stream_error": "stream_error",
    "cut": "cut_short",
    "ended_early": "cut_short",
    "stall": "stall",
}


def places_with_the_key(done):
    texts = {"stdout": done.out, "stderr": done.err}
    for path in filter(Path.is_file, Path().rglob("*")):
        is_table = path.suffix == ".parquet"
        texts[path] = repr(pq.read_table(path).to_pydict() if is_table else path.read_bytes())
    return [place for place, text in texts.items() if KEY in text]


@pytest.mark.parametrize("api", ["openai", pytest.param("kserve", marks=pytest.mark.full)])
def test_each_fault_is_counted_by_its_cause_and_is_in_no_other_figure(cli, monkeypatch, api):
    causes = CAUSES | ({"stream_error": "bad_response"} if api == "kserve" else {})
    monkeypatch.setenv("OPENAI_API_KEY" if api == "openai" else "SPANBENCH_API_KEY", KEY)
    faults = {"fault": ",".join(causes), "fault_every": 5}
    with (
        mock_server(first_token_ms=20, per_token_ms=10, api_key=KEY, **faults) as mock,
        mock_server() as proxy,
    ):
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.address)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        Path("user.conf").write_text("*.*.min_query_count = 80")
        flags = "--concurrency 8 --duration 0.2 --timeout 1 --user-conf user.conf"
        flags += " --output-tokens 3" * (api == "openai")
        done, result = run(cli, getattr(mock, api), flags)
        received = received_in_scored_pass(mock)
        assert proxy.requests() == []

    performance = result["performance"]
    assert (done.status, result["status"]) == (3, "invalid")
    assert performance["failed_rules"] == ["failed_requests"]
    assert performance["errors"] == Counter(causes[e["fault"]] for e in received if e["fault"])
    assert performance["errors"].keys() == set(causes.values())
    assert performance["samples"] == sum(not entry["fault"] for entry in received)
    assert performance["latency_ns"]["min"] >= (40e6 if api == "openai" else 20e6)
    assert all(cause in done.out for cause in causes.values())
    summary = Path("run/performance/mlperf_log_summary.txt").read_text()
    assert f"INVALID, because {sum(performance['errors'].values())} of" in summary.splitlines()[0]
    assert places_with_the_key(done) == []


def test_a_server_that_goes_away_during_the_pass(cli):
    Path("user.conf").write_text("*.*.min_query_count = 200")
    with mock_server(first_token_ms=50, fault="close", fault_after=100) as mock:
        flags = "--concurrency 4 --duration 0.2 --output-tokens 2 --user-conf user.conf"
        done, result = run(cli, mock.openai, flags)
        received = received_in_scored_pass(mock)
    answered = [entry for entry in received if len(entry.get("sent", ())) == 2]
    performance = result["performance"]
    assert (done.status, result["status"]) == (3, "invalid")
    assert performance["errors"].keys() == {"connection_refused", "cut_short"}
    assert performance["samples"] == len(answered) == 200 - sum(performance["errors"].values())
    assert performance["latency_ns"]["min"] >= 50e6


def test_a_server_that_closes_the_connection_after_each_stream_has_not_failed(cli):
    with mock_server(first_token_ms=20, closes_after_stream=True) as mock:
        done, result = run(cli, mock.openai, "--concurrency 2 --duration 0.5 --output-tokens 2")
    assert (done.status, result["performance"]["errors"]) == (0, {})


@pytest.mark.parametrize("fault", ["stream_error", pytest.param("stall", marks=pytest.mark.full)])
def test_a_run_with_no_success_fails_and_has_no_figures(cli, fault):
    with mock_server(fault=fault) as mock:
        done, result = run(cli, mock.openai, "--duration 1 --timeout 1")
    assert (done.status, result["status"], result["performance"]) == (1, "failed", None)
    assert fault in done.error


@pytest.mark.full
def test_a_failure_in_the_accuracy_pass_gives_no_score(cli):
    np.savez("data.npz", x=np.ones((200, 4), np.float32), labels=np.zeros(200, np.int64))
    with mock_server(fault="500", fault_after=100, fault_every=50) as mock:
        flags = "--dataset arrays --data-dir data.npz --mode accuracy"
        done, result = run(cli, mock.kserve, flags)
    assert (done.status, result["status"], result["accuracy"]) == (1, "failed", None)
    assert "http_500" in done.error


def test_a_redirect_is_not_followed(cli):
    with mock_server() as target, mock_server(fault="redirect", redirect_to=target.address) as mock:
        done = cli("run", mock.openai, "--duration", 1)
        assert target.requests() == []
    assert done.status == 2
    assert f"redirects to {target.address}" in done.error


def test_a_wrong_key_that_the_server_repeats_is_not_shown(cli, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with mock_server(api_key="another") as mock:
        done = cli("run", mock.openai, "--duration", 1)
    assert done.status == 2
    assert "Incorrect API key" in done.error
    assert "OPENAI_API_KEY" in done.error
    assert places_with_the_key(done) == []


@pytest.mark.full
def test_a_server_that_is_not_there(cli):
    (port,) = free_ports(1)
    done = cli("run", f"http://127.0.0.1:{port}/v1")
    assert done.status == 1
    assert f"127.0.0.1:{port} refused the connection" in done.error


@pytest.mark.full
def test_an_audit_gives_no_verdict_from_failed_requests(cli):
    with mock_server(first_token_ms=2) as mock:
        run(cli, mock.kserve, "--duration 0.3")
        port = mock.address.rpartition(":")[2]
    with mock_server(port, first_token_ms=2, fault="500", fault_every=40):
        done = cli("audit", "run", "--test", "TEST04")
    assert (done.status, "no verdict" in done.error, "http_500" in done.error) == (1, True, True)
