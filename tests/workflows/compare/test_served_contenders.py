"""Comparisons in which a contender is served, or generates text."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from tokenizers import Tokenizer, models

import spanbench
from spanbench.conf.vary import parse_vary
from spanbench.report.findings.comparison import statements, warnings
from spanbench.report.tables.comparison import contenders_table
from spanbench.store.outputs import SavedOutputs, write_outputs
from spanbench.workflows.compare.contenders import plan_contenders
from tests.serving.mock import mock_server
from tests.serving.servers import SMOLLM
from tests.workflows.compare.stored import STEADY, stored_run, times

URL = "http://127.0.0.1:8001/v2/models/m"
"""This is only planned with or stored, so nothing is sent to it."""


def edit(folder, change):
    """Apply `change` to the run's result and to each of its repeats'."""
    for path in folder.rglob("result.json"):
        result = json.loads(path.read_text())
        change(result)
        path.write_text(json.dumps(result))
    return folder


def served_run(name, times_ms, **given):
    source = {"source": {"value": {"url": URL}, "source": "manifest"}}
    folder = stored_run(name, times_ms, device="remote", dtype=None, threads=None, **given)
    return edit(folder, lambda result: result["config"].update(source))


def rows(comparison):
    return {row["0"]: (row["1"], row["2"]) for row in contenders_table(comparison).rows}


def titles(comparison):
    return [each.title for each in statements(comparison)]


@pytest.mark.parametrize("served_first", [False, True])
def test_serving_adds_the_difference_in_time_with_welchs_interval(served_first):
    slower = [12.2, 11.9, 12, 12.3, 11.85]
    runs = [stored_run("here", STEADY), served_run("there", slower)]
    comparison = spanbench.compare(*runs[:: -1 if served_first else 1])
    cost = comparison.pairs[0].serving_cost
    expected = stats.ttest_ind(slower, STEADY, equal_var=False).confidence_interval()
    assert (cost.low_ns / 1e6, cost.high_ns / 1e6) == pytest.approx(tuple(expected))
    assert "Serving adds 2.04 ms to the p50 latency of here" in titles(comparison)
    assert not any("like for like" in each for each in warnings(comparison))


@pytest.mark.parametrize(("factor", "said"), [(0.5, "5.00 ms lower than"), (1, "within the noise")])
def test_a_server_that_is_no_slower_is_not_said_to_add_anything(factor, said):
    found = titles(
        spanbench.compare(stored_run("here", STEADY), served_run("there", times(factor)))
    )
    assert any(said in title for title in found)
    assert not any(title.startswith("Serving adds") for title in found)


def test_a_cost_that_varies_much_is_not_called_noise_if_the_ratio_is_sure():
    runs = stored_run("here", [0.0091, 0.0092, 0.0145]), served_run("there", [3.89, 1.88, 4.93])
    comparison = spanbench.compare(*runs)
    (pair,) = comparison.pairs
    assert pair.serving_cost.low_ns < 0 < pair.low - 1
    assert "Serving adds 3.56 ms to the p50 latency of here" in titles(comparison)


def test_the_clients_memory_is_neither_shown_nor_gated():
    runs = stored_run("here", STEADY), served_run("there", STEADY)
    shown = rows(spanbench.compare(*runs))
    assert (shown["Peak memory"][1], shown["Load time"][1]) == ("", "")
    with pytest.raises(spanbench.InputError, match="server's memory"):
        spanbench.compare(*runs, fail_if_more_memory="5%")
    with pytest.raises(spanbench.InputError, match="server's memory"):
        spanbench.compare(URL, "http://127.0.0.1:8002/v1", fail_if_more_memory="5%")


def test_a_contender_with_failed_requests_in_one_round_is_reported_and_does_not_win():
    fast = served_run("fast", [5, 5.1, -4.9, 5, 5.05])
    faults = {
        "errors": {"http_500": 3},
        "client": {"lag_ns": {}, "busy_share": 1, "was_the_limit": True},
    }
    edit(fast / "repeats/3", lambda result: result["performance"].update(faults))
    comparison = spanbench.compare(served_run("slow", STEADY), fast)
    assert (comparison.pairs[0].verdict, comparison.passed) == ("inconclusive", False)
    assert titles(comparison)[0] == "3 requests to fast failed, in 1 of 5 rounds"
    assert "The client was the limit for fast in 1 of 5 rounds" in titles(comparison)
    assert rows(comparison)["Failed requests"] == ("", "3")


def tokens(per_second, first_ms, later_ms):
    first_ns, later_ns = ({"p50": ms * 10**6, "p99": ms * 2 * 10**6} for ms in (first_ms, later_ms))
    figures = {"per_second": per_second, "first_token_ns": first_ns}
    return {"tokens": figures | {"per_output_token_ns": later_ns}}


def test_token_figures_get_ratios_and_a_late_first_token_fails_a_gate_in_concurrent():
    old = stored_run("old", STEADY, performance=tokens(100, 40, 10), scenario="Concurrent")
    new = stored_run("new", STEADY, performance=tokens(200, 120, 5), scenario="Concurrent")
    comparison = spanbench.compare(old, new, fail_if_slower="5%")
    shown = rows(comparison)
    assert shown["p50 time to first token"] == ("40.0 ms", "120 ms")
    assert shown["p50 time to first token ratio"][1] == "3.00x (3.00 to 3.00)"
    assert shown["p99 time per output token ratio"][1] == "0.500x (0.500 to 0.500)"
    assert shown["Tokens/s ratio"][1] == "2.00x (2.00 to 2.00)"
    assert [(c.outcome, c.figure) for c in comparison.checks] == [
        ("failed", "p99 time to first token")
    ]


@pytest.mark.parametrize(
    ("text", "why"), [(" red fox\0\0", None), ("red dog", "'dog' where the baseline has 'fox'")]
)
def test_a_servers_text_is_compared_with_decoded_tokens(text, why):
    tokenizer = Tokenizer(models.WordLevel({"red": 0, "fox": 1, "<end>": 2}, "<end>"))
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save("tokenizer.json")
    given = {
        "generation": {"max_new_tokens": 4},
        "tokenizer": str(Path("tokenizer.json").resolve()),
    }
    here = stored_run("here", STEADY, **given)
    other_bytes = {"data_fingerprint": "text"}
    there = served_run("there", STEADY, environment=other_bytes, inputs=[], **given)
    utf8 = np.frombuffer(text.encode(), np.uint8)[None]
    ids = [np.array([[0, 1, 2, 0]]), np.array([3])]
    write_outputs(here / "outputs.npz", SavedOutputs({0: ids}))
    write_outputs(there / "outputs.npz", SavedOutputs({0: [utf8, np.array([7 + (not why)])]}))
    comparison = spanbench.compare(here, there)
    agreement = comparison.contenders[1].agreement
    assert agreement.differs == bool(why)
    assert (why or "") in (agreement.why or "")
    assert comparison.pairs[0].different_work == []


def test_each_setting_goes_only_to_the_contenders_that_can_heed_it():
    given = {"device": "cpu", "mode": "both", "options": {"tensors": "json"}}
    vary = [parse_vary("threads=1,2")]
    plans = plan_contenders(["digits-mlp", URL], ["numpy"], vary, given, {})
    found = {name: (p.backend, p.settings.threads, p.settings.options) for name, p in plans.items()}
    assert found == {
        "digits-mlp threads=1": ("numpy", 1, {}),
        "digits-mlp threads=2": ("numpy", 2, {}),
        "m": ("kserve", None, {"tensors": "json"}),
    }
    assert (plans["m"].dataset, plans["m"].notes) == ("digits", [])


def test_a_server_that_generates_is_never_compared_with_a_forward_pass():
    chat = "http://127.0.0.1:8001/v1"
    here, there = plan_contenders([f"hf:{SMOLLM}", chat], [], [], {}, {}).values()
    assert here.manifest.generation == there.manifest.generation is not None
    assert here.settings.input_tokens == there.settings.input_tokens == 128
    with pytest.raises(spanbench.InputError, match="digits-mlp cannot"):
        plan_contenders(["digits-mlp", chat], [], [], {}, {})
    forward = stored_run("forward", STEADY)
    with pytest.raises(spanbench.InputError, match="the stored run does not"):
        plan_contenders([chat], [], [], {}, {"forward": spanbench.load(forward)})
    generated = served_run("generated", times(50), generation={"max_new_tokens": 4})
    (pair,) = spanbench.compare(forward, generated).pairs
    assert (pair.different_work, pair.serving_cost) == (["only one of them generates text"], None)


@pytest.mark.slow
def test_a_server_with_no_metadata_borrows_the_inputs_and_its_delay_is_what_serving_adds():
    Path("m.py").write_text("make = lambda: lambda pixels: 2 * pixels")
    Path("m.toml").write_text(
        'inputs = ["pixels:4:float32"]\nsources.default.factory = "m.py:make"'
    )
    with mock_server(first_token_ms=20, metadata_inputs=False) as server:
        comparison = spanbench.compare(
            "m.toml", server.kserve, backend="numpy", threads=1, rounds=1, duration=0.1
        )
    assert [each.error for each in comparison.contenders] == [None, None]
    assert not comparison.contenders[1].agreement.differs
    assert comparison.pairs[0].serving_cost.added_ns > 19e6
    assert not any("like for like" in each for each in warnings(comparison))


@pytest.mark.slow
@pytest.mark.full
def test_prompts_with_no_references_are_compared_and_the_note_says_what_is_missing(cli):
    Path("prompts.txt").write_text("Name a colour.\nName a city.\n")
    with mock_server(first_token_ms=2) as server:
        flags = "--data-dir prompts.txt --output-tokens 2 --rounds 1 --duration 0.1"
        done = cli("compare", server.openai, server.openai, *flags.split())
    assert done.status == 0, done.err
    assert "has no reference answers" in done.err
