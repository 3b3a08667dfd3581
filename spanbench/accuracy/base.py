"""What the harness asks of a scorer, and the checks that every built-in one makes."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

from spanbench.errors import InputError

Responses = Iterable[tuple[int, bytes]]


@dataclass(frozen=True)
class Score:
    samples: int
    metrics: dict[str, float]
    text: str
    """The line for `accuracy.txt`, in the format of MLCommons' script where there is one."""
    notes: list[str] = field(default_factory=list)


Scorer = Callable[[Any, Responses], Score]
"""Takes the data set, and each logged sample index and response. An index can come twice."""


def every_answer(dataset: Sized, responses: Responses) -> Iterator[tuple[int, bytes]]:
    """The responses, of which there must be some, and all to samples of this data set."""
    size, index = len(dataset), None
    for index, response in responses:
        if not 0 <= index < size:
            raise InputError(
                f"the log has sample {index}, but the data set has {size:,}; "
                "score it with the data, and any tokenizer, that it was made from"
            )
        yield index, response
    if index is None:
        raise InputError("the accuracy log has no responses; a performance run's log is empty")


def first_answers(dataset: Sized, responses: Responses) -> Iterator[tuple[int, bytes]]:
    """MultiStream repeats samples to fill its last query."""
    seen = set()
    for index, response in every_answer(dataset, responses):
        if index not in seen:
            seen.add(index)
            yield index, response


def wrong_size(index: int, response: bytes, expected: str, also: str = "--dataset") -> InputError:
    return InputError(
        f"the response to sample {index} has {len(response):,} bytes, not {expected}; "
        f"check {also} and --response-dtype"
    )
