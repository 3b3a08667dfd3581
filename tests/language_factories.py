from time import sleep
from types import SimpleNamespace

import torch

PREFILL_S, DECODE_S = 0.004, 0.001


class Echo(torch.nn.Module):
    """Repeats its prompt and then ends, at a known pace, behind Transformers' interface."""

    config = SimpleNamespace(is_encoder_decoder=False)
    generation_config = SimpleNamespace(eos_token_id=1, pad_token_id=0)

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Identity()

    def can_generate(self):
        return True

    def generate(self, input_ids, attention_mask, stopping_criteria, **settings):
        answers = [
            torch.cat([ids[mask == 1], torch.tensor([1])])
            for ids, mask in zip(input_ids, attention_mask, strict=True)
        ]
        sequences = input_ids
        for step, tokens in enumerate(torch.nn.utils.rnn.pad_sequence(answers)):
            sleep(DECODE_S if step else PREFILL_S)
            sequences = torch.cat([sequences, self.head(tokens)[:, None]], dim=1)
            stopping_criteria[0](sequences, None)
        return sequences


def echo():
    return Echo()
