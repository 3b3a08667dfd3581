"""Recognise a model file's format without importing a framework."""

import json
import mmap
import zipfile
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanbench.conf.registry import built_in_backends
from spanbench.conf.text_files import read_text
from spanbench.errors import InputError
from spanbench.models.artifact import Artifact


@dataclass(frozen=True)
class FileFormat:
    """A backend declares one of these for each kind of model file that it can read."""

    name: str
    read: Callable[[Artifact], Artifact]
    """This adds the file's inputs and precision to the artefact, without running the model."""
    requires: tuple[str, ...]
    """`read` needs these modules."""
    extra: str | None
    """This spanbench extra installs them."""
    runs_code: str | None = None
    """If merely loading such a file can run code, this says why."""
    may_hold_only_weights: bool = False
    """This is true if such a file can hold bare weights, with no network."""
    has_signatures: bool = False
    """This is true if such a file can hold several functions, of which `entry` names one."""
    is_definition: bool = False
    """This is true for a built-in network written for one framework. The file has its weights."""
    weight_files: Callable[[Path], Iterable[Path]] | None = None
    """This returns the files that hold a model file's weights, or none for another format."""


def file_formats() -> dict[str, FileFormat]:
    """Return the formats that the built-in backends can read, by name."""
    backends = built_in_backends().values()
    return {each.name: each for backend in backends for each in backend.file_formats}


def framework_definitions() -> list[str]:
    """Return the built-in networks that are written for one framework. Each is its own format."""
    return [name for name, known in file_formats().items() if known.is_definition]


_BY_SUFFIX = {
    ".onnx": "onnx",
    ".ort": "ort",
    ".xml": "openvino-ir",
    ".pt2": "pt2",
    ".keras": "keras",
    ".h5": "keras",
    ".hdf5": "keras",
    ".tflite": "tflite",
    ".pb": "graphdef",
    ".jax": "jax-export",
    ".pte": "pte",
}
_TORCH_SUFFIXES = (".pt", ".pth", ".ts", ".torchscript")
SAVED_MODEL_FILE = "saved_model.pb"
CONFIG_FILE = "config.json"
MXNET_SYMBOL_SUFFIX = "-symbol.json"
_DEFAULT_SIGNATURE = "serving_default"
_PICKLE_START_BYTES = 16_000_000
_MLIR_BYTECODE = b"ML\xefR"


def file_format(path: Path) -> str:
    """Return the name of a file's format.

    A file that is not recognised is named by its suffix, which a plug-in backend may accept.
    """
    if path.is_dir():
        return _folder_format(path)
    suffix = path.suffix.lower()
    if path.name == SAVED_MODEL_FILE:
        raise InputError(f"{path} is part of a SavedModel; give its folder, {path.parent}")
    if path.name.lower().endswith(MXNET_SYMBOL_SUFFIX):
        return "mxnet"
    if suffix == ".params":
        symbol = path.with_name(path.stem.rpartition("-")[0] + MXNET_SYMBOL_SUFFIX)
        raise InputError(f"{path} holds only MXNet parameters; give their symbol, {symbol}")
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if suffix in _TORCH_SUFFIXES:
        return _torch_format(path)
    # A `jax.export` file has no standard suffix, so it is recognised by its contents.
    with (
        suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        if (start := contents.find(_MLIR_BYTECODE)) > 0 and b"StableHLO" in contents[
            start : start + 32
        ]:
            return "jax-export"
    return suffix.removeprefix(".")


def saved_model_versions(folder: Path) -> list[Path]:
    """Return the numbered SavedModels in a folder laid out for TensorFlow Serving, oldest first."""
    versions = (file.parent for file in folder.glob(f"*/{SAVED_MODEL_FILE}"))
    return sorted((v for v in versions if v.name.isdecimal()), key=lambda v: int(v.name))


def choose_signature(model: Artifact, names: Collection[str]) -> str:
    """Return the signature that the user named, or else the file's default or only one."""
    if model.entry and model.entry not in names:
        known = f"its signatures are {', '.join(sorted(names))}" if names else "drop the option"
        raise InputError(f"--option signature: {model.path} has no '{model.entry}'; {known}")
    if model.entry or _DEFAULT_SIGNATURE in names:
        return model.entry or _DEFAULT_SIGNATURE
    if len(names) > 1:
        raise InputError(
            f"{model.path} has the signatures {', '.join(sorted(names))}, and none is the "
            f"default; choose one, as in --option signature={min(names)}"
        )
    return min(names)


def _folder_format(path: Path) -> str:
    if (path / SAVED_MODEL_FILE).is_file() or saved_model_versions(path):
        return "savedmodel"
    if (path / CONFIG_FILE).is_file():
        return "huggingface"
    raise InputError(
        f"{path} is a folder with no {SAVED_MODEL_FILE} or {CONFIG_FILE}; "
        "give a SavedModel, a Hugging Face folder or a model file"
    )


def _torch_format(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        raise cut_off_error(path, "a PyTorch file") from None
    except OSError:
        # The file has not been downloaded yet. Its real format is read once it has been.
        return "torchscript"
    if "archive_format" in names:
        return "pt2"
    return "torchscript" if "constants.pkl" in names else "torch-pickle"


def read_config(path: Path) -> dict[str, Any]:
    """Return the fields of a Hugging Face `config.json`."""
    try:
        return dict(json.loads(read_text(path, limit_mb=20)))
    except (ValueError, TypeError) as error:
        raise cut_off_error(path, "a model's configuration", str(error)) from None


def cut_off_error(path: Path, what: str, cause: str = "") -> InputError:
    """Return the error for a file that is truncated, or is not `what` its name suggests."""
    because = f" ({cause})" if cause else ""
    return InputError(f"{path} is cut off or is not {what}{because}; export or download it again")


def only_weights_error(path: Path | str) -> InputError:
    """Return the error for a file that has weights but no network to load them into."""
    return InputError(
        f"{path} holds only weights, such as a state_dict; write a function that builds the model, "
        "loads them and returns it, and give FILE.py:FUNCTION"
    )


def is_state_dict(path: str) -> bool:
    """Return whether a `torch.save` file holds only weights, without unpickling it.

    A pickled module always has a `_modules` attribute, and a state_dict has none.
    """
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.partition("/")[2] == "data.pkl":
                with archive.open(name) as pickled:
                    start = pickled.read(_PICKLE_START_BYTES)
                return b"_rebuild_tensor" in start and b"_modules" not in start
    return False


def needs_trust_error(path: Path | str, why: str) -> InputError:
    """Return the error for a file that may be loaded only with `--trust-code`."""
    return InputError(f"loading {path} can run code ({why}); if you trust it, add --trust-code")
