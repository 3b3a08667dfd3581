"""`doctor`: finds what works here, by running the embedded model on each backend and device."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow.compute as pc

from spanbench.agents.choice import can_run
from spanbench.agents.lookup import backend_names, backends_with, require_installed
from spanbench.analysis.trace.hardware import TOO_SHORT
from spanbench.conf.choices import TraceLevel
from spanbench.conf.settings import check_settings
from spanbench.errors import DeviceUnavailableError, InputError, SpanbenchError, unknown_name
from spanbench.harness.protocol.jobs import CuptiJob
from spanbench.harness.supervisor.process import Listener, Supervisor
from spanbench.models.reference import resolve_reference
from spanbench.report.terminal.diagnosis import BackendCheck, Check, DeviceCheck, Diagnosis
from spanbench.store.run_folder import Run
from spanbench.tracer.gpu import driver
from spanbench.workflows.run.environment import describe_environment
from spanbench.workflows.run.listeners import ProgressOnlyListener
from spanbench.workflows.trials.policies import run_model

_MODEL = "digits-mlp"
_TIMEOUT_S = 60
_WORKS = Check("works")
_SPAN_KIND_OF_LEVEL = {
    TraceLevel.APPLICATION: "batch",
    TraceLevel.MODEL: "predict",
    TraceLevel.FRAMEWORK: "layer",
    TraceLevel.LIBRARY: "op",
    TraceLevel.SYSTEM: "kernel",
    TraceLevel.HARDWARE: "batch",
}
_INTEL_VENDOR_ID = "0x8086"


def diagnose(backends: Sequence[str], device: str | None, listener: Listener) -> Diagnosis:
    for name in set(backends) - set(backend_names()):
        raise InputError(f"--backend: {unknown_name('backend', name, backend_names())}")
    served = backends_with(lambda backend: backend.describe_served)
    for name in set(backends) & set(served):
        raise InputError(f"--backend: {name} needs a server; check it with `spanbench run URL`")
    asked = device and check_settings(model=_MODEL, device=device).device
    versions = describe_environment().versions
    counters: dict[str, Check] = {}
    with tempfile.TemporaryDirectory(prefix="spanbench-doctor-") as scratch:
        devices = list(_devices(Path(scratch), listener))
        present = [each.device for each in devices if each.check.state == "works"]
        checks = []
        for backend in backends or [name for name in backend_names() if name not in served]:
            if problem := _why_not_tried(backend):
                checks.append(BackendCheck(backend, None, Check("unavailable", problem), {}))
                continue
            for each in [asked] if asked else present:
                check, run = _try_backend(backend, each, Path(scratch), listener)
                checks.append(check)
                if run and run.trace and run.trace.hardware:
                    versions |= run.environment.versions
                    counters |= _counters(run, on_gpu=each.startswith("cuda"))
    return Diagnosis(versions, devices, checks, counters)


def _devices(scratch: Path, listener: Listener) -> Iterator[DeviceCheck]:
    yield DeviceCheck("cpu", describe_environment().cpu, _WORKS)
    try:
        names = [driver.device_name(ordinal) for ordinal in range(driver.device_count())]
    except driver.CudaDriverError as reason:
        names = []
        yield DeviceCheck("cuda", None, Check("unavailable", str(reason)))
    supervisor = Supervisor(scratch, scratch, listener, 1, _TIMEOUT_S, _TIMEOUT_S)
    for ordinal, name in enumerate(names):
        try:
            problem = supervisor.run("cupti", CuptiJob(ordinal)).problem
        except SpanbenchError as error:
            cupti = Check("broken", error.cause)
        else:
            cupti = Check("unavailable", problem) if problem else _WORKS
        yield DeviceCheck(f"cuda:{ordinal}", name, _WORKS, cupti)
    vendors = Path("/sys/class/drm").glob("renderD*/device/vendor")
    if any(path.read_text().strip() == _INTEL_VENDOR_ID for path in vendors):
        yield DeviceCheck("xpu", "an Intel GPU", _WORKS)
    else:
        yield DeviceCheck("xpu", None, Check("unavailable", "no Intel GPU was found"))


def _why_not_tried(backend: str) -> str | None:
    try:
        require_installed(backend)
    except InputError as error:
        return str(error)
    return None if can_run(backend, resolve_reference(_MODEL)) else f"it cannot load {_MODEL}"


def _try_backend(
    backend: str, device: str, scratch: Path, listener: Listener
) -> tuple[BackendCheck, Run | None]:
    settings = check_settings(
        model=_MODEL,
        backend=backend,
        device=device,
        count=8,
        duration=0.01,
        trace_level="full",
        trace_scored=True,
        timeout=_TIMEOUT_S,
        out=tempfile.mkdtemp(dir=scratch),
    )
    try:
        run = run_model(settings, ProgressOnlyListener(listener, f"trying {backend} on {device}"))
    except DeviceUnavailableError as error:
        return BackendCheck(backend, device, Check("unavailable", error.reason), {}), None
    except SpanbenchError as error:
        return BackendCheck(backend, device, Check("broken", error.cause), {}), None
    return BackendCheck(backend, device, _WORKS, dict(_levels(run))), run


def _levels(run: Run) -> Iterator[tuple[str, Check]]:
    """Check each trace level. A level works if the trace has a span of its kind with a parent."""
    spans = run.spans()
    kinds = set(pc.unique(spans.filter(pc.is_valid(spans["parent_id"]))["kind"]).to_pylist())
    for level, kind in _SPAN_KIND_OF_LEVEL.items():
        if run.trace and (why := run.trace.unavailable.get(level)):
            yield level.value, Check("unavailable", why)
        else:
            yield (
                level.value,
                _WORKS if kind in kinds else Check("broken", f"the trace has no {kind} span"),
            )


def _counters(run: Run, on_gpu: bool) -> dict[str, Check]:
    """Check each hardware counter. Energy per sample is left out, as it needs a longer run."""
    readings = (run.trace and run.trace.hardware) or {}
    return {
        name: Check("unavailable", reading.unavailable)
        if reading.unavailable and reading.unavailable != TOO_SHORT
        else _WORKS
        for name, reading in readings.items()
        if (on_gpu or name.startswith("cpu.")) and reading.unit != "J"
    }
