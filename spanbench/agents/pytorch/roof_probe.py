"""The work that shows a device's peak FLOP/s and bandwidth through PyTorch."""

from collections.abc import Callable, Sequence

import torch

from spanbench.agents.base import Workload, queued

_READ_BYTES = 256 << 20


class PyTorchProbe:
    def __init__(self, device: str, threads: int) -> None:
        self._device = torch.device(device)
        torch.set_num_threads(threads)

    def product(self, side: int, dtype: str) -> Workload:
        kind = getattr(torch, "float32" if dtype == "tf32" else dtype)
        left = torch.ones(side, side, dtype=kind, device=self._device)
        # A linear layer's weight is transposed too, and integer kernels are fastest that way.
        right = left.clone().T
        if (dtype, self._device.type) == ("float32", "cpu"):
            # A 1x1 convolution is the same product in oneDNN, which can be twice as fast as BLAS.
            image, filters = left.view(1, side, side // 16, 16), left.view(side, side, 1, 1)
            return lambda: torch.conv2d(image, filters), 2 * side**3

        def multiply() -> object:
            torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
            return torch._int_mm(left, right) if dtype == "int8" else left @ right

        return self._waited_for(multiply, 2 * side**3)

    def streams(self, size_bytes: int) -> Sequence[Workload]:
        values = torch.ones(size_bytes // 4, device=self._device)
        # One kernel reads a small array many times, as starting a kernel takes longer than a read.
        rows = values.view(-1, 1024).expand(max(1, _READ_BYTES // size_bytes), -1, -1)
        return [
            self._waited_for(values.neg_, 2 * size_bytes),
            self._waited_for(lambda: rows.sum(-1), 4 * rows.numel()),
        ]

    def _waited_for(self, work: Callable[[], object], amount: int) -> Workload:
        if self._device.type == "cpu":
            return work, amount
        accelerator = getattr(torch, self._device.type)
        return queued(work, amount, lambda _: accelerator.synchronize(self._device))
