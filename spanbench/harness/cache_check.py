"""Whether a model answers a sample faster the second time that it sees it.

TEST04 alone misses a cache that holds every sample: an ordinary run repeats its samples so often
that it is served from the cache too. In Server it misses any cache, as the rate is fixed.
"""

from dataclasses import dataclass
from time import perf_counter_ns

import numpy as np

from spanbench.harness.executor import Pipeline
from spanbench.harness.link import Link, Phase
from spanbench.harness.system import SystemSpec, open_pipeline

_MOST_SAMPLES = 48
_WARM_UP_CALLS = 5


@dataclass(frozen=True)
class RepeatJob:
    system: SystemSpec
    loaded_count: int


@dataclass(frozen=True)
class Repeats:
    first_ns: tuple[int, ...]
    again_ns: tuple[int, ...]


def time_repeats(job: RepeatJob, link: Link) -> Repeats:
    link.begin(Phase("loading the model"))
    pipeline, _ = open_pipeline(job.system, link)
    link.begin(Phase("timing new samples against repeated ones"))
    pipeline.pool.load(list(range(min(job.loaded_count, _MOST_SAMPLES))))
    first_ns, again_ns = [], []
    # A new shape is slow for honest reasons, so the first sample of each only warms it up.
    for warming, *unseen in (group.indices for group in pipeline.pool.groups):
        for _ in range(_WARM_UP_CALLS if unseen else 0):
            _timed_call(pipeline, warming, link)
        for index in unseen:
            first_ns.append(_timed_call(pipeline, index, link))
            again_ns.append(_timed_call(pipeline, index, link))
    return Repeats(tuple(first_ns), tuple(again_ns))


def _timed_call(pipeline: Pipeline, index: int, link: Link) -> int:
    # A copy, so that the input is in the CPU's cache both times.
    batch = [np.array(array) for array in pipeline.pool.gather([index])]
    with link.model_call():
        start_ns = perf_counter_ns()
        pipeline.predict(batch)
        return perf_counter_ns() - start_ns
