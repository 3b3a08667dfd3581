"""A timed pass, which loads the system, runs one LoadGen test and saves the raw timings."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from spanbench.agents.base import Agent, Compiles
from spanbench.agents.served.exchange import REMOTE_DEVICE
from spanbench.conf.choices import Scenario
from spanbench.harness.instruments.tracing import Tracing
from spanbench.harness.passes.system import load_system
from spanbench.harness.passes.traced_pipeline import traced_pipeline, try_tracing
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.events import Phase
from spanbench.harness.protocol.jobs import TimedJob, TimedOutcome, Traced
from spanbench.harness.protocol.loadgen_test import LoadGenTest
from spanbench.harness.protocol.system import SystemSpec
from spanbench.harness.protocol.timings import write_timings
from spanbench.harness.sut.loadgen import (
    WARM_UP_NS,
    Hooks,
    log_dataset_indices,
    require_a_success,
    run_test,
)
from spanbench.harness.sut.pool import SamplePool
from spanbench.tracer.clocks import wall_clock_offset_ns


class _TimedHooks(Hooks):
    """Reports the test's phases, and watches for compilations and writes to the samples."""

    warm_up_ns = WARM_UP_NS

    def __init__(
        self,
        job: TimedJob,
        connection: SupervisorConnection,
        tracing: Tracing,
        agent: Agent,
        pool: SamplePool,
    ) -> None:
        self._job, self._connection, self._tracing, self._agent = job, connection, tracing, agent
        self._pool = pool
        self._compilations_before = 0
        self._checksum: list[int] = []
        self.samples_changed = False

    def load(self, load_samples: Callable[[], None]) -> None:
        self._connection.begin(Phase("loading samples", steps=self._job.test.loaded_count))
        with self._tracing.loading("load samples"):
            load_samples()
        self._checksum = self._pool.checksum()

    def warming_up(self) -> None:
        self._connection.begin(Phase("warming up"))

    def starting(self) -> None:
        self._tracing.discard_warm_up()
        self._compilations_before = self.compilations() or 0
        self._connection.begin(self._job.phase)

    def unloading(self) -> None:
        self.samples_changed = self._pool.checksum() != self._checksum

    def compilations(self) -> int | None:
        """Return the compilations since timing began, or None if the backend has no compiler."""
        if not isinstance(self._agent, Compiles):
            return None
        return self._agent.compilations() - self._compilations_before


def timed_pass(job: TimedJob, connection: SupervisorConnection) -> TimedOutcome:
    system, test = job.system, job.test
    is_served = system.model.device == REMOTE_DEVICE
    tracing = Tracing(None if is_served else job.trace)
    loaded = load_system(system, connection, tracing)
    agent, pipeline = loaded.agent, loaded.pipeline

    traced, hooks = None, _TimedHooks(job, connection, tracing, agent, pipeline.pool)
    with ExitStack() as instruments:
        if is_served:
            test = replace(test, sends_traceparent=bool(job.trace), samples_server_metrics=True)
        elif job.trace:
            traced = try_tracing(
                tracing, job.trace, agent, pipeline, loaded.load_sample(0), connection
            )
            if job.trace.scored_batches is None:
                # The machine is warm by now, and more calls would only fill a profiler.
                test, hooks.warm_up_ns = _fit_to_trace(test, traced, system, connection), 0
                traced = replace(traced, server_qps=test.settings.get("server_target_qps"))
            pipeline = instruments.enter_context(traced_pipeline(tracing, agent, pipeline))
        timings = run_test(test, pipeline, connection, hooks)
    peak_bytes, compilations = peak_memory_bytes(), hooks.compilations()
    connection.begin(Phase("saving the timings"))
    log_dataset_indices(Path(test.log_dir), system.drawn)
    write_timings(Path(job.timings_path), timings)
    traced = traced and tracing.save(traced)
    if pipeline.served:
        for note in pipeline.served.notes:
            connection.note(note)
    require_a_success(timings)
    return TimedOutcome(
        loaded.load_s,
        peak_bytes,
        wall_clock_offset_ns(),
        compilations,
        hooks.samples_changed,
        traced,
        timings.client,
    )


def _fit_to_trace(
    test: LoadGenTest, traced: Traced, system: SystemSpec, connection: SupervisorConnection
) -> LoadGenTest:
    """Return the traced test, cut to the number of batches that its profiler can hold.

    Its Server rate is lowered by the overhead, so that the model is as busy as in the scored pass.
    """
    settings = dict(test.settings)
    if test.scenario is Scenario.SERVER and traced.overhead:
        settings["server_target_qps"] /= max(1, traced.overhead.ratio)
    if traced.max_batches:
        axes = [axis for spec in system.model.model.inputs for axis in spec.shape]
        # Samples of unequal shape may each end up in a batch of their own.
        fills_batches = system.serving.pad_values or all(isinstance(a, int) for a in axes)
        per_batch = system.serving.max_batch_size if fills_batches else 1
        if test.scenario is Scenario.OFFLINE:
            most = traced.max_batches * per_batch
        else:
            most = max(1, traced.max_batches // math.ceil(test.samples_per_query() / per_batch))
        if settings["min_query_count"] > most:
            settings["min_query_count"] = most
            connection.note(f"the traced pass is cut to {most:,} queries, which fill the profiler")
    return replace(test, settings=settings)


def peak_memory_bytes() -> int:
    """Return this process's peak resident memory. `ru_maxrss` would start from the parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
