"""Choosing the backend that will run a model."""

from pathlib import Path

from spanbench.agents.lookup import backend_names, backends_with, get_backend
from spanbench.conf.choices import Quantize
from spanbench.conf.manifest import ANY_BACKEND, Manifest
from spanbench.conf.registry import missing_modules
from spanbench.conf.source import Source
from spanbench.errors import InputError, unknown_name
from spanbench.models.conversion import find_converter
from spanbench.models.reference import source_format


def can_run(name: str, manifest: Manifest) -> bool:
    """Return whether the backend could load or convert the model, were it installed."""
    if (source := manifest.source_for(name)) is None:
        return False
    if manifest.generation and not get_backend(name).generates:
        return False
    formats, model_format = get_backend(name).formats, source_format(source)
    return model_format in formats or find_converter(model_format, formats) is not None


def choose_backend(
    manifest: Manifest, asked: str | None, quantize: str = Quantize.NONE
) -> tuple[str | None, Source]:
    """Return the backend's name and the model source that it will use.

    For a factory with no `--backend` the name is None, because only the child, which calls the
    factory, can see which framework its model belongs to.
    """
    for name in manifest.sources.keys() - {ANY_BACKEND, *backend_names()}:
        raise InputError(f"sources.{name}: {unknown_name('backend', name, backend_names())}")
    if quantize != Quantize.NONE:
        asked = _quantizing(manifest, asked, quantize)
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


def _first_able(manifest: Manifest) -> str:
    able = [name for name in backend_names() if can_run(name, manifest)]
    if not able and manifest.generation:
        raise InputError(
            f"no backend generates text with {manifest.name}; give a Transformers model: "
            "hf:ORG/NAME, its folder, or a factory that returns it"
        )
    if not able:
        files = [Path(source.file).name for source in manifest.sources.values() if source.file]
        raise InputError(
            f"no backend loads {', '.join(files) or manifest.name}; give an ONNX, .ort, .xml, "
            "torch.export, TorchScript, .keras, .h5, .tflite, frozen .pb, jax.export, .pte or "
            "-symbol.json file, a SavedModel, or FILE.py:FUNCTION"
        )
    return _first_installed(able)


def _quantizing(manifest: Manifest, asked: str | None, mode: str) -> str:
    """Return the backend that will quantize the model, or refuse one that cannot."""
    quantizing = backends_with(lambda backend: mode in backend.quantizes)
    if not (able := [name for name in quantizing if can_run(name, manifest)]):
        raise InputError(
            f"--quantize {mode} needs {' or '.join(quantizing)}, which cannot run "
            f"{manifest.name}; drop the flag, or give an ONNX or PyTorch model that does not "
            "generate text"
        )
    if asked and mode not in get_backend(asked).quantizes:
        raise InputError(f"{asked} has no --quantize {mode}; use --backend {' or '.join(able)}")
    return asked or _first_installed(able)


def _first_installed(able: list[str]) -> str:
    installed = [name for name in able if not missing_modules(get_backend(name).requires)]
    return (installed or able)[0]
