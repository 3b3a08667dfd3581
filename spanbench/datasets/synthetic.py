"""Make seeded random samples in the model's input shapes. They cannot be scored for accuracy."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spanbench.conf.inputs import (
    ANY_SHAPE,
    BFLOAT16,
    INTEGER_LIMITS,
    STRING,
    InputSpec,
    with_example_lengths,
)
from spanbench.datasets.base import Array, DatasetRequest
from spanbench.datasets.language.synthetic_prompts import SyntheticPrompts
from spanbench.datasets.language.text import generated_tokens
from spanbench.errors import InputError

SYNTHETIC = "synthetic"
MAX_SAMPLES = 1024
MIN_SAMPLES = 8
TOTAL_BYTES = 64_000_000
"""The samples together exceed most CPU caches, as real data would, but are quick to make."""
MAX_SAMPLE_BYTES = 2_000_000_000
_WORDS = ("the", "a", "of", "time", "people", "water", "good", "new", "see", "make", "long", "day")
_WORDS_PER_STRING = 8


class Synthetic:
    """Random values in the model's input shapes; performance only"""

    ignores_indices = True
    needs_data_dir = False
    needs_batch_first = True
    serves_text = True

    def __new__(cls, request: DatasetRequest) -> Any:
        """Prompts are made of words, unless a model in process has no tokenizer to split them."""
        has_words = request.served_text or (request.input_tokens and request.tokenizer)
        return SyntheticPrompts(request) if has_words else super().__new__(cls)

    def __init__(self, request: DatasetRequest) -> None:
        if not request.inputs:
            raise InputError(
                "this model does not say what it takes; describe one sample with --input, "
                "for example --input x:3x224x224:float32, or choose a --dataset"
            )
        if request.shared_prefix_tokens:
            raise InputError("--shared-prefix-tokens needs the model's tokenizer; give --tokenizer")
        for spec in request.inputs:
            _require_known_shape(spec)
        self._inputs, self._generation = request.inputs, request.generation
        sample_bytes = sum(
            math.prod(_shape(spec, 1)) * np.dtype(_stored_dtype(spec)).itemsize
            for spec in self._inputs
        )
        if sample_bytes > MAX_SAMPLE_BYTES:
            raise InputError(
                f"one sample would take {sample_bytes / 1e9:,.0f} GB; check the shape in --input"
            )
        fitting = min(MAX_SAMPLES, max(MIN_SAMPLES, TOTAL_BYTES // max(sample_bytes, 1)))
        self._count = request.count or fitting

    def __len__(self) -> int:
        return self._count

    def load(self, index: int) -> Sequence[Array]:
        random = np.random.default_rng(index)
        # All ranges of lengths share one random draw, so that ids and their mask are equally long.
        position = random.random()
        return [_fill(spec, _shape(spec, position), random) for spec in self._inputs]

    def respond(self, outputs: Sequence[Array], indices: list[int]) -> Array | Sequence[Array]:
        if self._generation:
            tokens = outputs[0].astype(self._generation.response_dtype or np.int64, copy=False)
            return generated_tokens(tokens, outputs[1])
        return outputs[0]


def _require_known_shape(spec: InputSpec) -> None:
    if spec.shape == ANY_SHAPE:
        raise InputError(
            f"the model does not give the shape of input '{spec.name}'; give it with --input, "
            f"for example --input {replace(spec, shape=(224, 224, 3))}"
        )
    if open_axes := [axis for axis in spec.shape if isinstance(axis, str)]:
        raise InputError(
            f"input '{spec.name}' leaves the length of axis '{open_axes[0]}' open; "
            f"give it with --input, for example --input {with_example_lengths(spec)}"
        )


def _shape(spec: InputSpec, position: float) -> list[int]:
    """Return the shape, taking from each range the length at `position`, which is from 0 to 1."""
    return [
        min(axis[1], axis[0] + int(position * (axis[1] - axis[0] + 1)))
        if isinstance(axis, tuple)
        else int(axis)
        for axis in spec.shape
    ]


def has_arbitrary_integers(spec: InputSpec) -> bool:
    """Return whether nothing says what this input's integers should be, so that they are 0 or 1."""
    is_stated = spec.high is not None or spec.value is not None or _is_mask(spec)
    return spec.dtype in INTEGER_LIMITS and spec.dtype not in ("bool", "uint8") and not is_stated


def _is_mask(spec: InputSpec) -> bool:
    return spec.high is None and "mask" in spec.name.lower()


def _stored_dtype(spec: InputSpec) -> str:
    """Return a type of NumPy's own. The harness converts a sample to the model's as it loads it."""
    return {BFLOAT16: "float32", STRING: "U64"}.get(spec.dtype, spec.dtype)


def _fill(spec: InputSpec, shape: list[int], random: np.random.Generator) -> Array:
    if spec.dtype == STRING:
        texts = [
            " ".join(random.choice(_WORDS, _WORDS_PER_STRING)) if spec.value is None else spec.value
            for _ in range(math.prod(shape))
        ]
        return np.array(texts, dtype=str).reshape(shape)
    if spec.value is not None:
        return np.full(shape, spec.value, _stored_dtype(spec))
    if spec.dtype not in INTEGER_LIMITS:
        return random.random(shape, dtype=np.float32).astype(_stored_dtype(spec), copy=False)
    if _is_mask(spec):
        # A random mask would hide half of the input, and let some kernels skip it.
        return np.ones(shape, dtype=spec.dtype)
    # 0 and 1 are in range for any embedding table or segment id.
    high = spec.high or (256 if spec.dtype == "uint8" else 2)
    return random.integers(high, size=shape, dtype=np.uint64).astype(spec.dtype)
