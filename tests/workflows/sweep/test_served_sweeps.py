"""Sweeps of URLs and of prompt lengths."""

import csv
from pathlib import Path

import pytest

from spanbench.analysis.statistics.peak import read_probe
from spanbench.analysis.sweep import open_sweep
from spanbench.conf.sweep import build_grid, read_request
from spanbench.errors import InputError
from spanbench.workflows.sweep.grid import Sweep
from tests.serving.mock import mock_server

URLS = "http://127.0.0.1:8001/v1", "http://127.0.0.1:8002/v1"
"""These are only planned with, so nothing is sent to them."""


def test_a_sweep_file_keeps_urls_and_hub_names_and_finds_a_tokenizer_beside_it(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/t.json").write_text("{}")
    text = f"[vary]\nmodel = {list(URLS)}\nusers = [1, 2]\ntokenizer = ['t.json', 'org/name']"
    (tmp_path / "in/s.toml").write_text(text)
    grid = build_grid(read_request("in/s.toml", [], {"max_ttft_ms": 5}))
    assert grid.axes["model"] == list(URLS)
    assert grid.axes["tokenizer"] == [str(tmp_path / "in/t.json"), "org/name"]
    assert {(c.settings.scenario, c.settings.max_ttft_ms) for c in grid.cells} == {
        ("Concurrent", 5)
    }


def test_other_servers_and_other_prompts_are_other_sweeps():
    def folder(url, prompts):
        Path("prompts.txt").write_text(prompts)
        return Sweep(read_request(url, ["users=1,2"], {"data_dir": Path("prompts.txt")})).folder

    first, other = "http://127.0.0.1:8001/a/v1", "http://127.0.0.1:8001/b/v1"
    assert folder(first, "one") == folder(first, "one")
    assert len({folder(first, "one"), folder(other, "one"), folder(first, "two")}) == 3


def test_length_is_the_prompts_for_a_model_that_takes_prompts():
    grid = build_grid(read_request("gpt2", ["length=8,64"], {}))
    assert [(c.values, c.settings.input_tokens) for c in grid.cells] == [
        ({"length": "8"}, 8),
        ({"length": "64"}, 64),
    ]
    with pytest.raises(InputError, match="length and input_tokens"):
        Sweep(read_request(URLS[0], ["length=8,64"], {"input_tokens": 9}))
    with pytest.raises(InputError, match="say which input"):
        Sweep(read_request("http://127.0.0.1:8001/v2/models/m", ["length=8,64"], {}))


@pytest.mark.slow
def test_a_server_with_two_slots_takes_two_users_and_is_measured_anew_each_time(cli):
    # A request takes 200 ms, so a third user waits that long for its first token.
    with mock_server(first_token_ms=10, per_token_ms=19, slots=2) as server:
        flags = ("--max-ttft-ms", 150, "--output-tokens", 11, "--duration", 0.6)
        done = cli("sweep", server.openai, "--vary", "concurrency=2,4", *flags)
        again = cli("sweep", server.openai, "--vary", "concurrency=4", *flags)
    assert done.status == 0, done.err
    assert "The most within the bounds is 2 users." in done.out
    assert (again.status, "No load that was tried is within" in again.out) == (3, True)
    first, second = sorted(Path("runs").iterdir())
    assert second.name == f"{first.name}-2"
    with (second / "sweep.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert float(row["first_token_p99_ns"]) > 200e6
    assert (row["failed_requests"], row["peak_memory_bytes"]) == ("0", "")


@pytest.mark.slow
@pytest.mark.full
def test_a_rate_that_fills_the_servers_queue_passes_neither_a_sweep_nor_a_peak_search(cli):
    """The server takes 160 requests a second. The pass ends before any has waited for 30 s."""
    with mock_server(first_token_ms=100, slots=16) as server:
        flags = "--scenario Server --max-ttft-ms 30000 --output-tokens 2 --duration 1 --out out"
        done = cli("sweep", server.openai, "--vary", "qps=100,240", *flags.split())
    assert "The most within the bounds is 100 queries/s" in done.out
    assert "the queue kept growing" in done.out
    probes = [read_probe(cell.run) for cell in open_sweep(Path("out")).cells]
    assert [(probe.valid, probe.passed) for probe in probes] == [(True, True), (True, False)]


def test_a_varied_url_with_a_password_is_refused_without_it():
    with pytest.raises(InputError, match="no password") as refusal:
        Sweep(read_request(URLS[0], [f"model={URLS[0]},http://me:secret@127.0.0.1:8002/v1"], {}))
    assert "secret" not in str(refusal.value)
