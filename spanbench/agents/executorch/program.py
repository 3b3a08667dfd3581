"""Loading a `.pte` file into ExecuTorch's runtime, for the agent and for the profiler."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.runtime import Runtime

from spanbench.agents.executorch.reader import METHOD
from spanbench.agents.pytorch.tensors import from_host, to_host
from spanbench.datasets.base import Array
from spanbench.errors import InputError, one_line
from spanbench.models.artifact import Artifact
from spanbench.models.calling import find_tensors


class LoadedProgram:
    def __init__(self, model: Artifact, **settings: Any) -> None:
        path, self._memory_orders = Path(model.path), model.memory_orders
        try:
            self.program = Runtime.get().load_program(path, **settings)
            self._method = self.program.load_method(METHOD)
        except RuntimeError as error:
            raise InputError(
                f"ExecuTorch cannot load {path} ({one_line(error, 150)}); it may be cut off, or "
                "need a delegate or an operator that this build lacks"
            ) from error

    def predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if self._memory_orders:
            # The runtime reads the bytes in the exported order, whatever the tensor's strides are.
            tensors = list(map(_laid_out, inputs, self._memory_orders))
        else:
            tensors = [from_host(np.asarray(array, order="C")) for array in inputs]
        return [to_host(out) for out in find_tensors(self._method.execute(tensors), torch.Tensor)]


def _laid_out(array: Array, order: Sequence[int]) -> torch.Tensor:
    return from_host(np.asarray(array.transpose(order), order="C").transpose(np.argsort(order)))
