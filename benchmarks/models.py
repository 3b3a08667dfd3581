"""The factories that the benchmarks run."""

from collections.abc import Callable
from typing import Any

import numpy as np


def do_nothing() -> Callable[[Any], Any]:
    """Make a model that returns ten fixed float32 scores for each sample."""
    scores = np.arange(320, dtype=np.float32).reshape(32, 10)
    by_batch_size = [scores[:size] for size in range(len(scores) + 1)]
    return lambda x: by_batch_size[len(x)]


def strongest_colour() -> Callable[[Any], Any]:
    """Make a model that gives class 0, 1 or 2 by the colour of an image's middle pixel."""
    return lambda images: images[:, :, 112, 112].argmax(1)


def small_gpt2() -> Any:
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(
        n_layer=6, n_embd=64, n_head=4, vocab_size=512, bos_token_id=0, eos_token_id=0
    )
    config.use_cache = False
    return GPT2Model(config).eval()


def same_on_any_threads() -> Callable[[Any], Any]:
    """Make a model that computes in Python, so that the number of threads cannot matter."""
    return lambda x: x + sum(range(2000))
