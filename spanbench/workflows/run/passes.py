"""Runs the performance, accuracy and traced passes, and saves their files in the run folder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from spanbench.accuracy.base import Score
from spanbench.conf.choices import Mode, Rules, Scenario, TraceLevel
from spanbench.conf.option_values import switch
from spanbench.conf.settings import RunSettings
from spanbench.datasets.base import Array
from spanbench.errors import InputError
from spanbench.harness.protocol.events import Phase
from spanbench.harness.protocol.jobs import AccuracyJob, TimedJob, TimedOutcome, TraceJob
from spanbench.harness.protocol.loadgen_test import WARM_UP_CALLS, LoadGenTest
from spanbench.harness.protocol.preparation import Prepared
from spanbench.harness.protocol.requests import read_requests
from spanbench.harness.protocol.system import COPYING_NOTE
from spanbench.harness.protocol.timings import read_arrivals_ns, read_timings
from spanbench.harness.rules.drawing import draw_evenly, skipping
from spanbench.harness.rules.official import departures
from spanbench.harness.rules.performance import read_performance, with_request_figures
from spanbench.harness.rules.request_figures import Successes
from spanbench.harness.rules.sizing import (
    PassLength,
    Sized,
    planned_length,
    size_accuracy,
    size_performance,
    size_traced,
    traced_limit_s,
)
from spanbench.harness.rules.verdict import finished_too_soon
from spanbench.harness.supervisor.other_load import competing_cores
from spanbench.harness.supervisor.process import Supervisor
from spanbench.store import layout
from spanbench.store.detail_log import read_detail_log
from spanbench.store.result import Accuracy, Performance
from spanbench.store.tables import write_table
from spanbench.store.trace_result import Trace
from spanbench.tracer.flight import Retention
from spanbench.tracer.overhead import BUDGET_NS, MIN_PAIRS
from spanbench.tracer.recorder import LARGE_SAMPLE
from spanbench.workflows.run.accuracy_targets import check_accuracy, write_accuracy_text
from spanbench.workflows.run.plan import Plan
from spanbench.workflows.run.served import store_requests
from spanbench.workflows.run.traces import (
    busy_share,
    store_readings,
    store_request_trace,
    store_trace,
)

MAX_RESIZES = 2
_PROCESS_START_S = 1.0
_DEFAULT_RETENTION = Retention(sample_size=2_000, sample_spans=500_000)
"""This keeps a trace quick to store and to read, when the user has not asked for a size."""


def traces_separately(settings: RunSettings) -> bool:
    """Return whether the run has a traced pass of its own, after the scored one."""
    return settings.trace_level is not TraceLevel.NONE and not settings.trace_scored


def samples_within_limit(plan: Plan, prepared: Prepared) -> int:
    """Return how many samples an accuracy pass can load and answer within `--max-duration`."""
    if not (limit_s := plan.settings.max_duration):
        return prepared.sample_count
    one_sample = size_accuracy(plan.loadgen, prepared.calibration, prepared.system.serving, 1)
    return max(1, int(limit_s / (one_sample.expected_s + prepared.sample_load_s)))


@dataclass(frozen=True)
class ScoredPass:
    """A performance pass's score, and its trace if it ran with --trace-scored."""

    performance: Performance
    trace: Trace | None


