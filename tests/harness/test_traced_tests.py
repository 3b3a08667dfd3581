from types import SimpleNamespace

import pytest

from spanbench.conf.choices import Scenario
from spanbench.harness.protocol.jobs import Traced
from spanbench.harness.protocol.loadgen_test import LoadGenTest
from spanbench.harness.protocol.system import Serving
from spanbench.harness.rules.traced_tests import traced_tests
from spanbench.tracer.overhead import Ratio

SYSTEM = SimpleNamespace(
    serving=Serving(max_batch_size=4), model=SimpleNamespace(model=SimpleNamespace(inputs=()))
)


def planned(scenario, limit_s, max_batches=None, **settings):
    """Plan a pass of 10,000 queries for a model that tracing makes twice as slow."""
    test = LoadGenTest(scenario, settings | {"min_query_count": 10_000}, 1, 1, "")
    traced, notes = Traced(Ratio(2, 2, 2, 6), {}, max_batches), []
    tests = traced_tests(test, limit_s, traced, SYSTEM, notes.append)
    return [each.settings for each in tests], notes


def test_a_pass_that_the_user_sized_runs_whole_in_tests_that_fit_the_profiler():
    tests, notes = planned(Scenario.SINGLE_STREAM, None, max_batches=4000)
    assert ([each["min_query_count"] for each in tests], notes) == ([3334, 3333, 3333], [])
    assert len({each["sample_index_rng_seed"] for each in tests}) == 3
    assert not any(each.get("max_duration_ms") for each in tests)


@pytest.mark.parametrize(
    ("scenario", "rate", "expected"),
    [
        (Scenario.SINGLE_STREAM, {}, {"min_query_count": 10_000, "max_duration_ms": 12_000}),
        (Scenario.SERVER, {"server_target_qps": 1000}, {"min_query_count": 6000}),
        (Scenario.OFFLINE, {"offline_expected_qps": 1000}, {"min_query_count": 6000}),
    ],
)
def test_a_default_pass_that_tracing_slows_ends_at_its_limit(scenario, rate, expected):
    (test,), _ = planned(scenario, 12, **rate)
    assert expected.items() <= test.items()


def test_a_default_pass_that_is_cut_for_its_profiler_says_how_to_undo_that():
    (test,), (note,) = planned(Scenario.SINGLE_STREAM, 1.25, max_batches=20_000)
    assert test["min_query_count"] == 2000
    assert "--trace-queries 10000" in note
