"""GPT-2 as one forward pass over a prompt."""

import torch
from transformers import GPT2Config, GPT2Model


def small() -> torch.nn.Module:
    """GPT-2's architecture at a size that suits two cores. Weights do not change its speed."""
    config = GPT2Config(
        n_layer=6, n_embd=64, n_head=4, vocab_size=512, bos_token_id=0, eos_token_id=0
    )
    config.use_cache = False
    return GPT2Model(config).eval()


def full() -> torch.nn.Module:
    """The 124 million parameters of the published model, also with random weights."""
    return GPT2Model(GPT2Config(use_cache=False)).eval()
