"""A manifest's `[generation]` and `[detection]` tables. Plain dataclasses, as timed children
take them.
"""

from dataclasses import dataclass
from typing import Literal

PROMPT_INPUT = "{input}"
PROMPT_INSTRUCTION = "{instruction}"


@dataclass(frozen=True)
class Generation:
    """How to prompt a language model and decode. There is no sampling, so that runs repeat."""

    prompt: str = f"{PROMPT_INSTRUCTION}\n\n{PROMPT_INPUT}"
    max_input_tokens: int = 512
    truncate: Literal["input", "prompt"] = "input"
    """What loses its end when the prompt is too long."""
    min_new_tokens: int = 1
    """Before the end token may come."""
    max_new_tokens: int = 128
    num_beams: int = 1

    def __post_init__(self) -> None:
        if self.prompt.count(PROMPT_INPUT) != 1:
            raise ValueError(f"prompt must hold {PROMPT_INPUT} once, where the text goes")
        for name in ("max_input_tokens", "min_new_tokens", "num_beams"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1")
        if self.max_new_tokens < 2:
            raise ValueError("max_new_tokens must be at least 2, for a time between tokens")
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens ({self.min_new_tokens}) is over max_new_tokens")


@dataclass(frozen=True)
class Detection:
    """What a detector's outputs are. The defaults are DETR's."""

    outputs: tuple[Literal["boxes", "logits", "scores", "labels", "count", "unused"], ...] = (
        "logits",
        "boxes",
    )
    box_order: Literal["cxcywh", "xyxy", "yxyx"] = "cxcywh"
    min_score: float = 0
    use_inv_map: bool = False
    """Label k is the k-th category of the annotations, and not the category with id k."""

    def __post_init__(self) -> None:
        named = sorted(name for name in self.outputs if name not in ("unused", "count"))
        if named not in (["boxes", "logits"], ["boxes", "labels", "scores"]):
            raise ValueError("outputs must name boxes, with logits or with scores and labels")
        if not 0 <= self.min_score <= 1:
            raise ValueError("min_score must be from 0 to 1")
        if "logits" not in self.outputs and self.box_order == "cxcywh":
            # Or an SSD with no box_order would be read as DETR is, and quietly score nothing.
            raise ValueError('with scores and labels, set box_order to "xyxy" or "yxyx"')
