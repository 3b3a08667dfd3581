"""Models that a backend cannot load as they are, converted to ONNX once and cached."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spanbench.conf.choices import Dtype, storage_dtype
from spanbench.conf.registry import require
from spanbench.datasets.base import Array
from spanbench.errors import InputError
from spanbench.models.artifact import Artifact
from spanbench.store.cache import cached_folder, file_sha256, fingerprint

CONVERTIBLE_FORMATS = ("definition", "factory", "huggingface", "torch-pickle", "unet3d")
_FILE_NAME = "model.onnx"


def to_onnx(artifact: Artifact, dtype: str | None, sample: Sequence[Array]) -> Artifact:
    """`sample` is the largest that will run."""
    if dtype == Dtype.BFLOAT16:
        raise InputError("conversion to ONNX has no bfloat16; use --dtype float16 or float32")
    dtype = storage_dtype(dtype)
    if artifact.format == "definition":
        require(["onnx"], extra="onnxruntime", needed_by="conversion to ONNX")
        return _from_definition(artifact, dtype or Dtype.FLOAT32.value)
    require(["torch", "onnx", "onnxscript"], extra="torch", needed_by="export to ONNX")
    from spanbench.models.torch_export import export_module

    return export_module(artifact, dtype, sample)


def _from_definition(artifact: Artifact, dtype: str) -> Artifact:
    def write(folder: Path) -> None:
        from spanbench.models.primitives.onnx import build_graph

        graph = build_graph(artifact.entry, artifact.path, dtype)
        (folder / _FILE_NAME).write_bytes(graph.SerializeToString())

    here = Path(__file__).parent
    code = [
        *sorted(here.glob("definitions/*.py")),
        here / "primitives/base.py",
        here / "primitives/onnx.py",
    ]
    key = fingerprint(artifact.entry, artifact.fingerprint, dtype, *map(file_sha256, code))
    path = cached_folder(f"{artifact.entry}-onnx", key, write) / _FILE_NAME
    return replace(artifact, format="onnx", path=str(path), entry="", dtype=dtype)
