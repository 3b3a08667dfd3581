"""A serialized `jax.export.Exported`: StableHLO, with no Python in it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from spanbench.models.artifact import Artifact
from spanbench.models.formats import cut_off
from spanbench.models.signature import BatchedInput, with_signature


def read_exported(unread: Artifact) -> Artifact:
    found = [
        BatchedInput(
            f"input_{number}",
            tuple(axis if isinstance(axis, int) else str(axis) for axis in value.shape),
            value.dtype.name,
        )
        for number, value in enumerate(load_exported(unread).in_avals)
    ]
    return with_signature(unread, found, dtype=None)


def load_exported(artifact: Artifact) -> jax.export.Exported:
    path = Path(artifact.path)
    try:
        return jax.export.deserialize(bytearray(path.read_bytes()))
    except Exception as error:
        raise cut_off(path, "a serialized jax.export that this JAX reads") from error


def positional_call(exported: Any) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        args, kwargs = exported.in_tree.unflatten(inputs)
        return exported.call(*args, **kwargs)

    return call
