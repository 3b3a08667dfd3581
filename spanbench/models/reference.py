"""Turn any kind of MODEL argument into a manifest."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from spanbench.conf.choices import Scenario
from spanbench.conf.manifest import ANY_BACKEND, Manifest, read_manifest
from spanbench.conf.paths import built_in_manifests, user_path
from spanbench.conf.registry import missing_modules
from spanbench.conf.source import Source
from spanbench.errors import InputError, unknown_name
from spanbench.models.definitions import DEFINITIONS
from spanbench.models.factory import split_factory
from spanbench.models.formats import file_format, framework_definitions
from spanbench.models.hub import HubUnreachableError, open_repository
from spanbench.models.hub_models import default_file
from spanbench.models.urls import check_url, is_url, url_format, url_name

HUB_PREFIX = "hf:"
_HUB_REFERENCE = re.compile(
    r"(?P<repository>[\w.-]+(/[\w.-]+)?)(/(?P<file>[^/@][^@]*\.\w+))?(@(?P<revision>.*))?"
)


def resolve_reference(reference: str) -> Manifest:
    built_in = built_in_manifests()
    if reference.lower() in built_in:
        return read_manifest(built_in[reference.lower()])
    if reference.startswith(HUB_PREFIX):
        return _hub_manifest(reference)
    if is_url(reference):
        check_url(reference)
        return _manifest_with(url_name(reference), Source(url=reference))
    path = user_path(reference)
    if path.suffix.lower() == ".toml":
        manifest = read_manifest(path)
        definitions = (*DEFINITIONS, *framework_definitions())
        for backend, source in manifest.sources.items():
            if source.definition and source.definition not in definitions:
                problem = unknown_name("definition", source.definition, definitions)
                raise InputError(f"{path}: sources.{backend}.definition: {problem}")
        return manifest
    if path.suffix == ".py":
        raise InputError(f"name the function that makes the model: {reference}:FUNCTION")
    if ".py:" in reference and not path.exists():
        file, function = split_factory(str(path))
        return _manifest_with(
            f"{file.stem}-{function}", Source(factory=f"{file.absolute()}:{function}")
        )
    if path.exists():
        return _manifest_with(
            path.resolve().name if path.is_dir() else path.stem, Source(file=str(path.absolute()))
        )
    if re.match(r"[\w.-]+:[0-9]+(/|$)", reference):
        raise InputError("start a served model's URL with http:// or https://")
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"{reference} does not exist{_hub_hint(reference)}")
    module, colon, function = reference.partition(":")
    if colon and Path(f"{module}.py").is_file():
        raise InputError(f"name the file with its suffix: {module}.py:{function}")
    raise InputError(unknown_name("model", reference, built_in))


def declared_settings(reference: str) -> dict[str, Any]:
    """Return the settings in a model's manifest. Planning reports a model that cannot be found."""
    with suppress(InputError):
        return resolve_reference(reference).settings
    return {}


def declared_scenario(references: Iterable[str]) -> Scenario | None:
    """Return the scenario that the manifests of all these models name, if there is one."""
    scenarios = {declared_settings(each).get("scenario") for each in references}
    return scenarios.pop() if len(scenarios) == 1 else None


def with_hub_files(manifest: Manifest) -> Manifest:
    """Name the file to run in each hub repository that has no PyTorch weights.

    That file's format decides which backends can run the model.
    """
    if missing_modules(["huggingface_hub"]):
        return manifest
    sources = dict(manifest.sources)
    for backend, source in sources.items():
        if source.hub and not (source.file or source.definition):
            # The child tries again. On another node it may find the hub, or a filled cache.
            with suppress(HubUnreachableError):
                file = default_file(open_repository(source.hub, source.revision))
                sources[backend] = replace(source, file=file)
    return manifest.model_copy(update={"sources": sources})


def source_format(source: Source) -> str:
    """Return the format that a source will have, without downloading or importing anything."""
    if source.url:
        return url_format(source.url)
    if source.factory:
        file, _ = split_factory(source.factory)
        _require_file(file)
        return "factory"
    if source.file and not source.hub:
        _require_file(Path(source.file))
    if source.definition:
        return source.definition if source.definition in framework_definitions() else "definition"
    return file_format(Path(source.file)) if source.file else "huggingface"


def _hub_manifest(reference: str) -> Manifest:
    parts = _HUB_REFERENCE.fullmatch(reference.removeprefix(HUB_PREFIX))
    if parts is None or ".." in (parts["file"] or "").split("/"):
        raise InputError(
            f"write '{reference}' as hf:ORG/NAME or hf:ORG/NAME/FILE.SUFFIX, "
            "with an optional @REVISION at the end"
        )
    name = parts["repository"].rpartition("/")[2]
    return _manifest_with(
        f"{name}-{Path(parts['file']).stem}" if parts["file"] else name,
        Source(hub=parts["repository"], file=parts["file"], revision=parts["revision"] or None),
    )


def _hub_hint(reference: str) -> str:
    """Suggest `hf:` for a path that could be a hub reference, unless it starts at a real folder."""
    first, slash, _ = reference.partition("/")
    if slash and _HUB_REFERENCE.fullmatch(reference) and not Path(first).exists():
        return f"; if it is on the Hugging Face hub, give hf:{reference}"
    return ""


def _require_file(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist")


def _manifest_with(name: str, source: Source) -> Manifest:
    return Manifest(name=name, sources={ANY_BACKEND: source})
