"""`torch.compile`: its limits, and what it has done so far."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from spanbench.errors import InputError

_MAX_COMPILED_SHAPES = 4096


def compile_model(model: Callable[..., Any], mode: str) -> Callable[..., Any]:
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("torch.compile cannot compile TorchScript; drop --option compile")
    return torch.compile(model, mode=mode, dynamic=False)


def allow_many_shapes() -> None:
    """Raise the limit on recompilations, past which PyTorch runs eagerly with only a warning."""
    torch._dynamo.config.recompile_limit = _MAX_COMPILED_SHAPES
    torch._dynamo.config.accumulated_recompile_limit = _MAX_COMPILED_SHAPES


def compilation_count() -> int:
    """Count this process's compiled graphs, including those that a model compiled itself."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


def has_run_cuda_graphs(ordinal: int) -> bool:
    """Return whether compiled code that this thread has called on this GPU uses CUDA graphs."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return trees is not None and trees.get_manager(ordinal, create_if_none_exists=False) is not None


def shared_cuda_graphs_error(workers: int) -> InputError:
    """Return the refusal of CUDA graphs with several workers.

    A graph always reads and writes the same memory, so one worker's batch would overwrite
    another's. Some versions of PyTorch also fail an assertion on a second thread.
    """
    return InputError(
        f"the compiled model uses CUDA graphs, whose buffers {workers} workers cannot share; drop "
        "--workers, or compile with the mode default or max-autotune-no-cudagraphs"
    )
