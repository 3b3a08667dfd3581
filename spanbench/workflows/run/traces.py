"""Saves a traced pass's spans, and the supervisor's readings, in the run folder."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanbench.analysis.trace.hardware import summarise_hardware
from spanbench.analysis.trace.intervals import Cover
from spanbench.conf.choices import Scenario, TraceLevel
from spanbench.datasets.base import Array
from spanbench.harness.protocol.jobs import Traced, TraceJob
from spanbench.harness.protocol.requests import ClientLog
from spanbench.harness.supervisor.process import Supervisor
from spanbench.store import layout
from spanbench.store.tables import write_table
from spanbench.store.trace_result import GpuTrace, Overhead, Trace
from spanbench.tracer.recording import Recording
from spanbench.tracer.request_spans import build_request_spans, choose_requests
from spanbench.tracer.spans import build_spans


def store_trace(
    folder: Path, job: TraceJob, traced: Traced, scenario: Scenario, drawn: tuple[int, ...] = ()
) -> Trace:
    recording = Recording.load(Path(job.recording_path))
    if drawn:
        in_dataset = np.take(drawn, recording.query_sample_index)
        recording = replace(recording, query_sample_index=in_dataset)
    spans = build_spans(
        recording,
        queued=scenario is not Scenario.SINGLE_STREAM,
        one_sample_queries=_has_one_sample_queries(scenario),
        keep_operators=job.level.includes(TraceLevel.LIBRARY),
    )
    write_table(folder / layout.TRACE, spans.table)
    overhead, sampled = traced.overhead, recording.batch_sampled.tolist()
    readings = [
        each if is_sampled else {}
        for each, is_sampled in zip(recording.batch_readings, sampled, strict=False)
    ]
    counts: dict[str, Any] = recording.counts | {"sampled_batches": sum(sampled)} if sampled else {}
    return Trace(
        level=job.level.value,
        spans=spans.table.num_rows,
        dropped=recording.dropped,
        orphans=spans.orphans,
        overhead=Overhead(**asdict(overhead), batch_size=job.batch_size) if overhead else None,
        unavailable=traced.unavailable,
        scored=job.scored_batches is not None,
        **counts,
        server_qps=traced.server_qps,
        gpu=describe_gpu(spans.table, recording.gpu_origin),
        hardware=(
            summarise_hardware(
                folder, replace(recording, batch_readings=readings), traced.unavailable_counters
            )
            if job.level.includes(TraceLevel.HARDWARE)
            else None
        ),
    )


def store_request_trace(
    folder: Path,
    job: TraceJob,
    requests: dict[str, Array],
    client: ClientLog,
    scenario: Scenario,
    drawn: tuple[int, ...],
) -> Trace:
    """Save a served model's trace, which ends where the server's own spans would begin."""
    if drawn:
        requests = requests | {"sample": np.take(drawn, requests["sample"])}
    causes = [failure.cause for failure in client.failures]
    one_sample_queries = _has_one_sample_queries(scenario)
    kept = choose_requests(requests, job.retention, one_sample_queries)
    spans = build_request_spans(kept.requests, causes, one_sample_queries)
    write_table(folder / layout.TRACE, spans)
    deeper = (TraceLevel.FRAMEWORK, TraceLevel.LIBRARY, TraceLevel.SYSTEM, TraceLevel.HARDWARE)
    why = "the model runs in the server, which can export spans of its own"
    return Trace(
        level=job.level.value,
        spans=spans.num_rows,
        dropped=0,
        orphans=0,
        overhead=None,
        unavailable={level.value: why for level in deeper if job.level.includes(level)},
        scored=job.scored_batches is not None,
        queries=kept.queries,
        batches=kept.batches,
        sampled_batches=kept.sampled_batches,
        slowest_queries=kept.slowest_queries,
    )


def busy_share(batches: dict[str, Array]) -> float:
    """Return the share of Offline's query in which at least one of these batches was running."""
    latency_ns = int(batches["end_ns"].max() - batches["issued_ns"].min())
    return Cover(batches["start_ns"], batches["end_ns"]).length / latency_ns


def _has_one_sample_queries(scenario: Scenario) -> bool:
    return scenario is Scenario.SINGLE_STREAM or scenario.is_queued


def describe_gpu(spans: pa.Table, origin: dict[str, Any]) -> GpuTrace | None:
    if not origin:
        return None
    work = spans.filter(pc.is_in(spans["kind"], pa.array(["kernel", "memcpy", "memset"])))
    kernels = work.filter(pc.equal(work["kind"], "kernel")).num_rows
    return GpuTrace(kernels=kernels, unlaunched=work["parent_id"].null_count, **origin)


def store_readings(folder: Path, supervisor: Supervisor) -> None:
    """Save the memory and energy that the supervisor sampled during the latest pass."""
    memory = np.array(supervisor.memory, dtype=np.int64).reshape(-1, 2)
    write_table(
        folder / layout.MEMORY, pa.table({"time_ns": memory[:, 0], "resident_bytes": memory[:, 1]})
    )
    if supervisor.energy:
        time_ns, energy_j = zip(*supervisor.energy, strict=True)
        write_table(folder / layout.ENERGY, pa.table({"time_ns": time_ns, "energy_j": energy_j}))
