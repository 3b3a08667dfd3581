"""Factories whose slowness is known."""

import itertools
import time
from collections import OrderedDict


def takes_5_ms():
    def model(x):
        time.sleep(0.005)
        return x

    return model


def stalls_now_and_then():
    from torch import nn

    calls = itertools.count(1)

    class Stall(nn.Module):
        def forward(self, x):
            if next(calls) % 100 == 0:
                time.sleep(0.2)
            return x

    middle = nn.Sequential(OrderedDict(fc=nn.Linear(8, 8), stall=Stall()))
    return nn.Sequential(nn.Linear(8, 8), middle, nn.Linear(8, 2))
