"""What the harness asks of a scorer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Score:
    samples: int
    metrics: dict[str, float]
    text: str
    """The line for `accuracy.txt`, in the format of MLCommons' script where there is one."""


Scorer = Callable[[Any, Iterable[tuple[int, bytes]]], Score]
"""Takes the data set, and each logged sample index and response. An index can come twice."""
