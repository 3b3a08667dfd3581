"""A manifest's `[generation]`, `[detection]` and `[text]` tables.

They are plain dataclasses because they are sent to child processes, which may not have pydantic.
"""

import math
from dataclasses import dataclass
from typing import Literal

PROMPT_INPUT = "{input}"
PROMPT_INSTRUCTION = "{instruction}"
DEFAULT_INPUT_TOKENS = 128


@dataclass(frozen=True)
class Generation:
    """How to prompt a language model and decode. There is no sampling, so runs are repeatable."""

    prompt: str = f"{PROMPT_INSTRUCTION}\n\n{PROMPT_INPUT}"
    max_input_tokens: int = 512
    """The most tokens that a prompt keeps, before any chat template. With 0, none is cut."""
    truncate: Literal["input", "prompt"] = "input"
    """Whether the end of the input or of the whole prompt is cut off if the prompt is too long."""
    min_new_tokens: int = 0
    """The number of tokens to generate before the end token is allowed.

    0 stands for the model's own minimum, or for 1 if it has none, because LoadGen needs two tokens.
    """
    max_new_tokens: int = 128
    num_beams: int = 1
    chat_template: bool | None = None
    """Whether prompts go through the model's chat template. With None, they do if it has one."""
    stored_tokens: bool | None = None
    """Whether the token ids that a data file holds are sent in place of its text."""
    response_dtype: Literal["int32", "int64"] | None = None
    """The type of the token ids that LoadGen logs, which is int64 if this is None."""

    def __post_init__(self) -> None:
        if self.prompt.count(PROMPT_INPUT) != 1:
            raise ValueError(f"prompt must hold {PROMPT_INPUT} once, where the text goes")
        if self.max_input_tokens < 0:
            raise ValueError("max_input_tokens must be at least 1, or 0 for no limit")
        if self.num_beams < 1:
            raise ValueError("num_beams must be at least 1")
        if self.min_new_tokens < 0:
            raise ValueError("min_new_tokens must be at least 1, or 0 for the model's own minimum")
        if self.max_new_tokens < 2:
            raise ValueError("max_new_tokens must be at least 2, to time the gap between tokens")
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens ({self.min_new_tokens}) is over max_new_tokens")


@dataclass(frozen=True)
class Detection:
    """How to read a detector's outputs. The defaults are DETR's."""

    outputs: tuple[Literal["boxes", "logits", "scores", "labels", "count", "unused"], ...] = (
        "logits",
        "boxes",
    )
    box_order: Literal["cxcywh", "xyxy", "yxyx"] = "cxcywh"
    min_score: float = 0
    use_inv_map: bool = False
    """If true, label k means the k-th category of the annotations, and not the one with id k."""

    def __post_init__(self) -> None:
        named = sorted(name for name in self.outputs if name not in ("unused", "count"))
        if named not in (["boxes", "logits"], ["boxes", "labels", "scores"]):
            raise ValueError("outputs must name boxes, with logits or with scores and labels")
        if not 0 <= self.min_score <= 1:
            raise ValueError("min_score must be from 0 to 1")
        if "logits" not in self.outputs and self.box_order == "cxcywh":
            # Otherwise an SSD with no box_order would be read like DETR, and silently score 0.
            raise ValueError('with scores and labels, set box_order to "xyxy" or "yxyx"')


@dataclass(frozen=True)
class TextOptions:
    """How to read a table of texts. A column that is None has its usual name."""

    text_column: str | None = None
    text_pair_column: str | None = None
    label_column: str | None = None
    label_names: tuple[str, ...] = ()
    """The file's labels, in the order of the model's classes."""
    threshold: float | None = None
    """For a model that gives one score, the score above which a sample is class 1."""
    max_length: int | None = None
    language: str | None = None
    """For transcripts, the code of the language that is spoken, such as `de`."""

    def __post_init__(self) -> None:
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise ValueError("threshold must be a finite number")
        if self.max_length is not None and self.max_length < 1:
            raise ValueError("max_length must be at least 1")
