"""Fetch the model that a manifest's source names, and describe it as an artefact."""

from dataclasses import replace
from pathlib import Path

from spanbench.conf.inputs import InputSpec
from spanbench.conf.registry import built_in_backends, require
from spanbench.conf.source import Source
from spanbench.conf.tasks import Generation
from spanbench.datasets.vision.image_recipes import describes_preprocessing
from spanbench.errors import InputError
from spanbench.models.artifact import Artifact
from spanbench.models.definitions import DEFINITIONS
from spanbench.models.factory import call_factory, is_instance, split_factory
from spanbench.models.formats import (
    CONFIG_FILE,
    file_format,
    file_formats,
    framework_definitions,
    is_state_dict,
    needs_trust_error,
    only_weights_error,
    read_config,
)
from spanbench.models.hub import download, download_if_present
from spanbench.models.hub_models import (
    DEFAULT_TOKENS,
    GENERATION_FILE,
    WEIGHTS_FILE,
    download_model,
)
from spanbench.models.user_imports import imported_files, loaded_files
from spanbench.store.cache import file_sha256, fingerprint


def fetch(source: Source, trust_code: bool, signature: str = "") -> Artifact:
    """Download the model if necessary, verify it, and read its inputs and fingerprint.

    `signature` chooses among the functions of a file that has several.
    """
    if source.hub and not source.definition:
        model = download_model(source.hub, source.file, source.revision, trust_code)
        artifact = _from_file(model.path, source, trust_code, signature)
        artifact = replace(artifact, notes=(*model.notes, *artifact.notes))
        artifact = _with_configuration(artifact, model.config_folder)
    elif source.factory:
        artifact = _from_factory(source.factory, source)
    else:
        artifact = _from_file(path := _local_path(source), source, trust_code, signature)
        artifact = _with_configuration(artifact, path) if path.is_dir() else artifact
    known = file_formats().get(artifact.format)
    if signature and not (known and known.has_signatures):
        raise InputError(f"--option signature: {artifact.path} has no signatures; drop the option")
    return artifact


def with_generation(artifact: Artifact, source: Source, generation: Generation) -> Artifact:
    """Return the artefact set up to generate text.

    Its only inputs are then the prompt and its mask, because it makes the decoder's inputs itself.
    """
    if source.url:
        return replace(artifact, generation=generation)
    if source.hub and artifact.format == "huggingface":
        # The hub's cache names the folder after its commit, which serves as the revision.
        download_if_present(source.hub, GENERATION_FILE, Path(artifact.path).name)
    if (generation_file := Path(artifact.path) / GENERATION_FILE).is_file():
        combined = fingerprint(artifact.fingerprint, file_sha256(generation_file))
        artifact = replace(artifact, fingerprint=combined)
    prompt = tuple(
        InputSpec(name, ("length",), "int64") for name in ("input_ids", "attention_mask")
    )
    return replace(artifact, generation=generation, inputs=artifact.inputs[:2] or prompt)


def require_weights(source: Source) -> None:
    definition = DEFINITIONS.get(source.definition or "")
    has_default = definition is not None and definition.default_weights is not None
    if source.definition and not (source.file or source.hub or has_default):
        raise InputError(
            f"{source.definition} needs weights; give --option weights=FILE, "
            "or set 'file' or 'hub' in a manifest"
        )


def require_reader(name: str, path: str) -> None:
    if known := file_formats().get(name):
        require(known.requires, extra=known.extra, needed_by=path)


def require_trust(name: str, path: str, trust_code: bool) -> None:
    if trust_code or (known := file_formats().get(name)) is None:
        return
    if known.may_hold_only_weights and is_state_dict(path):
        # The file cannot be run even with --trust-code, so that flag is not suggested.
        raise only_weights_error(path)
    if known.runs_code:
        raise needs_trust_error(path, known.runs_code)


def _from_file(path: Path, source: Source, trust_code: bool, signature: str) -> Artifact:
    sha256 = _verified_sha256(path, source)
    if source.definition in framework_definitions():
        artifact = _read(Artifact(source.definition, str(path), trust_code=trust_code))
    elif source.definition:
        definition = DEFINITIONS[source.definition]
        artifact = Artifact(
            "definition",
            str(path),
            source.definition,
            definition.inputs,
            definition.default_lengths,
        )
    else:
        artifact = _read(Artifact(file_format(path), str(path), signature, trust_code=trust_code))
    if artifact.data_files:
        sha256 = fingerprint(sha256, *(file_sha256(Path(file)) for file in artifact.data_files))
    if artifact.entry and not source.definition:
        sha256 = fingerprint(sha256, artifact.entry)
    return replace(artifact, fingerprint=sha256)


def _with_configuration(artifact: Artifact, folder: Path) -> Artifact:
    """Add what a Hugging Face configuration says about the inputs, if the folder has one.

    A file that was exported from a text model knows neither its vocabulary nor a usual length.
    """
    if describes_preprocessing(folder):
        artifact = replace(artifact, processor_dir=str(folder))
    ids = next((spec for spec in artifact.inputs if spec.name == "input_ids"), None)
    if ids is None or ids.high or not (folder / CONFIG_FILE).is_file():
        return artifact
    config = read_config(folder / CONFIG_FILE)
    bounds = {ids.name: config.get("vocab_size"), "token_type_ids": config.get("type_vocab_size")}
    length = min(config.get("max_position_embeddings") or DEFAULT_TOKENS, DEFAULT_TOKENS)
    open_axes = [
        axis
        for spec in artifact.inputs
        if spec.name in (*bounds, "attention_mask")
        for axis in spec.shape
        if isinstance(axis, str)
    ]
    return replace(
        artifact,
        inputs=tuple(replace(s, high=bounds.get(s.name) or s.high) for s in artifact.inputs),
        default_lengths=dict.fromkeys(open_axes, length) | artifact.default_lengths,
    )


def _from_factory(reference: str, source: Source) -> Artifact:
    file, function = split_factory(reference)
    _verified_sha256(file, source)
    model = call_factory(str(file), function)
    # A module that the model imports only when it is called is not loaded yet.
    code = sorted(file_sha256(path) for path in loaded_files() | imported_files(file))
    artifact = Artifact("factory", str(file), function, fingerprint=fingerprint(function, code))
    for backend in built_in_backends().values():
        if backend.read_inputs and is_instance(model, backend.model_class):
            artifact = backend.read_inputs(artifact, model)
    return artifact


def _read(unread: Artifact) -> Artifact:
    require_reader(unread.format, unread.path)
    require_trust(unread.format, unread.path, unread.trust_code)
    known = file_formats().get(unread.format)
    return known.read(unread) if known else unread


def _local_path(source: Source) -> Path:
    if source.hub:
        return download(source.hub, source.file or WEIGHTS_FILE, source.revision)
    if source.file:
        return Path(source.file)
    require_weights(source)
    default_weights = DEFINITIONS[source.definition or ""].default_weights
    assert default_weights
    return default_weights()


def _verified_sha256(path: Path, source: Source) -> str:
    """Return a file's SHA-256, after checking it against the manifest's.

    A folder gives an empty string. Its reader lists the files that go into the fingerprint.
    """
    if path.is_dir():
        if source.sha256:
            raise InputError(f"sha256 pins one file, and {path} is a folder; remove it")
        return ""
    try:
        found = file_sha256(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if source.sha256 and source.sha256.lower() != found:
        raise InputError(
            f"{path} has sha256 {found}, but the manifest expects {source.sha256}; "
            "fetch the file again, or update the manifest"
        )
    return found
