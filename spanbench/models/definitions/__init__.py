"""Networks written once, over a table of primitives that each framework fills in natively."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from spanbench.conf.inputs import InputSpec
from spanbench.models.definitions.digits_mlp import digits_mlp, trained_digits_weights
from spanbench.models.definitions.resnet import resnet50
from spanbench.models.primitives.base import Layer, Primitives


@dataclass(frozen=True)
class Definition:
    build: Callable[[Primitives], Layer]
    inputs: tuple[InputSpec, ...]
    outputs: tuple[str, ...] = ("logits",)
    default_weights: Callable[[], Path] | None = None


DEFINITIONS = {
    "digits-mlp": Definition(
        digits_mlp, (InputSpec("pixels", (64,), "float32"),), default_weights=trained_digits_weights
    ),
    "resnet50": Definition(resnet50, (InputSpec("pixel_values", (3, 224, 224), "float32"),)),
}
