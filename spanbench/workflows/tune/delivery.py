"""Writes what the user takes away: the manifest, the converted model, and lines that load it."""

import shutil
from dataclasses import MISSING, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from spanbench.agents.base import ModelRequest
from spanbench.agents.lookup import get_backend
from spanbench.conf.declaration import Role
from spanbench.conf.inputs import ARRAY_SUFFIX
from spanbench.conf.settings import SETTINGS, RunSettings, names_with
from spanbench.errors import RunError
from spanbench.models.artifact import Artifact
from spanbench.models.reference import HUB_PREFIX, resolve_reference, with_hub_files
from spanbench.store.cache_space import cache_folder
from spanbench.store.result import setting
from spanbench.store.tuning import BASELINE, BEST, LOADER, Tried
from spanbench.workflows.tune.trials import Trials

_MODEL_FOLDER = "model"
_ONLY_FOR_THE_SEARCH = ("model", "out", "duration", "max_duration")
_PLUGIN_LOADER = """\
import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "{threads}"

from importlib.metadata import entry_points

from spanbench.plugin import {names}

backend = entry_points(group="spanbench.backends")[{backend!r}].load()
agent = backend.load({request})


def predict(*inputs):
    return list(agent.predict(inputs))
"""


def deliver(trials: Trials) -> None:
    """Write the files for the winner, or for the baseline if it stands."""
    tuning, folder = trials.tuning, trials.folder
    best = tuning.winner or tuning.candidates[0]
    system = trials.bench.prepared[best.name].runner.prepared.system
    try:
        _write_manifest(trials, best, BEST)
        if tuning.winner:
            _write_manifest(trials, tuning.candidates[0], BASELINE)
        model = _kept_copy(system.model.model, folder.absolute() / _MODEL_FOLDER)
        tuning.loader = _loader(system.backend, replace(system.model, model=model))
        tuning.loader += _comment_on_constants(model)
        (folder / LOADER).write_text(tuning.loader, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror}") from None
    if model is not system.model.model:
        files = (model.path, *model.data_files)
        tuning.model_files = [str(Path(file).relative_to(folder.absolute())) for file in files]
    given = trials.settings_of(best.settings).given()
    if python := trials.bench.prepared[best.name].plan.settings.python:
        # The user may have given a name on the PATH, or an environment's folder.
        given["python"] = python
    tuning.run_flags = []
    for name in sorted(given.keys() - {*names_with(Role.IN_MANIFEST), *_ONLY_FOR_THE_SEARCH}):
        value = [] if given[name] is True else [str(_as_toml(given[name]))]
        tuning.run_flags += [SETTINGS[name].flag, *value]


def _write_manifest(trials: Trials, candidate: Tried, name: str) -> None:
    settings = trials.settings_of(candidate.settings)
    manifest = resolve_reference(settings.model)
    if settings.model.startswith(HUB_PREFIX):
        manifest = with_hub_files(manifest)
    entrant = trials.bench.prepared[candidate.name]
    values = _chosen_values(settings, entrant.plan.settings)
    if entrant.is_server:
        result = entrant.runner.writer.result
        values["max_latency_ms"] = setting(result, "max_latency_ms") or None
        values["qps"] = result.performance and result.performance.peak_qps
    described = manifest.model_dump(mode="json", exclude_defaults=True, exclude={"settings"})
    text = tomli_w.dumps(_as_toml(described | values))
    (trials.folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")


def _chosen_values(asked: RunSettings, planned: RunSettings) -> dict[str, Any]:
    """Return the settings that the user, the model's own manifest or the search chose."""
    values = {
        name: getattr(planned if planned.is_chosen(name) else asked, name)
        for name in names_with(Role.IN_MANIFEST)
        if planned.is_chosen(name) or asked.is_given(name)
    }
    values["scenario"] = planned.scenario
    if weights := planned.options.get("weights"):
        values["options"] = planned.options | {"weights": Path(weights).expanduser()}
    if planned.constants:
        values["constants"] = {
            name: Path(value).expanduser() if value.endswith(ARRAY_SUFFIX) else value
            for name, value in planned.constants.items()
        }
    return values


def _as_toml(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_toml(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return list(map(_as_toml, value))
    if isinstance(value, Path):
        return str(value.absolute())
    return value if isinstance(value, int | float) else str(value)


def _kept_copy(model: Artifact, folder: Path) -> Artifact:
    """Copy a model out of the cache, which deletes what has not been used for a while."""
    source = Path(model.path)
    if not (source.is_relative_to(cache_folder()) and source.is_file()):
        return model
    copies = []
    for file in map(Path, (model.path, *model.data_files)):
        copy = folder / file.relative_to(source.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copies.append(str(shutil.copyfile(file, copy)))
    return replace(model, path=copies[0], data_files=tuple(copies[1:]))


def _loader(backend: str, request: ModelRequest) -> str:
    """Return the backend's own lines, or else lines that load the model through spanbench."""
    if (own := get_backend(backend).load_snippet) and (lines := own(request)):
        return lines
    model = replace(request.model, fingerprint="", notes=(), declared_inputs=())
    names = "Artifact, Generation, InputSpec" if model.generation else "Artifact, InputSpec"
    return _PLUGIN_LOADER.format(
        threads=request.threads,
        names=f"{names}, ModelRequest",
        backend=backend,
        request=_as_source(replace(request, model=model)),
    )


def _comment_on_constants(model: Artifact) -> str:
    """A run adds the constants to each call, which the user's own program has to do itself."""
    constants = {spec.name: spec.constant for spec in model.inputs if spec.constant is not None}
    if not constants:
        return ""
    names = [spec.name for spec in model.inputs]
    return f"\n\n# predict takes {names!r} as arrays, with these constants: {constants!r}\n"


def _as_source(value: Any) -> str:
    """Return a Python expression for a value, without the fields that have their defaults."""
    if isinstance(value, tuple):
        return f"({''.join(f'{_as_source(each)}, ' for each in value).rstrip()})"
    if not is_dataclass(value) or isinstance(value, type):
        return repr(str(value) if isinstance(value, str) else value)
    keywords = [
        f"{field.name}={_as_source(given)}"
        for field in fields(value)
        if (given := getattr(value, field.name))
        != (field.default if field.default_factory is MISSING else field.default_factory())
    ]
    return f"{type(value).__name__}({', '.join(keywords)})"
