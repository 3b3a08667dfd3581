"""Five runs that each waste time in one way, and the models that they use."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

KINDS = ("threads", "batch_delay", "padding", "unfilled_batches", "overhead")
"""The kind of finding that must come first in each run."""
_WIDTH = 64


def planted_run(kind: str, folder: Path) -> list[str]:
    """Write the files that a run needs, and return the arguments of `spanbench run`."""
    if kind == "threads":
        return [_products(folder), "--threads", str(8 * len(os.sched_getaffinity(0)))]
    if kind == "overhead":
        traced = "--threads 1 --input x:16:float32 --trace-level library --trace-queries 50"
        return [f"{__file__}:tiny_layers", *traced.split()]
    if kind == "batch_delay":
        load = "--scenario Server --qps 1000 --max-latency-ms 1000 --max-batch-size 32"
        held = f"--threads 1 --input x:4x{_WIDTH}:float32 {load} --max-batch-delay-ms 5"
        return [f"{__file__}:costly_positions", *held.split()]
    model, lengths, flags = {
        "padding": ("costly_positions", [256, *[16] * 7] * 32, "Offline --option padding=true"),
        "unfilled_batches": ("costly_call", range(4, 68), "MultiStream"),
    }[kind]
    data = folder / f"{kind}.npz"
    np.savez(data, *(np.ones((length, _WIDTH), np.float32) for length in lengths))
    arrays = ["--dataset", "arrays", "--data-dir", str(data), "--threads", "1"]
    return [f"{__file__}:{model}", *arrays, "--scenario", *flags.split()]


def costly_positions() -> Callable[[Any], Any]:
    """Make a model whose time is in proportion to the length of its input."""
    weights = np.full((_WIDTH, 256), 0.01, np.float32)
    return lambda x: np.tanh(x @ weights).sum(axis=1)


def costly_call() -> Callable[[Any], Any]:
    """Make a model that prepares its weights in every call, whatever the size of the batch."""
    weights = np.full((_WIDTH, 1024), 0.01, np.float32)
    return lambda x: x.sum(axis=1) @ np.tanh(weights)


def tiny_layers() -> Any:
    from torch import nn

    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(24)))


def _products(folder: Path) -> str:
    import onnx.parser

    steps = "".join(f"p{n} = MatMul(h{n}, h0)\nh{n + 1} = Tanh(p{n})\n" for n in range(6))
    graph = f"products (float[N,128,128] h0) => (float[N,128,128] h6) {{ {steps} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    onnx.save(model, path := folder / "products.onnx")
    return str(path)
