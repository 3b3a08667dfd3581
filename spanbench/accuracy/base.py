"""This module defines a scorer, and the checks that every built-in scorer makes."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

from spanbench.errors import InputError

Responses = Iterable[tuple[int, bytes]]


@dataclass(frozen=True)
class Score:
    """A scorer returns this: its metrics, and the number of samples that they cover."""

    samples: int
    metrics: dict[str, float]
    text: str
    """This line is saved as `accuracy.txt`. It has the format of MLCommons' script, if any."""
    notes: list[str] = field(default_factory=list)
    by_item: dict[str, list[float]] = field(default_factory=dict, compare=False, repr=False)
    """For a metric that is a mean, this may list each item's score from 0 to 100, in the data
    set's order. `tune` then gives an interval for the accuracy that a candidate keeps."""


Scorer = Callable[[Any, Responses], Score]
"""A scorer takes the data set and the logged (index, response) pairs. An index can repeat."""


def every_answer(dataset: Sized, responses: Responses) -> Iterator[tuple[int, bytes]]:
    """Yield every response. Refuse an empty log, and an index outside the data set."""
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
    """Yield only the first response to each sample.

    MultiStream repeats samples to fill its last query, and they must not count twice.
    """
    seen = set()
    for index, response in every_answer(dataset, responses):
        if index not in seen:
            seen.add(index)
            yield index, response


def wrong_size(index: int, response: bytes, expected: str, also: str = "--dataset") -> InputError:
    """Return the error for a response of the wrong size. `also` is what else may be wrong."""
    return InputError(
        f"the response to sample {index} has {len(response):,} bytes, not {expected}; "
        f"check {also} and --response-dtype"
    )
