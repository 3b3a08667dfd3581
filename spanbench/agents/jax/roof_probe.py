"""The work that shows a device's peak FLOP/s and bandwidth through JAX."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from spanbench.agents.base import Workload, queued
from spanbench.agents.devices import confine_to_cores


class JaxProbe:
    def __init__(self, device: str, threads: int) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        kind, _, number = device.partition(":")
        self._device = jax.devices(kind)[int(number or 0)]
        if kind == "cpu":
            confine_to_cores(threads)

    def product(self, side: int, dtype: str) -> Workload:
        if dtype == "float64":
            jax.config.update("jax_enable_x64", True)
        matrix = jnp.ones(
            (side, side), "float32" if dtype == "tf32" else dtype, device=self._device
        )
        precision = {"tf32": "tensorfloat32", "float32": "highest"}.get(dtype)
        result = "int32" if dtype == "int8" else None

        @jax.jit
        def multiply(left: Any, right: Any) -> Any:
            return jnp.matmul(left, right, precision=precision, preferred_element_type=result)

        return self._waited_for(lambda: multiply(matrix, matrix), 2 * side**3)

    def streams(self, size_bytes: int) -> Sequence[Workload]:
        values = jnp.ones(size_bytes // 8, "float32", device=self._device)
        return [self._waited_for(lambda: jnp.negative(values), size_bytes)]

    def _waited_for(self, work: Callable[[], Any], amount: int) -> Workload:
        if self._device.platform == "cpu":
            return lambda: work().block_until_ready(), amount
        return queued(work, amount, jax.block_until_ready)
