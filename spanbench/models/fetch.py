"""From a manifest's source to an artefact on the local disk."""

from dataclasses import replace
from pathlib import Path

from spanbench.conf.manifest import Source
from spanbench.errors import InputError
from spanbench.models.artifact import Artifact
from spanbench.models.definitions import DEFINITIONS
from spanbench.models.factory import call_factory, split_factory, users_source_files
from spanbench.models.hub import download
from spanbench.store.cache import file_sha256, fingerprint

_WEIGHTS_FILE = "model.safetensors"


def fetch(source: Source) -> Artifact:
    if source.factory:
        file, function = split_factory(source.factory)
        _verified_sha256(file, source)
        call_factory(str(file), function)
        code = sorted(file_sha256(path) for path in users_source_files())
        return Artifact("factory", str(file), function, fingerprint=fingerprint(function, code))
    path = _local_file(source)
    sha256 = _verified_sha256(path, source)
    if source.definition:
        inputs = DEFINITIONS[source.definition].inputs
        return Artifact("definition", str(path), source.definition, inputs, fingerprint=sha256)
    from spanbench.models.onnx_file import read_onnx

    artifact, data_files = read_onnx(path)
    if data_files:
        sha256 = fingerprint(sha256, *map(file_sha256, data_files))
    return replace(artifact, fingerprint=sha256)


def _local_file(source: Source) -> Path:
    if source.hub:
        return download(source.hub, source.file or _WEIGHTS_FILE, source.revision)
    if source.file:
        return Path(source.file)
    default_weights = DEFINITIONS[source.definition or ""].default_weights
    if default_weights is None:
        raise InputError(f"definition '{source.definition}' needs weights; add file or hub")
    return default_weights()


def _verified_sha256(path: Path, source: Source) -> str:
    try:
        found = file_sha256(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if source.sha256 not in (None, found):
        raise InputError(
            f"{path} has sha256 {found}, not the manifest's; fetch the file again, or update sha256"
        )
    return found
