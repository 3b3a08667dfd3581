"""`run`: prepare, then each pass, with `result.json` kept true at every step."""

import tempfile
from datetime import datetime
from pathlib import Path
from typing import Protocol

from spanbench.conf.choices import Mode
from spanbench.conf.settings import RunSettings
from spanbench.errors import RunError, SpanbenchError, one_line
from spanbench.harness.preparation import Prepared, prepare
from spanbench.harness.supervisor import Listener, Supervisor
from spanbench.store import layout
from spanbench.store.result import Result, Status
from spanbench.store.run_folder import Run, create_folder, load, write_result
from spanbench.workflows.config import describe_config
from spanbench.workflows.environment import describe_environment
from spanbench.workflows.passes import Passes
from spanbench.workflows.plan import Plan, plan_run

_UNFINISHED = "the run has not finished: it is still going, or its process was killed"


class RunListener(Listener, Protocol):
    def planned(self, result: Result, estimates_s: dict[str, float]) -> None:
        """Calibration is done, and the passes are about to start."""


class RunInterrupted(KeyboardInterrupt):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder


def run_model(settings: RunSettings, listener: RunListener) -> Run:
    """Returns for a run that finished, VALID or not. Any error raised names its run folder."""
    plan = plan_run(settings)
    label = "-".join(filter(None, (plan.manifest.name, plan.backend, settings.scenario)))
    folder = create_folder(settings.out, label)
    record = _Record(plan, folder, listener)
    try:
        record.save()
        with tempfile.TemporaryDirectory(prefix=".scratch-", dir=folder.absolute()) as scratch:
            _run_passes(plan, record, Path(scratch))
    except KeyboardInterrupt:
        record.finish("interrupted", f"interrupted during: {record.phase}")
        raise RunInterrupted(folder) from None
    except SpanbenchError as error:
        error.folder = folder
        record.finish("failed", str(error))
        raise
    except OSError as error:
        failure = RunError(f"{record.phase} failed: {one_line(error)}")
        failure.folder = folder
        record.finish("failed", str(failure))
        raise failure from error
    except Exception as error:
        record.finish("failed", f"a fault in spanbench: {one_line(error)}")
        raise
    shortfalls = _shortfalls(record.result)
    record.finish("invalid" if shortfalls else "ok", "; ".join(shortfalls) or None)
    return load(folder)


class _Record:
    """The result so far. It hears what the passes say, and passes that on."""

    def __init__(self, plan: Plan, folder: Path, listener: RunListener) -> None:
        self.folder, self.listener = folder, listener
        self.phase = "starting"
        self.result = Result(
            status="interrupted",
            error=_UNFINISHED,
            started_at=datetime.now().astimezone().isoformat(timespec="seconds"),
            config=describe_config(plan, None, plan.loadgen),
            environment=describe_environment(),
        )
        for note in plan.notes:
            self.note(note)

    def note(self, text: str) -> None:
        if text not in self.result.notes:
            self.result.notes.append(text)
            self.listener.note(text)

    def progress(self, label: str, fraction: float | None, detail: str) -> None:
        self.phase = label
        self.listener.progress(label, fraction, detail)

    def save(self) -> None:
        write_result(self.folder, self.result)

    def finish(self, status: Status, error: str | None) -> None:
        self.result.status, self.result.error = status, error
        try:
            self.save()
        except OSError as failure:
            cause = f"{error}; then " if error else ""
            raise RunError(f"{cause}cannot write to {self.folder}: {failure.strerror}") from None


def _run_passes(plan: Plan, record: _Record, scratch: Path) -> None:
    settings, result, folder = plan.settings, record.result, record.folder
    supervisor = Supervisor(
        folder / layout.LOGS, scratch, record, plan.threads, settings.timeout, settings.load_timeout
    )
    prepared = supervisor.run("prepare", prepare, plan.prepare_job(folder, scratch))
    _add_to_environment(result, prepared)
    passes = Passes(plan, prepared, supervisor, folder)
    result.config = describe_config(plan, passes.prepared, passes.main.loadgen)
    record.save()
    record.listener.planned(result, passes.estimates_s())
    if settings.mode is not Mode.ACCURACY:
        scored = passes.performance()
        result.performance, result.trace = scored.performance, scored.trace
        result.config = describe_config(plan, passes.prepared, passes.main.loadgen)
        record.save()
    if settings.mode is not Mode.PERFORMANCE:
        result.accuracy = passes.accuracy()
        record.save()
    if passes.traces_separately:
        result.trace = passes.trace()


def _add_to_environment(result: Result, prepared: Prepared) -> None:
    environment, request = result.environment, prepared.system.model
    environment.gpu = prepared.gpu_name
    environment.threads = request.threads
    environment.versions |= prepared.versions
    environment.model_fingerprint = request.model.fingerprint
    environment.data_fingerprint = prepared.data_fingerprint


def _shortfalls(result: Result) -> list[str]:
    shortfalls = list(result.performance.reasons) if result.performance else []
    if result.accuracy and (target := result.accuracy.target) and not target.met:
        score = result.accuracy.metrics[target.metric]
        shortfalls.append(f"{target.metric} is {score:.3f}, under its target {target.minimum:.3f}")
    return shortfalls
