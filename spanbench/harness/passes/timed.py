"""A timed pass, which loads the system, runs one LoadGen test and saves the raw timings."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from spanbench.agents.base import Agent, Compiles
from spanbench.agents.served.exchange import REMOTE_DEVICE
from spanbench.harness.instruments.tracing import Tracing
from spanbench.harness.passes.system import load_system
from spanbench.harness.passes.traced_pipeline import traced_pipeline, try_tracing
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.events import Phase
from spanbench.harness.protocol.jobs import TimedJob, TimedOutcome
from spanbench.harness.protocol.timings import write_timings
from spanbench.harness.rules.traced_tests import traced_tests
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
        self.samples_changed |= self._pool.checksum() != self._checksum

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
    if is_served:
        test = replace(test, sends_traceparent=bool(job.trace), samples_server_metrics=True)
    if is_served or not job.trace:
        timings = run_test(test, pipeline, connection, hooks)
    else:
        traced = try_tracing(tracing, job.trace, agent, pipeline, loaded.load_sample(0), connection)
        tests = [test]
        if job.trace.scored_batches is None:
            # The machine is warm by now, and more calls would only fill a profiler.
            hooks.warm_up_ns = 0
            tests = traced_tests(test, job.trace.limit_s, traced, system, connection.note)
            traced = replace(traced, server_qps=tests[0].settings.get("server_target_qps"))
        for number, each in enumerate(tests):
            if number:
                connection.begin(Phase("reading the profiler"))
                tracing.drain()
            with traced_pipeline(tracing, agent, pipeline) as stages:
                timings = run_test(each, stages, connection, hooks)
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


def peak_memory_bytes() -> int:
    """Return this process's peak resident memory. `ru_maxrss` would start from the parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
