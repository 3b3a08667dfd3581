"""Which backend runs which model."""

import sys
from collections.abc import Mapping

from spanbench.agents.base import Backend
from spanbench.conf.manifest import ANY_BACKEND, Manifest, Source
from spanbench.conf.registry import load_plugin, missing_modules, registered, require
from spanbench.errors import InputError, unknown_name
from spanbench.models.factory import packages_of
from spanbench.models.options import MODEL_OPTIONS
from spanbench.models.reference import source_format
from spanbench.models.to_onnx import CONVERTIBLE_FORMATS

_PREFERRED = ("pytorch", "onnxruntime", "tensorflow", "jax", "numpy")
_FOR_PLAIN_CALLABLES = "numpy"


def backend_names() -> list[str]:
    others = sorted(set(registered("backend")) - set(_PREFERRED))
    return [*_PREFERRED, *others]


def get_backend(name: str) -> Backend:
    backend: Backend = load_plugin("backend", name)
    return backend


def can_run(name: str, manifest: Manifest) -> bool:
    """Whether the backend has a route to the model, installed or not."""
    if (source := manifest.source_for(name)) is None:
        return False
    if manifest.generation and not get_backend(name).generates:
        return False
    formats, model_format = get_backend(name).formats, source_format(source)
    return model_format in formats or ("onnx" in formats and model_format in CONVERTIBLE_FORMATS)


def choose_backend(manifest: Manifest, asked: str | None) -> tuple[str | None, Source]:
    """The backend and its source. The backend is None until a factory has shown what it makes."""
    for name in manifest.sources.keys() - {ANY_BACKEND, *backend_names()}:
        raise InputError(f"sources.{name}: {unknown_name('backend', name, backend_names())}")
    source = manifest.sources.get(ANY_BACKEND)
    if asked is None and source and source.factory and not manifest.generation:
        source_format(source)
        return None, source
    name = asked or _first_able(manifest)
    get_backend(name)
    if not can_run(name, manifest) or (source := manifest.source_for(name)) is None:
        raise InputError(
            f"{name} cannot run {manifest.name}; use --backend {_first_able(manifest)}"
        )
    return name, source


def backend_for_object(model: object) -> str:
    """The backend whose framework defines the model's class, or one of its bases."""
    packages = packages_of(model)
    for name in backend_names():
        backend = get_backend(name)
        if "factory" in backend.formats and packages & set(backend.requires):
            return name
    return _FOR_PLAIN_CALLABLES


def other_likely_backends(inferred: str) -> list[str]:
    """A plain function does not show its framework, but what its file imported is a hint."""
    if inferred != _FOR_PLAIN_CALLABLES:
        return []
    backends = {name: get_backend(name) for name in backend_names()}
    return [
        name
        for name, backend in backends.items()
        if "factory" in backend.formats and sys.modules.keys() & set(backend.requires)
    ]


def check_backend(name: str, options: Mapping[str, str]) -> None:
    backend = get_backend(name)
    require(backend.requires, extra=backend.extra, needed_by=f"the {name} backend")
    known = (*backend.options, *MODEL_OPTIONS)
    for key in options.keys() - set(known):
        raise InputError(f"--option: {unknown_name(f'{name} option', key, known)}")


def _first_able(manifest: Manifest) -> str:
    able = [name for name in backend_names() if can_run(name, manifest)]
    if not able and manifest.generation:
        raise InputError(
            f"no backend generates text with {manifest.name}; give a Transformers model: "
            "hf:ORG/NAME, its folder, or a factory that returns it"
        )
    if not able:
        raise InputError(
            f"no backend loads {manifest.name}; give an ONNX, torch.export, TorchScript, .keras, "
            "frozen .pb or jax.export file, a SavedModel, or FILE.py:FUNCTION"
        )
    installed = [name for name in able if not missing_modules(get_backend(name).requires)]
    return (installed or able)[0]