class Passes:
    """The passes of a prepared model, sized from its calibration. Each runs in a new child."""

    def __init__(
        self, plan: Plan, prepared: Prepared, supervisor: Supervisor, folder: Path
    ) -> None:
        self._plan, self._settings, self.prepared = plan, plan.settings, prepared
        self._supervisor, self._folder = supervisor, folder.absolute()
        self._serving, self._calibration = prepared.system.serving, prepared.calibration
        self._wanted_accuracy_count = min(
            prepared.sample_count,
            plan.loadgen.values["accuracy_sample_count_override"] or prepared.sample_count,
        )
        self._accuracy_count = min(
            self._wanted_accuracy_count, samples_within_limit(plan, prepared)
        )
        self._typical_batch_size = (
            1 if plan.settings.scenario is Scenario.SERVER else self._serving.max_batch_size
        )
        if plan.settings.trace_level.includes(TraceLevel.HARDWARE):
            supervisor.gpu_uuid = prepared.gpu.uuid
        self._loadgen = plan.loadgen.copy()
        self._fit_sample_counts()
        self._accuracy = size_accuracy(
            self._loadgen, self._calibration, self._serving, self._accuracy_count
        )
        scores_performance = plan.settings.mode is not Mode.ACCURACY
        if scores_performance:
            self._note_subset("timing uses", prepared.loaded_count)
        self.main = self._size_performance() if scores_performance else self._accuracy
        """The sizing of the pass whose LoadGen settings are reported in the result."""
        self._scored = planned_length(self.main, self._calibration) if scores_performance else None
        # The result lists these too, but the user should know before a ten-minute pass starts.
        if plan.settings.rules is Rules.MLPERF and (found := self._departures()):
            supervisor.listener.note(f"this will not be an MLPerf result: {', '.join(found)}")

    def estimates_s(self) -> dict[str, float]:
        """Return the expected time of each pass that will run, by its name."""
        prepared, serving, mode = self.prepared, self._serving, self._settings.mode
        sample_s = serving.workers / self._calibration.samples_per_second
        if self._plan.source.url:
            sample_s = min(sample_s, self._calibration.query_ns / 1e9)
        largest = serving.max_batch_size
        sizes = range(1, largest + 1) if self._settings.scenario is Scenario.SERVER else [largest]
        start_s = _PROCESS_START_S + prepared.load_s
        set_up_s = start_s + prepared.loaded_count * prepared.sample_load_s
        # Padded samples are warmed up at one length for each power of two.
        shapes = prepared.shape_count.bit_length() if serving.pad_values else prepared.shape_count
        warmed = largest if serving.generates else shapes * sum(sizes)
        set_up_s += WARM_UP_CALLS * warmed * sample_s
        overhead_s = max(BUDGET_NS / 1e9, 2 * (MIN_PAIRS + 1) * self._typical_batch_size * sample_s)
        estimates = {}
        if mode is not Mode.ACCURACY:
            estimates["performance"] = set_up_s + self.main.expected_s
        if mode is not Mode.PERFORMANCE:
            loading_s = self._accuracy_count * prepared.sample_load_s
            estimates["accuracy"] = start_s + loading_s + self._accuracy.expected_s
        if traces_separately(self._settings):
            estimates["trace"] = set_up_s + overhead_s + self._size_traced().expected_s
        return estimates

    def performance(self, keep: Callable[[Performance], None] = lambda _: None) -> ScoredPass:
        """Run the performance pass, and repeat it with more queries if it ended too soon.

        `keep` is given the score as soon as it is known, because saving the rest can still fail.
        """
        logs = self._folder / layout.UNFINISHED
        trace = self._trace_job(self._expected_batches()) if self._settings.trace_scored else None
        for resizes_left in range(MAX_RESIZES, -1, -1):
            outcome, batches = self._timed(
                "performance", "the performance pass", self.main, logs, trace
            )
            log = read_detail_log(logs / layout.DETAIL_LOG)
            performance = read_performance(
                log,
                batches,
                outcome,
                self.main,
                self._calibration,
                self._serving.max_batch_delay_ms,
                self._departures(),
            )
            # A pass with failures is never repeated, as that would hide them.
            has_failures = outcome.client and outcome.client.failures
            may_grow = resizes_left and not self.main.cut_reason and not has_failures
            if not (may_grow and finished_too_soon(log, self.main.loadgen)):
                break
            self._resize_after(performance)
        requests = read_requests(self._timings_path, outcome.wall_clock_offset_ns)
        arrivals_ns = read_arrivals_ns(self._timings_path) + outcome.wall_clock_offset_ns
        if len(requests["end_ns"]):
            performance = self._with_requests(performance, requests, outcome)
        elif len(arrivals_ns):
            ends_ns = np.repeat(batches["end_ns"], batches["size"])
            queries = {"issued_ns": arrivals_ns, "end_ns": ends_ns}
            performance = self._with_requests(performance, queries, outcome)
        performance.planned_memory_bytes = self.prepared.planned_memory_bytes
        if len(usage := self._supervisor.usage) == 2 and not outcome.client:
            on_cpu = self.prepared.system.model.device == "cpu"
            threads = (self._plan.threads if on_cpu else 1) * self._serving.workers
            performance.competing_cores = competing_cores(usage[0], usage[1], threads)
        logs.rename(self._folder / layout.PERFORMANCE)
        keep(performance)
        is_one_query = self._settings.scenario is Scenario.OFFLINE
        count = performance.samples if is_one_query else performance.queries
        self._scored = PassLength(count, performance.duration_s)
        write_table(self._folder / layout.BATCHES, pa.table(batches))
        if len(arrivals_ns):
            write_table(self._folder / layout.ARRIVALS, pa.table({"issued_ns": arrivals_ns}))
        if len(requests["end_ns"]):
            if drawn := self.prepared.system.drawn:
                requests["sample"] = np.take(drawn, requests["sample"])
            store_requests(self._folder, requests, outcome.client)
        if outcome.client:
            # The memory of our client says nothing about the model.
            self._supervisor.memory.clear()
        store_readings(self._folder, self._supervisor)
        self._typical_batch_size = int(np.median(batches["size"]))
        return ScoredPass(performance, self._store_trace(trace, outcome, batches))

    def accuracy(self) -> Accuracy:
        return self.judged(self.answer_samples())

    def answer_samples(self, is_scored: bool = True) -> Score:
        """Run the accuracy pass. Without `is_scored` it only logs answers, and needs no labels."""
        prepared = self.prepared
        test = self._test(self._accuracy, logs := self._folder / layout.UNFINISHED)
        self._note_subset("accuracy is scored on", count := self._accuracy_count)
        drawn = draw_evenly(count, prepared.sample_count, self._plan.sample_seed)
        drawn = skipping(prepared.held_out_samples, drawn, count)
        job = AccuracyJob(
            replace(prepared.system, drawn=drawn),
            replace(test, accuracy=True, sample_count=count),
            is_scored,
        )
        score = self._supervisor.run("accuracy", job)
        write_accuracy_text(logs / Path(layout.ACCURACY_TEXT).name, score)
        logs.rename(self._folder / layout.ACCURACY)
        return score

    def judged(self, score: Score) -> Accuracy:
        subset, plan = self._accuracy_count < self.prepared.dataset_size, self._plan
        note = self._supervisor.listener.note
        return check_accuracy(score, subset, plan.manifest, plan.dataset, note)

    def accuracy_faults(self) -> list[str]:
        """Return a fault if `--max-duration` leaves samples out of the accuracy pass."""
        count, wanted = self._accuracy_count, self._wanted_accuracy_count
        if count == wanted:
            return []
        return [f"--max-duration left time to score only {count:,} of {wanted:,} samples"]

    def trace(self) -> Trace | None:
        job = self._trace_job(scored_batches=None)
        # This pass has no minimum duration, so LoadGen's verdict in its logs would only mislead.
        logs = self._supervisor.scratch / "trace"
        outcome, batches = self._timed("trace", "the traced pass", self._size_traced(), logs, job)
        return self._store_trace(job, outcome, batches)

    def _with_requests(
        self, performance: Performance, table: dict[str, Array], outcome: TimedOutcome
    ) -> Performance:
        requests, settings = Successes(table), self._settings
        notes: list[str] = []
        if settings.concurrency and not (outcome.client and outcome.client.failures):
            notes += requests.notes_on_load(settings.concurrency, performance.duration_s)
        if outcome.client and requests.has_tokens:
            is_cached = settings.shared_prefix_tokens or switch(settings.options, "reuse_prompts")
            notes += requests.notes_on_streams(settings.output_tokens or 0, bool(is_cached))
        for note in notes:
            self._supervisor.listener.note(note)
        return with_request_figures(
            performance, requests, outcome.client, settings, self.main.loadgen
        )

    def _note_subset(self, opening: str, count: int) -> None:
        if count < (total := self.prepared.sample_count):
            how = "the first ones" if self._plan.sample_seed is None else "drawn evenly from all"
            self._supervisor.listener.note(f"{opening} {count:,} of {total:,} samples, {how}")

    def _departures(self) -> list[str]:
        plan = self._plan
        return departures(self._settings, plan.manifest, plan.dataset, self.main.loadgen)

    def _fit_sample_counts(self) -> None:
        """Limit the sample counts to the data. LoadGen would too, but it logs the larger values."""
        loadgen, loaded_count = self._loadgen, self.prepared.loaded_count
        if loadgen.values["performance_sample_count_override"] != loaded_count:
            loadgen.set("default", performance_sample_count_override=loaded_count)
        if loadgen.values["accuracy_sample_count_override"] != self._accuracy_count:
            loadgen.set("default", accuracy_sample_count_override=0)
        if loadgen.values["performance_issue_same"] and (
            loadgen.values["performance_issue_same_index"] >= loaded_count
        ):
            raise InputError(f"in user.conf, set performance_issue_same_index below {loaded_count}")

    def _size_performance(self) -> Sized:
        sized = size_performance(
            self._loadgen,
            self._calibration,
            self._serving,
            self.prepared.loaded_count,
            self._settings.max_duration,
        )
        for note in sized.notes:
            self._supervisor.listener.note(note)
        return sized

    def _size_traced(self) -> Sized:
        queries, limit_s = self._settings.trace_queries, self._settings.max_duration
        return size_traced(
            self._loadgen, self._calibration, self._serving, queries, limit_s, self._scored
        )

    def _resize_after(self, performance: Performance) -> None:
        self._supervisor.listener.note(
            f"a pass ran out of queries after {performance.duration_s:.3g} s, because the model "
            "was faster than in calibration; it was repeated with more queries"
        )
        speed_up = performance.samples_per_second / self._calibration.samples_per_second
        self._calibration = replace(
            self._calibration,
            query_ns=self._calibration.query_ns / speed_up,
            samples_per_second=performance.samples_per_second,
        )
        self.main = self._size_performance()

    def _test(self, sized: Sized, logs: Path) -> LoadGenTest:
        prepared = self.prepared
        return LoadGenTest(
            sized.loadgen.scenario,
            sized.loadgen.values,
            prepared.sample_count,
            prepared.loaded_count,
            str(logs),
        )

    @property
    def _timings_path(self) -> Path:
        return self._supervisor.scratch / "timings"

    def _timed(
        self, name: str, label: str, sized: Sized, logs: Path, trace: TraceJob | None
    ) -> tuple[TimedOutcome, dict[str, Array]]:
        """Run one LoadGen test. Return its outcome, and its batches' timings in Unix time."""
        timings_path = self._timings_path
        phase = Phase(label, expected_s=sized.expected_s)
        job = TimedJob(
            self.prepared.system, self._test(sized, logs), phase, str(timings_path), trace
        )
        outcome = self._supervisor.run(name, job)
        if outcome.samples_changed and not self._serving.copy_inputs:
            # The model overwrote samples that the first calls had not tried, so these timings
            # are void. The pass runs again, and gives the model a copy of each input.
            self._supervisor.listener.note(COPYING_NOTE)
            self._serving = replace(self._serving, copy_inputs=True)
            system = replace(self.prepared.system, serving=self._serving)
            self.prepared = replace(self.prepared, system=system)
            return self._timed(name, label, sized, logs, trace)
        batches = read_timings(timings_path)
        for column in ("issued_ns", "start_ns", "end_ns"):
            batches[column] = batches[column] + outcome.wall_clock_offset_ns
        return outcome, batches

    def _expected_batches(self) -> int:
        per_second = self._calibration.samples_per_second / self._serving.max_batch_size
        per_second = self.main.loadgen.values.get("server_target_qps", per_second)
        return max(1, round(per_second * self.main.expected_s))

    def _trace_job(self, scored_batches: int | None) -> TraceJob:
        settings, limit_s = self._settings, None
        is_default = scored_batches is None and not settings.trace_queries
        if is_default and self._scored:
            limit_s = traced_limit_s(self._scored, self._calibration)
            limit_s = min(limit_s, settings.max_duration or limit_s)
        per_query = self._loadgen.values.get("multi_stream_samples_per_query", 1)
        retention = replace(
            LARGE_SAMPLE if settings.trace_queries else _DEFAULT_RETENTION,
            queued=settings.scenario.is_queued,
            samples_per_query=None if settings.scenario is Scenario.OFFLINE else per_query,
        )
        path = str(self._supervisor.scratch / "recording.npz")
        return TraceJob(
            settings.trace_level, path, self._typical_batch_size, scored_batches, retention, limit_s
        )

    def _store_trace(
        self, job: TraceJob | None, outcome: TimedOutcome, batches: dict[str, Array]
    ) -> Trace | None:
        drawn, scenario = self.prepared.system.drawn, self._settings.scenario
        if job and outcome.client:
            requests = read_requests(self._timings_path, outcome.wall_clock_offset_ns)
            if outcome.client.failures and job.scored_batches is None:
                failures = outcome.client.describe_failures()
                self._supervisor.listener.note(f"requests failed in the traced pass: {failures}")
            trace = store_request_trace(
                self._folder, job, requests, outcome.client, scenario, drawn
            )
        elif job and outcome.traced:
            self._supervisor.listener.progress("building the trace", None, "")
            trace = store_trace(self._folder, job, outcome.traced, scenario, drawn)
        else:
            return None
        if scenario is Scenario.OFFLINE and trace.is_sampled:
            trace.busy_share = busy_share(batches)
        return trace
