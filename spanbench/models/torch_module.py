"""Any artefact that PyTorch can run, as the callable itself."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from spanbench.models.artifact import Artifact
from spanbench.models.calling import bind_inputs
from spanbench.models.factory import call_factory
from spanbench.models.primitives.pytorch import build_module


def load_torch_model(artifact: Artifact) -> Callable[..., Any]:
    if artifact.format == "definition":
        return build_module(artifact.entry, artifact.path)
    model = call_factory(artifact.path, artifact.entry)
    return model.eval() if isinstance(model, torch.nn.Module) else model


def bind_torch_inputs(model: Callable[..., Any], artifact: Artifact) -> Callable[..., Any]:
    names = [spec.name for spec in artifact.inputs]
    # `torch.compile` hides the signature behind its own.
    original = getattr(model, "_orig_mod", model)
    return bind_inputs(model, names, getattr(original, "forward", original))


def weights_dtype(model: Callable[..., Any]) -> torch.dtype | None:
    """The type of most of the floating-point weights."""
    elements: Counter[torch.dtype] = Counter()
    for parameter in model.parameters() if isinstance(model, torch.nn.Module) else ():
        if parameter.is_floating_point():
            elements[parameter.dtype] += parameter.numel()
    return elements.most_common(1)[0][0] if elements else None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
