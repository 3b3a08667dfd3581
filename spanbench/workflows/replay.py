"""The plan of a stored run, to run its model again under the very same LoadGen settings."""

from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import Any

from spanbench.conf.settings import RunSettings, check_settings
from spanbench.errors import InputError
from spanbench.harness.preparation import Prepared
from spanbench.harness.rules import LoadGenSettings
from spanbench.store.run_folder import Run
from spanbench.workflows.environment import describe_environment
from spanbench.workflows.plan import Plan, plan_run

_LOADGEN = "loadgen."
_NOT_REPLAYED = ("out", "user_conf", "trace_level", "trace_queries", "trace_scored")
_AS_FOUND = ("backend", "device", "dataset", "threads", "max_batch_size", "samples_per_query")


def stored_loadgen_values(run: Run) -> dict[str, Any]:
    return {
        name.removeprefix(_LOADGEN): setting.value
        for name, setting in run.config.items()
        if name.startswith(_LOADGEN)
    }


def plan_again(run: Run) -> Plan:
    given = {
        name: setting.value
        for name, setting in run.config.items()
        if name in RunSettings.model_fields
        and name not in _NOT_REPLAYED
        and (setting.source == "flag" or name in _AS_FOUND)
    }
    # The model's path, and any in its options, count from there.
    started_in = run.config.get("working_directory")
    folder = Path(str(started_in.value)) if started_in else Path.cwd()
    with chdir(folder if folder.is_dir() else Path.cwd()):
        plan = plan_run(check_settings(**given))
    values = stored_loadgen_values(run)
    loadgen = LoadGenSettings(plan.settings.scenario, values, dict.fromkeys(values, "flag"))
    return replace(plan, loadgen=loadgen, notes=[])


def require_same_system(run: Run, prepared: Prepared) -> None:
    then, now = run.environment, describe_environment()
    facts = {
        "the model": (then.model_fingerprint, prepared.system.model.model.fingerprint),
        "the data": (then.data_fingerprint, prepared.data_fingerprint),
        "the CPU": (then.cpu, now.cpu),
        "the GPU": (then.gpu, prepared.gpu_name),
        **{
            f"the version of {name}": (then.versions.get(name), version)
            for name, version in prepared.versions.items()
        },
    }
    if changed := [name for name, (before, after) in facts.items() if before != after]:
        raise InputError(
            f"{' and '.join(changed)} changed since {run.folder} was made; "
            "make a new run, and audit that"
        )
