"""`spanbench profile`: traces a few calls of a model in a child process, without LoadGen."""

from contextlib import suppress
from dataclasses import dataclass, replace

from spanbench.agents.lookup import require_gradients
from spanbench.analysis.table import Table
from spanbench.analysis.trace.span_tree import ViewUnavailableError
from spanbench.analysis.views.registry import RunViews
from spanbench.conf.choices import Scenario, TraceLevel
from spanbench.conf.settings import SETTINGS, RunSettings, settings_of
from spanbench.errors import InputError
from spanbench.harness.protocol.jobs import BackwardJob, ProfileJob, TraceJob
from spanbench.harness.protocol.preparation import Prepared
from spanbench.harness.supervisor.other_load import LoadWatch, cores_needed
from spanbench.harness.supervisor.process import Listener
from spanbench.report.tables.formats import table_csv
from spanbench.store import layout
from spanbench.store.atomic import replacing
from spanbench.store.result import Setting
from spanbench.store.run_folder import Run
from spanbench.workflows.run.config import describe_config
from spanbench.workflows.run.plan import Plan, plan_run
from spanbench.workflows.run.roof import add_roof
from spanbench.workflows.run.traces import store_trace
from spanbench.workflows.run.writer import RunWriter

DEFAULT_CALLS = 10
_MAX_COUNT = 100_000


@dataclass(frozen=True)
class ProfileOptions:
    """The flags that only `profile` has. None means that the flag was not given."""

    calls: int | None
    batch_size: int | None
    backward: bool

    def __post_init__(self) -> None:
        for flag, count in (("--calls", self.calls), ("--batch-size", self.batch_size)):
            if count is not None and not 1 <= count <= _MAX_COUNT:
                raise InputError(f"{flag}: give a number from 1 to {_MAX_COUNT:,}")


def profile_model(settings: RunSettings, options: ProfileOptions, listener: Listener) -> Run:
    """Profile a model into a new run folder. An error has that folder, if any, in `folder`."""
    size = options.batch_size
    # A profile repeats one batch of a fixed size, which is how MultiStream is prepared.
    serving = {"scenario": Scenario.MULTI_STREAM, "samples_per_query": size} if size else {}
    # A profile calls the model on the first samples.
    plan = replace(plan_run(settings.resolved("flag", **serving), "profile"), sample_seed=None)
    if plan.source.url:
        raise InputError(
            "a served model cannot be profiled; use `spanbench run --trace-level model`"
        )
    if options.backward and plan.backend:
        require_gradients(plan.backend)
    run = RunWriter(plan, _config(plan, None, options), listener, "profile")
    with run.recording():
        prepared = run.prepare(calibrates=False)
        run.result.config = _config(plan, prepared, options)
        calls = options.calls or DEFAULT_CALLS
        # This comes first, so that a model with no gradients is refused before it is traced.
        if options.backward:
            path = str(run.folder.absolute() / layout.GRADIENTS)
            job = BackwardJob(prepared.system, prepared.loaded_count, calls, path)
            watch = LoadWatch()
            run.supervisor.run("backward", job)
            if cores := watch.competing_cores(cores_needed(prepared.system)):
                run.note(
                    f"other processes took {cores:.1f} cores while the gradients were timed; "
                    "profile again on an idle machine"
                )
        if (level := _level(settings, prepared)) is not TraceLevel.NONE:
            _trace(run, prepared, level, calls)
        add_roof(run.result, run.supervisor, run.folder)
        finished = run.finish()
        if options.backward:
            with replacing(run.folder / layout.GRADIENTS_CSV) as partial:
                text = table_csv(RunViews(finished).table("gradient"))
                partial.write_text(text, encoding="utf-8", newline="")
    return finished


def default_level(device: str) -> TraceLevel:
    """Return the trace level that shows the work. On a GPU, operators only launch kernels."""
    return TraceLevel.LIBRARY if device == "cpu" else TraceLevel.SYSTEM


def first_view(run: Run, group: str | None, depth: int | None) -> Table:
    """Return the view by layer, or else the most detailed view that this trace allows."""
    views = RunViews(run)
    for by in ("layer", "op", "block", "stage") if not (group or depth) else ():
        with suppress(ViewUnavailableError):
            return (by == "layer" and views.roles_if_clearer(by)) or views.table(by)
    return views.table("layer", group, depth)


def _level(settings: RunSettings, prepared: Prepared) -> TraceLevel:
    asked = settings.is_given("trace_level")
    return settings.trace_level if asked else default_level(prepared.system.model.device)


def _trace(run: RunWriter, prepared: Prepared, level: TraceLevel, calls: int) -> None:
    recording = str(run.supervisor.scratch / "recording.npz")
    trace = TraceJob(level, recording, prepared.system.serving.max_batch_size, None)
    job = ProfileJob(prepared.system, prepared.loaded_count, calls, trace)
    watch = LoadWatch()
    profiled = run.supervisor.run("trace", job)
    cores = watch.competing_cores(cores_needed(prepared.system))
    run.progress("building the trace", None, "")
    run.result.trace = store_trace(run.folder, trace, profiled.traced, Scenario.SINGLE_STREAM)
    run.result.trace.competing_cores = cores
    if profiled.calls != calls:
        run.result.config["calls"] = Setting(value=profiled.calls, source="model")


def _config(plan: Plan, prepared: Prepared | None, options: ProfileOptions) -> dict[str, Setting]:
    left_out = {"conf_name", *SETTINGS} - settings_of("profile").keys()
    config = {
        name: setting
        for name, setting in describe_config(plan, prepared, plan.loadgen).items()
        if name not in left_out and not name.startswith("loadgen.")
    }
    serving = prepared.system.serving if prepared else plan.serving
    size = serving.size_run(serving.max_batch_size)
    size_source = "flag" if size == options.batch_size else "default" if size == 1 else "model"
    config["batch_size"] = Setting(value=size, source=size_source)
    config["calls"] = Setting(
        value=options.calls or DEFAULT_CALLS, source="flag" if options.calls else "default"
    )
    config["backward"] = Setting(
        value=options.backward, source="flag" if options.backward else "default"
    )
    if prepared:
        config["trace_level"].value = _level(plan.settings, prepared).value
    return config
