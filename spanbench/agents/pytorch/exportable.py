"""Preparing a PyTorch model for an exporter, with a cache key for the graph that it will give."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from spanbench.agents.pytorch.module import bind_torch_inputs, load_torch_model, weights_dtype
from spanbench.agents.pytorch.tensors import from_host
from spanbench.conf.inputs import FLOAT_DTYPES
from spanbench.datasets.base import Array
from spanbench.errors import InputError
from spanbench.models.artifact import Artifact
from spanbench.models.calling import find_tensors
from spanbench.models.input_arrays import model_inputs
from spanbench.store.cache import fingerprint


class _TensorsInAndOut(torch.nn.Module):
    """Wraps a model to take positional inputs and return a flat tuple, as exporters need."""

    def __init__(self, model: torch.nn.Module, artifact: Artifact) -> None:
        super().__init__()
        self.model = model
        # The model is already in eval mode, and an exported program's module refuses `eval()`.
        self.training = False
        # `partial` keeps PyTorch from registering the model as a child a second time.
        self._call = partial(bind_torch_inputs(model, artifact))
        self._dtype = getattr(torch, name) if (name := weights_dtype(model)) else None

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cast = [x.to(self._dtype) if self._dtype and x.is_floating_point() else x for x in inputs]
        return tuple(find_tensors(self._call(*cast), torch.Tensor))


@dataclass(frozen=True)
class Exportable:
    module: torch.nn.Module
    example: tuple[torch.Tensor, ...]
    key: str


def exportable(
    artifact: Artifact, dtype: str | None, sample: Sequence[Array], batch_size: int
) -> Exportable:
    model: Any = load_torch_model(artifact, torch.device("cpu"))
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"only a torch.nn.Module can be exported, and {artifact.entry}() returned "
            f"{type(model).__name__}; choose another --backend"
        )
    model = getattr(model, "_orig_mod", model)
    if dtype in FLOAT_DTYPES:
        model.to(getattr(torch, dtype))
    wrapper = _TensorsInAndOut(model, artifact)
    batch = [np.stack([array] * batch_size) for array in sample]
    # An export keeps its example's memory order, and a data set's image is often a transposed view.
    arrays = (np.array(array, order="C") for array in model_inputs(artifact.inputs, batch))
    example = tuple(map(from_host, arrays))
    # This call uses one thread, so that the outputs in the key do not depend on --threads.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        outputs = wrapper(*(x.clone() for x in example))
    torch.set_num_threads(threads)
    key = fingerprint(
        torch.__version__,
        artifact.fingerprint,
        [str(spec) for spec in artifact.inputs],
        artifact.batch_size,
        [(x.shape, x.dtype) for x in example],
        str(model),
        _digest([*model.parameters(), *model.buffers()]),
        # Whatever else steers `forward`, such as an environment variable, shows in its outputs.
        _digest(outputs),
    )
    return Exportable(wrapper, example, key)


def layer_paths(scopes: Iterable[str]) -> list[str]:
    """Return the model's own module paths, given the paths inside its wrapper."""
    return [path.removeprefix("model.") for path in scopes if path not in ("", "model")]


def _digest(tensors: Sequence[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
