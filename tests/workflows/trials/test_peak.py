import pytest

import spanbench
from spanbench.analysis.statistics import peak
from spanbench.report.tables.repeats_and_probes import probe_outcome
from spanbench.store.result import Client
from tests.support import ROOT, factory, logged, result_in

SERVER = (factory("sleeps_5_ms"), "--input", "x:4:float32", "--scenario", "Server", "--find-peak")
MOST_QPS = 8 / 0.005


def searched(true_peak_qps, capacity_qps):
    probes, qps = [], peak.first_rate(capacity_qps)
    while qps is not None:
        probes.append(peak.Probe(qps, qps <= true_peak_qps, True, {}, 1, False))
        qps = peak.next_rate(probes, capacity_qps, lowest_qps=10)
    return probes


@pytest.mark.parametrize("true_peak_qps", [30, 333, 870, 1000, 1100, 5000])
def test_the_search_ends_within_5_percent_however_wrong_its_guess(true_peak_qps):
    found_qps = peak.highest_passed(searched(true_peak_qps, capacity_qps=1000))
    assert true_peak_qps / 1.05 <= found_qps <= true_peak_qps


def test_the_search_ends_if_every_rate_passes_or_none_does():
    assert len(searched(float("inf"), 1000)) == 12
    assert [probe.qps for probe in searched(0, 100)] == [60, 30, 15]


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.alone
def test_a_loose_bound_gives_no_peak_above_what_can_be_served(cli, open_page):
    done = cli("run", *SERVER, "--max-latency-ms", 60_000, "--duration", 1, "--out", "out")
    run = spanbench.load("out")
    assert (done.status, run.config["qps"].source) == (0, "search")
    assert MOST_QPS / 2 < run.performance.peak_qps < 1.05 * MOST_QPS
    count = len(list((run.folder / "probes").iterdir()))
    rates = [logged(f"out/probes/{n}")["effective_target_qps"] for n in range(1, count + 1)]
    assert rates[-1] == logged("out")["effective_target_qps"] == run.performance.peak_qps
    assert (logged("out")["result_validity"], max(rates) > rates[-1]) == ("VALID", True)
    assert "falling behind" in done.out

    curve = open_page("out/report.html").traces("Latency against load")
    assert next(trace["x"] for trace in curve if trace["name"] == "p99") == sorted(rates)


@pytest.mark.slow
def test_a_bound_that_no_rate_meets_gives_no_peak_and_says_why(cli):
    done = cli("run", *SERVER, "--max-latency-ms", 1, "--duration", 0.2, "--out", "out")
    result = result_in("out")
    assert (done.status, result["status"], result["performance"]["peak_qps"]) == (
        3,
        "invalid",
        None,
    )
    assert "no peak" in done.out.lower()
    assert "--max-latency-ms" in result["error"]


def test_a_failed_probe_of_a_server_says_if_requests_failed_or_the_client_was_the_limit():
    run = spanbench.load(ROOT / "tests/fixtures/run-format-1")
    run.performance.valid, run.performance.errors = False, {"http_429": 2, "stall": 1}
    run.performance.client = Client(lag_ns={}, busy_share=1, was_the_limit=True)
    outcome = probe_outcome(peak.read_probe(run))
    assert outcome == "INVALID: 3 requests failed (the client was the limit)"
