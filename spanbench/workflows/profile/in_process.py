"""`with spanbench.profile(model)`: traces the user's own calls, in the user's own process."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from spanbench.agents.devices import identify_gpu
from spanbench.agents.live import LiveAgent, live_agent
from spanbench.agents.lookup import get_backend
from spanbench.analysis.table import Table
from spanbench.analysis.views.registry import RunViews
from spanbench.conf.choices import Scenario, TraceLevel
from spanbench.conf.paths import user_path
from spanbench.errors import InputError, one_line
from spanbench.harness.instruments.tracing import Tracing
from spanbench.harness.protocol.jobs import TraceJob
from spanbench.harness.supervisor.other_load import LoadWatch
from spanbench.harness.supervisor.process import Supervisor
from spanbench.report.tables.formats import table_json
from spanbench.report.terminal.tables import TableOutput
from spanbench.store import layout
from spanbench.store.result import Result, Setting
from spanbench.store.run_folder import Run, create_folder, load, write_result
from spanbench.workflows.profile.in_child import default_level, first_view
from spanbench.workflows.run.environment import describe_environment, usable_cores
from spanbench.workflows.run.roof import add_roof
from spanbench.workflows.run.traces import store_trace
from spanbench.workflows.run.writer import timestamp

_ROOF_TIMEOUT_S = 120
_one_at_a_time = threading.Lock()


class Profile:
    """The trace that a `with spanbench.profile` block recorded. Read it after the block ends."""

    def __init__(self) -> None:
        self._run: Run | None = None

    @property
    def run(self) -> Run:
        """The run folder, which `spanbench show`, `report` and `export` read."""
        if self._run is None:
            raise InputError("a profile can be read only after its `with` block has ended normally")
        return self._run

    def show(
        self,
        by: str | None = None,
        *,
        group: str | None = None,
        depth: int | None = None,
        top: int | None = None,
        sort: str | None = None,
    ) -> None:
        """Print a table. Each argument is the flag of `spanbench show`."""
        TableOutput(top, sort).write(self._table(by, group, depth))

    def rows(
        self, by: str | None = None, *, group: str | None = None, depth: int | None = None
    ) -> list[dict[str, Any]]:
        """Return a table's rows, with the keys that `spanbench show --json` gives them."""
        return list(table_json(self._table(by, group, depth))["rows"])

    def _table(self, by: str | None, group: str | None, depth: int | None) -> Table:
        if by is None:
            return first_view(self.run, group, depth)
        return RunViews(self.run).table(by, group, depth)


@contextmanager
def profile(
    model: object, *, trace_level: str | None = None, out: str | os.PathLike[str] | None = None
) -> Iterator[Profile]:
    """Trace each call of a `torch.nn.Module` or a Keras model that is made inside the block.

    Every call counts, so warm the model up first. On PyTorch, ending the block calls the model
    once more for each input shape, to count FLOPs and allocations; `trace_level="framework"`
    does not. Each keyword is the flag of `spanbench profile`.
    """
    agent = live_agent(model)
    level = default_level(agent.device) if trace_level is None else TraceLevel.parse(trace_level)
    if not level.includes(TraceLevel.MODEL):
        raise InputError(f"trace_level: {level} does not time the model; use model or deeper")
    if not _one_at_a_time.acquire(blocking=False):
        raise InputError("another profile is open in this process; end it first")
    try:
        result = _new_result(model, agent, level)
        label = f"{result.config['model_name'].value}-{agent.backend}-profile"
        folder = create_folder(None if out is None else user_path(out), label).absolute()
        recorded = Profile()
        with _saving_the_status(folder, result), _traced(agent, level, folder, result):
            yield recorded
        recorded._run = load(folder)
    finally:
        _one_at_a_time.release()


@contextmanager
def _traced(agent: LiveAgent, level: TraceLevel, folder: Path, result: Result) -> Iterator[None]:
    calls = 0
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=folder) as scratch:
        job = TraceJob(level, str(Path(scratch) / "recording.npz"), 1, None)
        tracing = Tracing(job)
        tracing.open(job, agent)
        with tracing.traced_predict(agent) as traced_predict:

            def predict(call: object) -> object:
                nonlocal calls
                calls += 1
                return traced_predict(cast(Any, call))

            watch = LoadWatch()
            with agent.watching(predict):
                yield
        if not calls:
            raise InputError(f"the block did not call the model; {agent.how_to_call}")
        with agent.sparing_the_model():
            traced = tracing.save(tracing.traced())
        trace = store_trace(folder, job, traced, Scenario.SINGLE_STREAM)
    threads = result.environment.threads or usable_cores()
    trace.competing_cores = watch.competing_cores(threads if agent.device == "cpu" else 1)
    # The user's calls belong to no batch, so they do not count as orphans.
    result.trace = trace.model_copy(update={"orphans": 0})
    result.config["calls"] = Setting(value=calls, source="model")
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=folder) as scratch:
        limits = (threads, _ROOF_TIMEOUT_S, _ROOF_TIMEOUT_S)
        supervisor = Supervisor(folder / layout.LOGS, Path(scratch), _NoteTaker(result), *limits)
        add_roof(result, supervisor, folder)


class _NoteTaker:
    """A listener that stores notes in the result, and shows nothing in the user's process."""

    def __init__(self, result: Result) -> None:
        self._result = result

    def note(self, text: str) -> None:
        self._result.notes.append(text)

    def progress(self, label: str, fraction: float | None, detail: str) -> None:
        pass


@contextmanager
def _saving_the_status(folder: Path, result: Result) -> Iterator[None]:
    write_result(folder, result)
    try:
        yield
        result.status, result.error = "ok", None
    except Exception as error:
        result.status, result.error = "failed", one_line(error)
        raise
    finally:
        write_result(folder, result)


def _new_result(model: object, agent: LiveAgent, level: TraceLevel) -> Result:
    environment = describe_environment()
    gpu = identify_gpu(agent)
    environment.gpu, environment.gpu_driver = gpu.name, gpu.driver
    environment.threads = getattr(agent, "threads", None)
    environment.versions |= agent.versions
    found = {
        "model_name": type(getattr(model, "_orig_mod", model)).__name__,
        "backend": agent.backend,
        "device": agent.device,
        "dtype": agent.dtype,
        "trace_level": level.value,
    }
    return Result(
        status="interrupted",
        error="the profiled block did not end",
        started_at=timestamp(),
        config={name: Setting(value=value, source="model") for name, value in found.items()},
        environment=environment,
        trace_traits=get_backend(agent.backend).trace_traits,
    )
