"""A PyTorch module exported to ONNX, cached under all that could change the graph."""

import hashlib
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spanbench.conf.inputs import FLOAT_DTYPES
from spanbench.datasets.base import Array
from spanbench.errors import InputError, one_line
from spanbench.models.artifact import Artifact
from spanbench.models.calling import find_tensors
from spanbench.models.onnx_layers import LAYERS_KEY, TORCH_SCOPES_KEY, torch_module_paths
from spanbench.models.primitives.onnx import OPSET
from spanbench.models.readers.onnx import read_onnx
from spanbench.models.torch_module import bind_torch_inputs, load_torch_model, weights_dtype
from spanbench.store.cache import cached_folder, fingerprint

_FILE_NAME = "model.onnx"
_EXPORT_VERSION = 2
_STACK_TRACE_KEY = "pkg.torch.onnx.stack_trace"


class _TensorsInAndOut(torch.nn.Module):
    """The model with positional inputs and a flat tuple of outputs, as ONNX needs."""

    def __init__(self, model: torch.nn.Module, artifact: Artifact) -> None:
        super().__init__()
        self.model = model
        # Wrapped, or a module would be registered as a second copy of the model.
        self._call = partial(bind_torch_inputs(model, artifact))
        self._dtype = getattr(torch, name) if (name := weights_dtype(model)) else None

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cast = [x.to(self._dtype) if self._dtype and x.is_floating_point() else x for x in inputs]
        return tuple(find_tensors(self._call(*cast), torch.Tensor))


def export_module(artifact: Artifact, dtype: str | None, sample: Sequence[Array]) -> Artifact:
    model = load_torch_model(artifact, torch.device("cpu"))
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"only a torch.nn.Module can be exported to ONNX, and {artifact.entry}() returned "
            f"{type(model).__name__}; choose another --backend"
        )
    model = getattr(model, "_orig_mod", model)
    if dtype in FLOAT_DTYPES:
        model.to(getattr(torch, dtype))
    wrapper = _TensorsInAndOut(model, artifact).eval()
    # The exporter takes an axis of length 1 to be fixed, so the example has two samples.
    example = [np.stack([array] * (artifact.batch_size or 2)) for array in sample]
    free_axes = [
        ([] if artifact.batch_size else [0])
        + [number for number, axis in enumerate(spec.shape, start=1) if isinstance(axis, tuple)]
        for spec in artifact.inputs
    ]
    # On one thread, so that the outputs in the key do not depend on --threads.
    torch.set_num_threads(1)
    with torch.no_grad():
        outputs = wrapper(*map(torch.tensor, example))
    key = fingerprint(
        _EXPORT_VERSION,
        [version(package) for package in ("torch", "onnx", "onnxscript")],
        artifact.fingerprint,
        [spec.name for spec in artifact.inputs],
        [(array.shape, array.dtype) for array in example],
        free_axes,
        str(model),
        _digest([*model.parameters(), *model.buffers()]),
        # Whatever else steers `forward`, such as an environment variable, shows in its outputs.
        _digest(outputs),
    )
    folder = cached_folder(
        "export", key, lambda new: _export(wrapper, artifact, example, free_axes, new / _FILE_NAME)
    )
    return read_onnx(Artifact("onnx", str(folder / _FILE_NAME), fingerprint=artifact.fingerprint))


def _export(
    wrapper: torch.nn.Module,
    artifact: Artifact,
    example: list[Array],
    free_axes: list[list[int]],
    path: Path,
) -> None:
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free_axes)
    try:
        program: Any = torch.onnx.export(
            wrapper,
            tuple(map(torch.tensor, example)),
            dynamo=True,
            opset_version=OPSET,
            input_names=[spec.name for spec in artifact.inputs],
            dynamic_shapes=(shapes,),
        )
    except Exception as error:
        cause = one_line(error.__cause__ or error, limit=200)
        raise InputError(
            f"PyTorch cannot export this model to ONNX ({cause}); "
            "export it yourself and give the .onnx file, or use --backend pytorch"
        ) from error
    for node in program.model.graph.all_nodes():
        # It holds this computer's file paths.
        node.metadata_props.pop(_STACK_TRACE_KEY, None)
        # The first path is the wrapper's name for the model, which starts all the others.
        paths = torch_module_paths(node.metadata_props.get(TORCH_SCOPES_KEY, ""))[1:]
        node.metadata_props[LAYERS_KEY] = "/".join(path.removeprefix("model.") for path in paths)
    program.save(path)


def _digest(tensors: Sequence[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
