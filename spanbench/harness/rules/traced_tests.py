"""The LoadGen tests of a separate traced pass, once the cost of tracing is known.

A profiler holds only so many events, and reading it stops the model for seconds. A longer pass is
therefore several tests, and the profiler is read between them, when no query is waiting.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from spanbench.conf.choices import Scenario
from spanbench.harness.protocol.jobs import Traced
from spanbench.harness.protocol.loadgen_test import LoadGenTest
from spanbench.harness.protocol.system import SystemSpec

_READING_S = 12.5
"""A pass may fill the profiler once in this many seconds of its limit, as reading it is slow."""
_FEWEST_PROFILED_BATCHES = 500
_SEEDS = ("sample_index_rng_seed", "schedule_rng_seed")


def traced_tests(
    test: LoadGenTest,
    limit_s: float | None,
    traced: Traced,
    system: SystemSpec,
    note: Callable[[str], None],
) -> list[LoadGenTest]:
    """Return the tests to run in turn. With no `limit_s`, they have all of the test's queries."""
    settings, slowdown = (
        dict(test.settings),
        max(1, traced.overhead.ratio if traced.overhead else 1),
    )
    count = settings["min_query_count"]
    if test.scenario is Scenario.SERVER:
        # At this lower rate, the model is as busy as in the scored pass.
        settings["server_target_qps"] /= slowdown
    if limit_s and test.scenario is Scenario.SERVER:
        count = min(count, math.ceil(limit_s * settings["server_target_qps"]))
    elif limit_s and test.scenario is Scenario.OFFLINE:
        # LoadGen cannot end Offline's query early.
        rate = settings["offline_expected_qps"] / slowdown
        at_once = system.serving.samples_at_once
        count = min(count, at_once * math.ceil(limit_s * rate / at_once))
    per_test = count
    if traced.max_batches:
        per_test = _queries_in(traced.max_batches, test, system)
        if limit_s:
            fewest = min(traced.max_batches, _FEWEST_PROFILED_BATCHES)
            batches = max(fewest, int(traced.max_batches * limit_s / _READING_S))
            if (most := _queries_in(batches, test, system)) < count:
                unit = "samples" if test.scenario is Scenario.OFFLINE else "queries"
                note(
                    f"the traced pass is cut to {most:,} {unit}, because a profiler's events take "
                    f"long to read; --trace-queries {test.settings['min_query_count']} makes it "
                    "as long as the scored pass"
                )
                count = most
    pieces = math.ceil(count / per_test)
    if limit_s and test.scenario in (Scenario.SINGLE_STREAM, Scenario.MULTI_STREAM):
        settings["max_duration_ms"] = math.ceil(1000 * limit_s / pieces)
    return [
        replace(
            test,
            settings=settings
            | {"min_query_count": (count + pieces - 1 - number) // pieces}
            # With the same seeds, every test would repeat the first one's samples and arrivals.
            | {seed: (settings.get(seed, 0) + number) % 2**64 for seed in _SEEDS},
        )
        for number in range(pieces)
    ]


def _queries_in(batches: int, test: LoadGenTest, system: SystemSpec) -> int:
    """Return how many queries, or samples in Offline, make at most this many batches."""
    axes = [axis for spec in system.model.model.inputs for axis in spec.shape]
    # Samples of unequal shape may each end up in a batch of their own.
    fills_batches = system.serving.pad_values or all(isinstance(axis, int) for axis in axes)
    per_batch = system.serving.max_batch_size if fills_batches else 1
    if test.scenario is Scenario.OFFLINE:
        return batches * per_batch
    return max(1, batches // math.ceil(test.samples_per_query() / per_batch))
