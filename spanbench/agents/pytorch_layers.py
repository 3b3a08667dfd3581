"""Layer spans on PyTorch.

Each module's `forward` is wrapped. Forward hooks would cost several times as much, because they
put every call on `Module.__call__`'s slow path, and they switch off the fused transformer layers.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from spanbench.agents.base import LevelUnavailableError
from spanbench.tracer.recorder import Recorder
from spanbench.tracer.recording import Site


@contextmanager
def traced_layers(model: object, recorder: Recorder) -> Iterator[None]:
    if not isinstance(model, torch.nn.Module):
        raise LevelUnavailableError("the model is a plain function, not a torch.nn.Module")
    if _is_opaque(model):
        raise LevelUnavailableError("a compiled or scripted module does not call its layers")
    replaced = []
    for path, module in _layers(model):
        kind = type(module).__name__
        site = Site(path or kind, "layer", "framework", path, (("layer.type", kind),))
        replaced.append((module, vars(module).get("forward")))
        module.forward = recorder.wrap(module.forward, site)
    try:
        yield
    finally:
        for module, own_forward in replaced:
            if own_forward is None:
                del module.forward
            else:
                module.forward = own_forward


def _layers(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """A clock read inside a compiled part would split its graph, so those are left alone."""
    opaque: tuple[str, ...] = ()
    for path, module in model.named_modules():
        if _is_opaque(module):
            opaque += (f"{path}.",)
        elif not path.startswith(opaque):
            yield path, module


def _is_opaque(module: torch.nn.Module) -> bool:
    return (
        isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)
        or hasattr(module, "_orig_mod")
        or getattr(module, "_compiled_call_impl", None) is not None
    )
