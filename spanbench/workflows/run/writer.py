"""Creates a run folder, and keeps its `result.json` up to date however the run ends."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from spanbench.agents.lookup import get_backend
from spanbench.errors import RunError, SpanbenchError, exhausted_resource, one_line
from spanbench.harness.protocol.preparation import Prepared
from spanbench.harness.supervisor.process import Listener, Supervisor
from spanbench.store import layout
from spanbench.store.atomic import remove
from spanbench.store.result import Result, Setting, Status
from spanbench.store.run_folder import Run, create_folder, load, write_result
from spanbench.workflows.run.environment import describe_environment
from spanbench.workflows.run.plan import Plan

_UNFINISHED = "the run has not finished: it is still going, or its process was killed"
_RESERVE_BYTES = 128_000
"""This much disk is held until the run ends, so that its result can be saved on a full disk."""


class RunInterrupted(KeyboardInterrupt):
    """The user stopped a run. `folder` holds whatever had finished."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder


class RunWriter:
    """Owns one run folder and its result. Do all work on the run inside `recording()`.

    The writer is also the listener of the run's child processes. It stores their notes in the
    result before it passes them on.
    """

    supervisor: Supervisor
    """Starts the run's child processes. It exists once `prepare` has been called."""

    def __init__(
        self,
        plan: Plan,
        config: Mapping[str, Setting],
        listener: Listener,
        purpose: str | None = None,
    ) -> None:
        """Create the folder. If `purpose` is given, it replaces the scenario in the name."""
        words = (plan.manifest.name, plan.backend, purpose or plan.settings.scenario)
        self.folder = create_folder(plan.settings.out, "-".join(filter(None, words)))
        self.stage = ""
        """A prefix for the progress labels, such as `repeat 2 of 5`."""
        self.has_ended = False
        self._plan, self._listener = plan, listener
        self._phase = "starting"
        self._notes_are_muted = False
        self._scratch: Path | None = None
        self.result = Result(
            status="interrupted",
            error=_UNFINISHED,
            started_at=timestamp(),
            config=dict(config),
            environment=describe_environment(),
        )
        for note in plan.notes:
            self.note(note)
        with self.recording():
            self.save()

    def note(self, text: str) -> None:
        if not self._notes_are_muted and text not in self.result.notes:
            self.result.notes.append(text)
            self._listener.note(text)

    def progress(self, label: str, fraction: float | None, detail: str) -> None:
        self._phase = f"{self.stage}: {label.removeprefix('the ')}" if self.stage else label
        self._listener.progress(self._phase, fraction, detail)

    @contextmanager
    def muting_notes(self) -> Iterator[None]:
        self._notes_are_muted = True
        try:
            yield
        finally:
            self._notes_are_muted = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """If the block raises, end the run, save the error in its result, and raise again."""
        try:
            yield
        except KeyboardInterrupt:
            self.end("interrupted", f"interrupted during: {self._phase}")
            raise RunInterrupted(self.folder) from None
        except SpanbenchError as error:
            self._fail(error)
            raise
        except OSError as error:
            failure = RunError(f"{self._phase} failed: {one_line(error)}")
            failure.ran_out_of = exhausted_resource(error)
            self._fail(failure)
            raise failure from error
        except Exception as error:
            self.end("failed", f"internal error in spanbench: {one_line(error)}")
            raise

    def prepare(self, calibrates: bool = True) -> Prepared:
        """Fetch, check, convert and calibrate the model in a child, and record what it found."""
        plan, folder = self._plan, self.folder
        self._scratch = scratch = Path(tempfile.mkdtemp(prefix=".scratch-", dir=folder.absolute()))
        (scratch / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))
        self.supervisor = plan.supervisor(folder / layout.LOGS, scratch, self)
        job = replace(plan.prepare_job(folder, scratch), calibrates=calibrates)
        prepared = self.supervisor.run("prepare", job)
        environment, request = self.result.environment, prepared.system.model
        environment.gpu, environment.gpu_driver = prepared.gpu.name, prepared.gpu.driver
        environment.threads = plan.settings.threads
        environment.versions |= prepared.versions
        environment.model_fingerprint = request.model.fingerprint
        environment.data_fingerprint = prepared.data_fingerprint
        self.result.output_checks = prepared.output_checks
        self.result.trace_traits = get_backend(prepared.system.backend).trace_traits
        return prepared

    def save(self) -> None:
        write_result(self.folder, self.result)

    def finish(self, faults: Sequence[str] = ()) -> Run:
        """End a run whose passes all finished. Any fault makes it `invalid`."""
        self.end("invalid" if faults else "ok", "; ".join(faults) or None)
        return load(self.folder)

    def end(self, status: Status, error: str | None) -> None:
        """Remove the temporary files, and save the final status."""
        self.has_ended = True
        if self._scratch:
            remove(self._scratch)
        self.result.status, self.result.error = status, error
        try:
            self.save()
        except OSError as failure:
            problem = f"cannot write to {self.folder}: {failure.strerror}"
            if error and str(failure.strerror) not in error:
                problem = f"{error}; then {problem}"
            raise RunError(f"{problem}; its {layout.RESULT} is missing or out of date") from None

    def _fail(self, error: SpanbenchError) -> None:
        if isinstance(error, RunError) and self._disk_is_full(error):
            error.args = (f"{error.cause}; free space for {self.folder}, or choose another --out",)
            error.log = None
        error.folder = self.folder
        self.end("failed", str(error))

    def _disk_is_full(self, error: RunError) -> bool:
        with suppress(OSError):
            if shutil.disk_usage(self.folder).free < _RESERVE_BYTES:
                return True
        # The half-written file has been removed by now, so the disk may have room again.
        return exhausted_resource(error) == "disk"


def timestamp() -> str:
    """Return the local time in the form that `started_at` has."""
    return datetime.now().astimezone().isoformat(timespec="seconds")
