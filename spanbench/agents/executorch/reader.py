"""Reading an ExecuTorch program's inputs, precision and memory plan from its file."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from spanbench.agents.dtypes import commonest_dtype
from spanbench.conf.inputs import Axis
from spanbench.errors import InputError, one_line
from spanbench.models.artifact import Artifact
from spanbench.models.formats import cut_off_error
from spanbench.models.signature import BatchedInput, with_signature

METHOD = "forward"
_DTYPES = {
    "BYTE": "uint8",
    "CHAR": "int8",
    "SHORT": "int16",
    "INT": "int32",
    "LONG": "int64",
    "HALF": "float16",
    "FLOAT": "float32",
    "DOUBLE": "float64",
}


def layers_file(program: Path) -> Path:
    """Return the path of the file in which our exporter lists each instruction's layers."""
    return program.with_suffix(".layers.json")


def read_program(unread: Artifact) -> Artifact:
    """Describe a program's inputs and precision.

    A dynamic input has only an upper bound for each axis, so every axis is taken to be free.
    """
    plan = execution_plan(Path(unread.path))
    bounds: dict[str, int] = {}
    found, batch_bounds, orders = [], [], []
    for number, tensor in enumerate(plan.values[index].val for index in plan.inputs):
        name = f"input_{number}"
        if not hasattr(tensor, "sizes"):
            raise InputError(f"{unread.path}: {name} is not a tensor; only tensors can be fed")
        shape: tuple[Axis, ...] = tuple(tensor.sizes)
        if tensor.shape_dynamism and shape:
            axes = [f"{name}[{axis}]" for axis in range(len(shape))]
            bounds |= dict(zip(axes[1:], tensor.sizes[1:], strict=True))
            batch_bounds.append(tensor.sizes[0])
            shape = tuple(axes)
        found.append(BatchedInput(name, shape, _dtype(tensor)))
        orders.append(tuple(tensor.dim_order))
    artifact = with_signature(unread, found, dtype=None)
    return replace(
        artifact,
        default_lengths=bounds,
        max_batch_size=min(batch_bounds, default=None),
        dtype=_weights_dtype(plan),
        memory_orders=tuple(orders) if any(list(each) != sorted(each) for each in orders) else (),
    )


def execution_plan(path: Path) -> Any:
    from executorch.exir._serialize._program import deserialize_pte_binary

    try:
        plans = deserialize_pte_binary(path.read_bytes()).program.execution_plan
    except Exception as error:
        raise cut_off_error(path, "an ExecuTorch program", one_line(error, 80)) from error
    if plan := next((each for each in plans if each.name == METHOD), None):
        return plan
    raise InputError(
        f"{path} has no method {METHOD}, only {', '.join(each.name for each in plans)}; "
        "export the module's forward"
    )


def _weights_dtype(plan: Any) -> str | None:
    """Return the weights' type, or None if a delegate keeps them in a form of its own."""
    if plan.delegates:
        return None
    weights = [value.val for value in plan.values if getattr(value.val, "data_buffer_idx", 0)]
    return commonest_dtype((_dtype(tensor), math.prod(tensor.sizes)) for tensor in weights)


def _dtype(tensor: Any) -> str:
    name: str = tensor.scalar_type.name
    return _DTYPES.get(name, name.lower())
