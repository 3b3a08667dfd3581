from pathlib import Path

import pytest

from spanbench.conf.settings import check_settings
from spanbench.errors import InputError
from spanbench.workflows.run.plan import plan_run
from spanbench.workflows.tune.request import parse_budget, parse_min_accuracy, read_request


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("10m", 600), ("1h30m", 5400), (" 2 Min ", 120), (".5h", 1800), ("1 hour", 3600)],
)
def test_a_budget_is_read_as_people_write_it(text, seconds):
    assert parse_budget(text) == seconds


@pytest.mark.parametrize(
    ("text", "message"),
    [("10", "10s or 10m"), ("soon", "90s"), ("-5m", "90s"), ("500ms", "90s"), ("1s", "between")],
)
def test_a_wrong_budget_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_budget(text)


@pytest.mark.parametrize("text", ["99%", "99", "0.99", "99.0 %"])
def test_the_accuracy_is_a_percentage_or_a_share(text):
    assert parse_min_accuracy(text) == pytest.approx(0.99)


@pytest.mark.parametrize(
    ("text", "message"), [("1%", "give 99%"), ("101%", "up to 100%"), ("nan", "such as 99%")]
)
def test_a_wrong_accuracy_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_min_accuracy(text)


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        ("http://127.0.0.1:9/v1", {}, "spanbench sweep"),
        ("digits-mlp", {"rules": "mlperf"}, "best.toml"),
        ("digits-mlp", {"mode": "accuracy"}, "drop --mode"),
        ("digits-mlp", {"scenario": "Offline", "qps": 5}, "--qps is for"),
        ("digits-mlp", {"trace_scored": True}, "drop --trace-scored"),
    ],
)
def test_what_a_search_cannot_use_is_refused(model, given, message):
    with pytest.raises(InputError, match=message):
        read_request(model, (), None, None, given)


def test_find_peak_implies_server():
    assert (
        read_request("digits-mlp", (), None, None, {"find_peak": True}).settings.scenario
        == "Server"
    )


MANIFEST = """
base = "digits-mlp"
backend = "pytorch"
scenario = "Concurrent"
concurrency = 4
threads = 1
max_batch_size = 3
options = {compile = true, channels_last = "true"}
"""


def test_a_manifest_holds_settings_and_flags_override_them():
    Path("best.toml").write_text(MANIFEST)
    flags = {"threads": 2, "options": {"compile": "false"}}

    settings = plan_run(check_settings(model="best.toml", **flags)).settings

    assert (settings.backend, settings.concurrency, settings.max_batch_size) == ("pytorch", 4, 3)
    assert {settings.source_of(n) for n in ("backend", "concurrency", "max_batch_size")} == {
        "manifest"
    }
    assert settings.threads == 2
    assert settings.options == {"compile": "false", "channels_last": "true"}


def test_a_manifests_data_is_found_beside_it():
    Path("tuned").mkdir()
    Path("tuned/best.toml").write_text('base = "resnet50"\ndata_dir = "images"')
    settings = plan_run(check_settings(model="tuned/best.toml")).settings
    assert settings.data_dir == Path("tuned/images").absolute()


@pytest.mark.parametrize("line", ["trust_code = true", 'python = "/bin/sh"'])
def test_a_manifest_cannot_grant_trust_or_choose_a_program(line):
    Path("best.toml").write_text(f'base = "digits-mlp"\n{line}')
    with pytest.raises(InputError, match="unknown field"):
        plan_run(check_settings(model="best.toml"))


def test_contenders_whose_manifests_name_other_scenarios_are_refused_before_they_run():
    import spanbench

    Path("best.toml").write_text('base = "digits-mlp"\nscenario = "Offline"')
    with pytest.raises(InputError, match="--scenario Offline"):
        spanbench.compare("digits-mlp", "best.toml")
    assert not Path("runs").exists()
