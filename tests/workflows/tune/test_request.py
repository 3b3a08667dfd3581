import pytest

from spanbench.errors import InputError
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
