"""The description of one LoadGen test, which the parent sizes and a child runs."""

import math
from dataclasses import dataclass
from typing import Any

from spanbench.conf.choices import Scenario

OFFLINE_SLACK = 1.1
"""LoadGen makes the Offline query this much larger than the expected rate calls for."""
STREAM_SLACK = 2
"""LoadGen builds this many times the queries that the expected latency calls for."""
WARM_UP_CALLS = 2
"""The fewest warm-up calls for each batch shape.

ONNX Runtime plans its memory on the second call, and TorchScript optimises on it.
"""


@dataclass(frozen=True)
class LoadGenTest:
    scenario: Scenario
    settings: dict[str, Any]
    """The values for the fields of LoadGen's `TestSettings`."""
    sample_count: int
    loaded_count: int
    log_dir: str
    accuracy: bool = False
    audit_config: str = ""
    """The path of an `audit.config`. If it is empty, one in the working directory is ignored."""
    sends_traceparent: bool = False
    samples_server_metrics: bool = False

    def samples_per_query(self) -> int:
        """Return the size of each query. Offline has one query, which holds every sample."""
        settings = self.settings
        if self.scenario is Scenario.MULTI_STREAM:
            return int(settings["multi_stream_samples_per_query"])
        if self.scenario is not Scenario.OFFLINE:
            return 1
        if settings.get("performance_issue_unique"):
            return self.loaded_count
        for_duration = (
            OFFLINE_SLACK * (settings["min_duration_ms"] / 1000) * settings["offline_expected_qps"]
        )
        count: int = max(settings["min_query_count"], int(for_duration))
        if settings.get("sample_concatenate_permutation"):
            count += -count % self.loaded_count
        return count

    def required_queries(self) -> int:
        """Return the queries that must be answered however long they take, or Offline's samples.

        With equal issue, LoadGen sends each loaded sample equally often, except in MultiStream.
        """
        settings = self.settings
        if self.scenario is Scenario.OFFLINE:
            return self.samples_per_query()
        count: int = settings["min_query_count"]
        if self.scenario is Scenario.MULTI_STREAM or not settings.get(
            "sample_concatenate_permutation"
        ):
            return count
        duration_s = settings["min_duration_ms"] / 1000
        if self.scenario is Scenario.SERVER:
            count = max(count, math.ceil(duration_s * settings["server_target_qps"]))
            return count + -count % self.loaded_count
        # Every query that is built becomes mandatory, and an exact multiple gains a further pass.
        expected_qps = 1e9 / settings["single_stream_expected_latency_ns"]
        count = max(count, int(STREAM_SLACK * duration_s * expected_qps))
        return count + self.loaded_count - count % self.loaded_count

    def scheduled_queries(self) -> int:
        """Return an upper bound on the queries of a Server performance test, or 0 for any other.

        The other scenarios have no schedule, as they go as fast as the model does.
        """
        if self.scenario is not Scenario.SERVER or self.accuracy:
            return 0
        settings = self.settings
        mean = settings["server_target_qps"] * settings["min_duration_ms"] / 1000
        # Arrivals are Poisson, so the standard deviation of their count is the root of its mean.
        return int(max(self.required_queries(), mean + 5 * mean**0.5))
