"""Any Python callable on arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from spanbench.agents.base import ModelRequest
from spanbench.conf.inputs import FLOAT_DTYPES
from spanbench.datasets.base import Array
from spanbench.errors import InputError
from spanbench.models.calling import bind_inputs, find_tensors
from spanbench.models.definitions import DEFINITIONS
from spanbench.models.factory import call_factory
from spanbench.models.primitives.numpy import NumpyPrimitives

_NDARRAY = np.ndarray


class NumpyAgent:
    """Its threads are those of BLAS and OpenMP, which the process's environment has limited."""

    device = "cpu"

    def __init__(self, request: ModelRequest) -> None:
        model = request.model
        if request.device not in ("auto", "cpu"):
            raise InputError(f"the numpy backend has no {request.device}; use --device cpu")
        if request.dtype not in (None, *FLOAT_DTYPES):
            raise InputError(f"NumPy has no {request.dtype}; use {', '.join(FLOAT_DTYPES)}")
        input_dtypes = [spec.dtype for spec in model.inputs if spec.dtype in FLOAT_DTYPES]
        self.dtype: str | None = request.dtype or next(iter(input_dtypes), None)
        self.notes = []
        if model.format == "definition":
            self.dtype = self.dtype or "float32"
            self._call = DEFINITIONS[model.entry].build(NumpyPrimitives(model.path, self.dtype))
        else:
            names = [spec.name for spec in model.inputs]
            self._call = bind_inputs(call_factory(model.path, model.entry), names)
            if request.dtype:
                self.notes.append("--dtype converts a Python function's inputs, not its weights")
        if request.dtype and set(input_dtypes) - {request.dtype}:
            self._call = _casting(self._call, request.dtype)

    def predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        output = self._call(*inputs)
        if type(output) is _NDARRAY:
            return (output,)
        return find_tensors(output, _NDARRAY) or _as_arrays(output)


def _casting(call: Callable[..., Any], dtype: str) -> Callable[..., Any]:
    return lambda *inputs: call(*[x.astype(dtype) if x.dtype.kind == "f" else x for x in inputs])


def _as_arrays(output: object) -> Sequence[Array]:
    """Numbers, lists of them, and other libraries' arrays."""
    return [] if output is None else [np.atleast_1d(np.asarray(output))]
