"""Rebuilds a stored run's plan, to run its model again with exactly the same LoadGen settings."""

from contextlib import AbstractContextManager, chdir
from dataclasses import replace
from pathlib import Path
from typing import Any

from spanbench.accuracy.values import mismatches
from spanbench.conf.declaration import Role
from spanbench.conf.settings import SETTINGS, check_settings, names_with
from spanbench.errors import InputError
from spanbench.harness.protocol.preparation import Prepared
from spanbench.harness.rules.load_settings import LoadGenSettings
from spanbench.store import layout
from spanbench.store.outputs import read_outputs
from spanbench.store.result import is_served, setting
from spanbench.store.run_folder import Run
from spanbench.workflows.run.environment import describe_environment
from spanbench.workflows.run.plan import Plan, plan_run

_OUTPUT_DRIFT = 0.01
"""An output's values may change by about this share, as a GPU's sums are not repeatable."""
_LOADGEN = "loadgen."


def stored_loadgen_values(run: Run) -> dict[str, Any]:
    return {
        name.removeprefix(_LOADGEN): stored.value
        for name, stored in run.config.items()
        if name.startswith(_LOADGEN)
    }


def where_it_ran(run: Run) -> AbstractContextManager[None]:
    """Enter the directory in which the run started, since its paths are relative to that."""
    started_in = run.config.get("working_directory")
    folder = Path(str(started_in.value)) if started_in else Path.cwd()
    return chdir(folder if folder.is_dir() else Path.cwd())


def plan_again(run: Run) -> Plan:
    given = {
        name: stored.value
        for name, stored in run.config.items()
        if name in SETTINGS
        and name not in names_with(Role.NOT_REPLAYED)
        and (stored.source == "flag" or name in names_with(Role.REPLAYED_AS_RESOLVED))
    }
    if is_served(run):
        # The stored device only says that the server chose one.
        del given["device"]
    plan = plan_run(check_settings(**given))
    values = stored_loadgen_values(run)
    loadgen = LoadGenSettings(plan.settings.scenario, values, dict.fromkeys(values, "flag"))
    return replace(plan, loadgen=loadgen, notes=[], sample_seed=setting(run, "sample_seed"))


def require_same_system(run: Run, prepared: Prepared, outputs_path: Path) -> None:
    """Refuse to go on if the model, data, hardware or framework differs from the run's."""
    then, now = run.environment, describe_environment()
    facts = {
        "the model": (then.model_fingerprint, prepared.system.model.model.fingerprint),
        "the data": (then.data_fingerprint, prepared.data_fingerprint),
        "the CPU": (then.cpu, now.cpu),
        # Some runs stored no name for their GPU. The device is replayed, so it is still the same.
        "the GPU": (then.gpu or prepared.gpu.name, prepared.gpu.name),
        **{
            f"the version of {name}": (then.versions.get(name), version)
            for name, version in prepared.versions.items()
        },
    }
    changed = [name for name, (before, after) in facts.items() if before != after]
    # A factory's fingerprint leaves out the weights that it reads.
    if not changed and not _same_outputs(run.folder / layout.OUTPUTS, outputs_path):
        changed = ["the model's outputs"]
    if changed:
        raise InputError(
            f"{' and '.join(changed)} changed since {run.folder} was made; "
            "make a new run, and audit that"
        )


def _same_outputs(before_path: Path, after_path: Path) -> bool:
    before, after = (
        [output for answer in read_outputs(path).alone.values() for output in answer]
        for path in (before_path, after_path)
    )
    return len(before) == len(after) and not any(
        old.shape != new.shape or mismatches(old, new, _OUTPUT_DRIFT).any()
        for old, new in zip(before, after, strict=True)
    )
