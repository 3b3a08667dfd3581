"""What operator spans cost, beside PyTorch's own profiler."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.layer_tracing import SMALL_GPT2
from benchmarks.rounds import Row, unsupervised_connection
from spanbench.agents.base import ModelRequest
from spanbench.conf.choices import TraceLevel
from spanbench.conf.inputs import parse_input
from spanbench.datasets.base import DatasetRequest
from spanbench.datasets.synthetic import Synthetic
from spanbench.harness.instruments.tracing import Tracing
from spanbench.harness.passes.system import build_pipeline, load_agent
from spanbench.harness.passes.traced_pipeline import traced_pipeline, try_tracing
from spanbench.harness.protocol.jobs import TraceJob
from spanbench.harness.protocol.system import Serving
from spanbench.models.artifact import Artifact
from spanbench.models.factory import split_factory
from spanbench.tracer.overhead import measure_overhead

BUDGET_NS = 10_000_000_000


def operator_tracing() -> list[Row]:
    """Level library, small GPT-2 on 1 thread: predict time"""
    import torch

    file, function = split_factory(SMALL_GPT2)
    inputs = (parse_input("input_ids:16:int64:512"),)
    agent = load_agent(
        "pytorch", ModelRequest(Artifact("factory", str(file), function, inputs), "cpu")
    )
    dataset = Synthetic(DatasetRequest(inputs=inputs))
    pipeline = build_pipeline(agent, dataset, dataset.load, Serving())
    batch = [np.stack(dataset.load(0))]
    with tempfile.TemporaryDirectory() as folder:
        job = TraceJob(TraceLevel.LIBRARY, str(Path(folder) / "unused"), 1, None)
        tracing = Tracing(job)
        over_untraced = try_tracing(
            tracing, job, agent, pipeline, dataset.load(0), unsupervised_connection()
        ).overhead

    @contextmanager
    def ours() -> Iterator[Callable[[], object]]:
        with traced_pipeline(tracing, agent, pipeline) as traced:
            yield partial(traced.predict, batch)
        tracing.discard_warm_up()

    @contextmanager
    def profiled(**settings: bool) -> Iterator[Callable[[], object]]:
        with torch.profiler.profile(**settings):
            yield partial(agent.predict, batch)

    def untraced() -> AbstractContextManager[Callable[[], object]]:
        return nullcontext(partial(agent.predict, batch))

    with torch.profiler.profile() as one_call:
        agent.predict(batch)
    events = f"{len(one_call.events()):,} operators"
    shapes = partial(profiled, record_shapes=True)
    everything = partial(shapes, with_flops=True, profile_memory=True)
    over = partial(measure_overhead, budget_ns=BUDGET_NS)
    # The rows after the first two split its ratio: times alone, then shapes, then our own part.
    return [
        Row("spanbench over untraced", "", over_untraced, at_most=1.2),
        Row("torch.profiler with shapes, again (A/A)", "", over(partial(shapes), shapes)),
        Row("torch.profiler with times alone, over untraced", events, over(profiled, untraced)),
        Row("with shapes, over times alone", "", over(shapes, profiled)),
        Row("spanbench over torch.profiler with shapes", "", over(ours, shapes), at_most=1.05),
        Row("with FLOPs and memory too, over shapes", "", over(everything, shapes)),
    ]
