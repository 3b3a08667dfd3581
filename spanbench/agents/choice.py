"""Which backend runs which model."""

from spanbench.agents.lookup import backend_names, get_backend
from spanbench.conf.manifest import ANY_BACKEND, Manifest
from spanbench.conf.registry import missing_modules
from spanbench.conf.source import Source
from spanbench.errors import InputError, unknown_name
from spanbench.models.conversion import conversion_target
from spanbench.models.reference import source_format


def can_run(name: str, manifest: Manifest) -> bool:
    """Whether the backend has a route to the model, installed or not."""
    if (source := manifest.source_for(name)) is None:
        return False
    if manifest.generation and not get_backend(name).generates:
        return False
    formats, model_format = get_backend(name).formats, source_format(source)
    return model_format in formats or conversion_target(model_format, formats) is not None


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
            "frozen .pb, jax.export, .pte or -symbol.json file, a SavedModel, or FILE.py:FUNCTION"
        )
    installed = [name for name in able if not missing_modules(get_backend(name).requires)]
    return (installed or able)[0]
