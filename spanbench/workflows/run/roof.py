"""Gives a traced run the machine's peak FLOP/s and bandwidth, which are measured once and cached.

A reading can be too low but not too high, so the cache keeps the best of each figure. A reading
from a busy machine is repeated as soon as the machine is quiet. A machine can also be slow with no
visible load, so two later runs repeat even a quiet reading.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from spanbench.analysis.trace.limits import product_dtypes
from spanbench.conf.choices import TraceLevel
from spanbench.errors import RunError, SpanbenchError
from spanbench.harness.protocol.roof import RoofJob
from spanbench.harness.supervisor.other_load import LoadWatch
from spanbench.harness.supervisor.process import Supervisor
from spanbench.store import layout
from spanbench.store.atomic import replacing
from spanbench.store.cache import fingerprint
from spanbench.store.cache_space import MODEL_MARK, MODELS, cache_folder
from spanbench.store.result import Result, setting
from spanbench.store.roof import Roof

QUIET_READINGS = 3
READING_INTERVAL_S = 600

_Key = TypeVar("_Key")


class _Cached(BaseModel):
    roof: Roof
    quiet_readings: int
    measured_at_s: float
    backends: set[str]
    """Each backend measures once, because its products may be the fastest."""


def add_roof(result: Result, supervisor: Supervisor, folder: Path) -> None:
    """Set `result.roof` if the trace has operators' costs. A failure costs only the roof."""
    if not (result.trace and TraceLevel.parse(result.trace.level).includes(TraceLevel.LIBRARY)):
        return
    if (dtypes := product_dtypes(folder / layout.TRACE, result)) is None:
        return
    device, machine = str(setting(result, "device") or "cpu"), result.environment
    threads = min(supervisor.threads, machine.cpu_count or 1) if device == "cpu" else 1
    job = RoofJob(setting(result, "backend"), device, threads, tuple(sorted({"float32", *dtypes})))
    hardware = (machine.host, machine.cpu, machine.cpu_count, machine.gpu, device)
    key = fingerprint(hardware, threads, job.dtypes)
    path = cache_folder() / MODELS / f"roof-{key[:16]}" / "roof.json"
    cached = _read(path)
    if cached is None or job.backend not in cached.backends or _is_due(cached, threads):
        try:
            cached = _measure(job, replace(supervisor, threads=threads), cached)
        except SpanbenchError as error:
            supervisor.listener.note(f"the machine's limits were not measured: {error}")
        else:
            _write(path, cached)
    result.roof = cached.roof if cached else None


def _is_due(cached: _Cached, threads: int) -> bool:
    is_old = abs(time.time() - cached.measured_at_s) > READING_INTERVAL_S
    if not cached.quiet_readings:
        return is_old or not LoadWatch().competing_cores(threads)
    return is_old and cached.quiet_readings < QUIET_READINGS


def _measure(job: RoofJob, supervisor: Supervisor, earlier: _Cached | None) -> _Cached:
    supervisor.logs.mkdir(exist_ok=True)
    watch = LoadWatch()
    reading = supervisor.run("roof", job)
    quiet_readings = int(not watch.competing_cores(job.threads))
    flops_per_s, bytes_per_s = reading.flops_per_s, dict(reading.bytes_per_s)
    if not flops_per_s:
        raise RunError(f"the {job.backend} backend could not multiply matrices on {job.device}")
    if earlier:
        flops_per_s = _best(flops_per_s, earlier.roof.flops_per_s)
        bytes_per_s = _best(bytes_per_s, earlier.roof.bytes_per_s)
        quiet_readings += earlier.quiet_readings
    roof = Roof(flops_per_s=flops_per_s, bytes_per_s=bytes_per_s, busy=not quiet_readings)
    backends = {job.backend, *(earlier.backends if earlier else ())}
    return _Cached(
        roof=roof, quiet_readings=quiet_readings, measured_at_s=time.time(), backends=backends
    )


def _best(new: Mapping[_Key, float], old: Mapping[_Key, float]) -> dict[_Key, float]:
    return {key: max(new.get(key, 0), old.get(key, 0)) for key in (*new, *old)}


def _read(path: Path) -> _Cached | None:
    with suppress(OSError, ValueError):
        return _Cached.model_validate_json(path.read_bytes())
    return None


def _write(path: Path, cached: _Cached) -> None:
    """Save the reading where `spanbench cache` finds it. A read-only cache goes without."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        (path.parent / MODEL_MARK).touch()
        with replacing(path) as partial:
            partial.write_text(cached.model_dump_json(), encoding="utf-8")
