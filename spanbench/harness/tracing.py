"""Putting the recorder around a pass's stages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from spanbench.agents.base import Agent, LevelUnavailableError, TracesLayers
from spanbench.conf.choices import TraceLevel
from spanbench.harness.executor import Pipeline
from spanbench.harness.link import Link
from spanbench.harness.pool import Sample
from spanbench.tracer.overhead import Ratio, measure_overhead
from spanbench.tracer.recorder import Recorder
from spanbench.tracer.recording import Site

_WITHOUT_A_SOURCE = (TraceLevel.LIBRARY, TraceLevel.SYSTEM, TraceLevel.HARDWARE)


@dataclass(frozen=True)
class TraceJob:
    level: TraceLevel
    recording_path: str
    batch_size: int
    """The size at which to measure the overhead."""
    lowers_rate: bool


@dataclass(frozen=True)
class Traced:
    overhead: Ratio
    unavailable: dict[str, str]
    server_qps: float | None = None


class Tracing:
    """With no job, it adds nothing to the pass."""

    def __init__(self, job: TraceJob | None) -> None:
        self._job = job
        self._level = job.level if job else TraceLevel.NONE
        self._recorder = Recorder()
        self._unavailable = {
            level.value: "this version of spanbench does not record it"
            for level in _WITHOUT_A_SOURCE
            if self._level.includes(level)
        }

    def loading(self, name: str) -> AbstractContextManager[None]:
        site = Site(name, "load", "application")
        return self._recorder.setup_span(site) if self._job else nullcontext()

    def preprocessing(self, load_sample: Callable[[int], Sample]) -> Callable[[int], Sample]:
        def load(index: int) -> Sample:
            site = Site("preprocess", "preprocess", "application", None, (("sample.index", index),))
            with self._recorder.setup_span(site):
                return load_sample(index)

        return load if self._job else load_sample

    @contextmanager
    def instrumented(self, agent: Agent, pipeline: Pipeline) -> Iterator[Pipeline]:
        recorder, predict = self._recorder, pipeline.predict
        with ExitStack() as instruments:
            instruments.enter_context(recorder.garbage_collections())
            if self._level.includes(TraceLevel.MODEL):
                predict = recorder.wrap(predict, Site("predict", "predict", "model"))
            if self._level.includes(TraceLevel.FRAMEWORK):
                try:
                    instruments.enter_context(self._layers(agent))
                except LevelUnavailableError as reason:
                    self._unavailable = {
                        TraceLevel.FRAMEWORK.value: str(reason)
                    } | self._unavailable
            yield replace(
                pipeline,
                predict=predict,
                respond=recorder.wrap(
                    pipeline.respond, Site("postprocess", "postprocess", "application")
                ),
                wrap_batches=recorder.wrap_batches,
            )

    def measure(self, agent: Agent, pipeline: Pipeline, sample: Sample, link: Link) -> Traced:
        """Predict and post-processing, with and without every span around and in them."""
        indices = [0] * (self._job.batch_size if self._job else 1)
        batch = [np.stack([array] * len(indices)) for array in sample]

        def one_batch(stages: Pipeline) -> Callable[[], object]:
            def run(ids: list[int], indices: list[int], issued_ns: Sequence[int]) -> None:
                stages.respond(stages.predict(batch), indices)

            wrapped = stages.wrap_batches(run) if stages.wrap_batches else run
            return partial(wrapped, indices, indices, (0,))

        @contextmanager
        def traced() -> Iterator[Callable[[], object]]:
            with link.model_call(), self.instrumented(agent, pipeline) as instrumented:
                yield one_batch(instrumented)
            self._recorder.discard_warm_up()

        @contextmanager
        def untraced() -> Iterator[Callable[[], object]]:
            with link.model_call():
                yield one_batch(pipeline)

        return Traced(measure_overhead(traced, untraced), self._unavailable)

    def discard_warm_up(self) -> None:
        self._recorder.discard_warm_up()

    def save(self) -> None:
        if self._job:
            self._recorder.finish().save(Path(self._job.recording_path))

    def _layers(self, agent: Agent) -> AbstractContextManager[None]:
        if not isinstance(agent, TracesLayers):
            raise LevelUnavailableError("this backend reports no layers")
        return agent.trace_layers(self._recorder)
