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


def sleeps_for_its_input():
    def model(x):
        time.sleep(float(x.sum()))
        return x

    return model


def stalls_late():
    from torch import nn

    calls = itertools.count()

    class Stall(nn.Module):
        def forward(self, x):
            call = next(calls)
            time.sleep(0.2 if call > 3000 and call % 25 == 0 else 0.0005)
            return x

    return nn.Sequential(OrderedDict(first=nn.Linear(8, 8), stall=Stall(), last=nn.Linear(8, 2)))
