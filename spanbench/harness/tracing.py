"""Putting the recorder, and a framework's profiler, around a pass's stages."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import time_ns

import numpy as np

from spanbench.agents.base import (
    Agent,
    LevelUnavailableError,
    OperatorProfiler,
    TracesLayers,
    TracesOperators,
    TracesRegions,
)
from spanbench.conf.choices import TraceLevel
from spanbench.harness.batching import padding
from spanbench.harness.executor import Pipeline
from spanbench.harness.link import Link
from spanbench.harness.pool import Sample
from spanbench.tracer.operators import MAX_OPERATORS, Capture
from spanbench.tracer.overhead import Ratio, measure_overhead
from spanbench.tracer.recorder import Recorder
from spanbench.tracer.recording import Site
from spanbench.tracer.regions import recording_blocks

_WITHOUT_A_SOURCE = (TraceLevel.SYSTEM, TraceLevel.HARDWARE)


@dataclass(frozen=True)
class TraceJob:
    level: TraceLevel
    recording_path: str
    batch_size: int
    """The size at which to measure the overhead."""
    scored_batches: int | None
    """How many to expect if this is the scored pass, which may be neither shortened nor slowed."""


@dataclass(frozen=True)
class Traced:
    overhead: Ratio | None
    unavailable: dict[str, str]
    max_batches: int | None
    """How many the profiler can hold, if there is one."""
    server_qps: float | None = None


class Tracing:
    """With no job, it adds nothing to the pass."""

    def __init__(self, job: TraceJob | None) -> None:
        self._job = job
        self._level = job.level if job else TraceLevel.NONE
        self._recorder = Recorder()
        self._profiler: OperatorProfiler | None = None
        self._clock_start_ns = 0
        self._unavailable: dict[str, str] = {}
        self._give_up("this version of spanbench does not record it", *_WITHOUT_A_SOURCE)

    def loading(self, name: str) -> AbstractContextManager[None]:
        site = Site(name, "load", "application")
        return self._recorder.setup_span(site) if self._job else nullcontext()

    def preprocessing(self, load_sample: Callable[[int], Sample]) -> Callable[[int], Sample]:
        def load(index: int) -> Sample:
            site = Site("preprocess", "preprocess", "application", None, (("sample.index", index),))
            with self._recorder.setup_span(site):
                return load_sample(index)

        return load if self._job else load_sample

    def set_up(
        self, job: TraceJob, agent: Agent, pipeline: Pipeline, sample: Sample, link: Link
    ) -> Traced:
        """Find which levels this model can give, and what they cost."""
        indices = [0] * job.batch_size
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

        self._open_profiler(agent, Path(job.recording_path).parent)
        # Untraced first, so that the probe does not see a compilation or a late import.
        with untraced() as call:
            call()
        max_batches = self._probe_profiler(job, agent, traced)
        overhead = measure_overhead(traced, untraced)
        # Reading a profiler is what empties it.
        self._profiled()
        unavailable = {
            level.value: self._unavailable[level]
            for level in TraceLevel
            if level in self._unavailable
        }
        return Traced(overhead, unavailable, max_batches)

    @contextmanager
    def instrumented(self, agent: Agent, pipeline: Pipeline) -> Iterator[Pipeline]:
        recorder, predict = self._recorder, pipeline.predict
        with ExitStack() as instruments:
            if self._profiler:
                predict = padding(
                    instruments.enter_context(self._profiler.capture()), pipeline.serving
                )
            instruments.enter_context(recorder.garbage_collections())
            if self._level.includes(TraceLevel.MODEL):
                predict = recorder.wrap(predict, Site("predict", "predict", "model"))
                instruments.enter_context(self._users_regions(agent))
            if self._level.includes(TraceLevel.FRAMEWORK) and isinstance(agent, TracesLayers):
                try:
                    instruments.enter_context(agent.trace_layers(recorder))
                except LevelUnavailableError as reason:
                    self._give_up(str(reason), TraceLevel.FRAMEWORK)
            respond = recorder.wrap(
                pipeline.respond, Site("postprocess", "postprocess", "application")
            )
            yield replace(
                pipeline, predict=predict, respond=respond, wrap_batches=recorder.wrap_batches
            )

    def discard_warm_up(self) -> None:
        self._recorder.discard_warm_up()
        self._clock_start_ns = time_ns()

    def save(self) -> None:
        if self._job:
            capture = self._profiled()
            timed = [
                op for op in capture.operators if (op.call_ns or op.start_ns) > self._clock_start_ns
            ]
            self._recorder.finish(Capture(timed, capture.dropped)).save(
                Path(self._job.recording_path)
            )

    @contextmanager
    def _users_regions(self, agent: Agent) -> Iterator[None]:
        if "opentelemetry.trace" in sys.modules:
            from spanbench.tracer.otel_regions import listen_to_opentelemetry

            listen_to_opentelemetry()
        own = (
            agent.trace_regions(self._recorder)
            if isinstance(agent, TracesRegions)
            else nullcontext()
        )
        with recording_blocks(self._recorder), own:
            yield

    def _profilers_levels(self, agent: Agent) -> list[TraceLevel]:
        """A graph has no layer events, so its layers come from its operators too."""
        levels = [TraceLevel.LIBRARY]
        if not isinstance(agent, TracesLayers):
            levels.append(TraceLevel.FRAMEWORK)
        return [level for level in levels if self._level.includes(level)]

    def _open_profiler(self, agent: Agent, scratch: Path) -> None:
        try:
            if self._profilers_levels(agent):
                if not isinstance(agent, TracesOperators):
                    raise LevelUnavailableError("this backend has no profiler")
                self._profiler = agent.operator_profiler(scratch)
        except LevelUnavailableError as reason:
            self._give_up(str(reason), *self._profilers_levels(agent))

    def _probe_profiler(
        self,
        job: TraceJob,
        agent: Agent,
        traced: Callable[[], AbstractContextManager[Callable[[], object]]],
    ) -> int | None:
        """One call shows whether the profiler works here, and how many calls it can hold."""
        if self._profiler is None:
            return None
        try:
            with traced() as call:
                call()
            if not (operators := self._profiler.results().operators):
                raise LevelUnavailableError("the framework's profiler reported no operators")
            max_batches = max(1, MAX_OPERATORS // len(operators))
            if (job.scored_batches or 0) > max_batches:
                raise LevelUnavailableError(
                    f"the profiler holds {max_batches:,} batches, and the scored pass has about "
                    f"{job.scored_batches:,}; drop --trace-scored or shorten --duration"
                )
        except LevelUnavailableError as reason:
            self._profiler = None
            self._give_up(str(reason), *self._profilers_levels(agent))
            return None
        if not isinstance(agent, TracesLayers) and not any(op.scopes for op in operators):
            self._give_up("the graph's operators do not name their layers", TraceLevel.FRAMEWORK)
        with traced() as call:
            call()
        return max_batches

    def _profiled(self) -> Capture:
        return self._profiler.results() if self._profiler else Capture([])

    def _give_up(self, reason: str, *levels: TraceLevel) -> None:
        self._unavailable |= {level: reason for level in levels if self._level.includes(level)}
