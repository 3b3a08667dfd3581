import os

import torch
from torch import nn


def nested():
    return nn.Sequential(
        nn.Linear(64, 32), nn.Sequential(nn.ReLU(), nn.Dropout(), nn.Linear(32, 10))
    )


def in_bfloat16():
    return nested().to(torch.bfloat16)


def plain_function():
    return lambda x: x.relu()


class _Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(512, 8)

    def forward(self, ids, unused=None, mask=None):
        scale = float(os.environ.get("SCALE", "1"))
        return {"pooled": (self.table(ids) * mask[..., None]).sum(1) * scale, "cache": None}


def takes_keywords():
    return _Keywords()


def answers_on_the_cpu():
    return lambda x: x.cpu()


def convolutional():
    return nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.Flatten())


def under_autocast():
    return torch.autocast("cpu", torch.bfloat16)(nested().eval().forward)


def quantised():
    return torch.ao.quantization.quantize_dynamic(nested(), {nn.Linear})


class WithFunctionalRelu(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.big = torch.nn.Conv2d(16, 32, 7, padding=3)
        self.side = torch.nn.Conv2d(16, 32, 1)
        self.head = torch.nn.Linear(32, 16)

    def forward(self, x):
        return torch.relu(self.head(torch.relu(self.big(x) + self.side(x)).mean((2, 3))))


def with_batch_norms():
    def block():
        return torch.nn.Conv2d(16, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.ReLU()

    return torch.nn.Sequential(*block(), *block())
