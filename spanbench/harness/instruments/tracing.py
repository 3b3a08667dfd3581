"""The making of one trace, from opening its sources to saving the recording."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from time import time_ns
from typing import Any

from spanbench.agents.base import (
    Agent,
    LevelUnavailableError,
    Predict,
    TracesLayers,
    TracesRegions,
)
from spanbench.conf.choices import TraceLevel
from spanbench.datasets.base import Array
from spanbench.harness.instruments.profilers import Profilers
from spanbench.harness.protocol.jobs import Traced, TraceJob
from spanbench.tracer.gpu.driver import gpu_uuid
from spanbench.tracer.hardware.meter import HardwareMeter
from spanbench.tracer.recorder import LARGE_SAMPLE, Recorder
from spanbench.tracer.recording import Site
from spanbench.tracer.regions import recording_blocks


class Tracing:
    """Holds the recorder and profilers that a trace level needs. With no job, it does nothing."""

    def __init__(self, job: TraceJob | None) -> None:
        self._job = job
        self._level = job.level if job else TraceLevel.NONE
        self._meter = HardwareMeter() if self._level.includes(TraceLevel.HARDWARE) else None
        self.recorder = Recorder(job.retention if job else LARGE_SAMPLE, self._meter)
        self._profilers: Profilers | None = None
        self._clock_start_ns = 0
        self._gpu_origin: dict[str, Any] = {}
        self._unavailable: dict[str, str] = {}

    def loading(self, name: str) -> AbstractContextManager[None]:
        """Return a context manager that records a span for loading the model or the samples."""
        site = Site(name, "load", "application")
        return self.recorder.setup_span(site) if self._job else nullcontext()

    def preprocessing(
        self, load_sample: Callable[[int], Sequence[Array]]
    ) -> Callable[[int], Sequence[Array]]:
        """Return `load_sample`, made to record a span for each sample."""

        def load(index: int) -> Sequence[Array]:
            site = Site("preprocess", "preprocess", "application", None, (("sample.index", index),))
            with self.recorder.setup_span(site):
                return load_sample(index)

        return load if self._job else load_sample

    def open(self, job: TraceJob, agent: Agent) -> Profilers:
        """Get the counters and profilers ready, without calling the model."""
        if self._meter:
            self._meter.watch_gpu(gpu_uuid(agent.device))
            if not self._meter.reads_anything:
                reasons = dict.fromkeys(self._meter.unavailable.values())
                self._give_up("; ".join(reasons), [TraceLevel.HARDWARE])
        scratch = Path(job.recording_path).parent
        self._profilers = Profilers(self._level, agent, scratch, self._give_up)
        return self._profilers

    def traced(self) -> Traced:
        """Return the levels and counters that have been found unavailable so far."""
        unavailable = {
            level.value: self._unavailable[level]
            for level in TraceLevel
            if level in self._unavailable
        }
        counters = self._meter.unavailable if self._meter else {}
        return Traced(None, unavailable, None, unavailable_counters=counters)

    @contextmanager
    def traced_predict(
        self, agent: Agent, adapt: Callable[[Predict], Predict] = lambda predict: predict
    ) -> Iterator[Predict]:
        """Start recording, and yield the function to call in place of the agent's `predict`.

        `adapt` wraps the model's function inside the span, as the padding of batches must.
        """
        recorder = self.recorder
        with ExitStack() as instruments:
            profiled = self._profilers and instruments.enter_context(self._profilers.capture())
            predict = adapt(profiled or agent.predict)
            instruments.enter_context(recorder.garbage_collections())
            if self._level.includes(TraceLevel.MODEL):
                predict = recorder.wrap(predict, Site("predict", "predict", "model"))
                instruments.enter_context(self._users_regions(agent))
            if self._level.includes(TraceLevel.FRAMEWORK) and isinstance(agent, TracesLayers):
                try:
                    instruments.enter_context(agent.trace_layers(recorder))
                except LevelUnavailableError as reason:
                    self._give_up(str(reason), [TraceLevel.FRAMEWORK])
            yield predict

    def discard_warm_up(self) -> None:
        """Forget the calls so far. The trace starts now."""
        if self._profilers:
            self._profilers.discard_warm_up()
        self.recorder.discard_warm_up()
        self._clock_start_ns = time_ns()

    def drain(self) -> None:
        """Empty the profilers into the recorder. This is slow, so no query may be waiting."""
        assert self._profilers is not None
        end_ns = self.recorder.last_batch_end_ns()
        capture = self._profilers.results_between(self._clock_start_ns, end_ns)
        self.recorder.add_capture(capture)
        self._gpu_origin = self._profilers.describe_gpu(capture)

    def save(self, traced: Traced) -> Traced:
        """Write the recording, and return `traced` with any further levels that are missing."""
        assert self._job
        assert self._profilers is not None
        self.drain()
        recording = replace(self.recorder.finish(), gpu_origin=self._gpu_origin)
        recording.save(Path(self._job.recording_path))
        self._profilers.close()
        if self._meter:
            self._meter.close()
        return replace(traced, unavailable=self.traced().unavailable)

    @contextmanager
    def _users_regions(self, agent: Agent) -> Iterator[None]:
        """Record the spans that the model's own code opens, such as `spanbench.block`'s."""
        if "opentelemetry.trace" in sys.modules:
            from spanbench.tracer.otel_regions import listen_to_opentelemetry

            listen_to_opentelemetry()
        own = (
            agent.trace_regions(self.recorder)
            if isinstance(agent, TracesRegions)
            else nullcontext()
        )
        with recording_blocks(self.recorder), own:
            yield

    def _give_up(self, reason: str, levels: list[TraceLevel]) -> None:
        self._unavailable |= {level: reason for level in levels if self._level.includes(level)}
