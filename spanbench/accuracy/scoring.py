"""Score an accuracy log with the scorer that is registered for its data set."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from spanbench.accuracy.base import Score, Scorer, every_answer
from spanbench.accuracy.log import read_responses
from spanbench.conf.registry import load_plugin
from spanbench.datasets.base import Dataset
from spanbench.errors import InputError


def require_scorable(dataset: Dataset) -> None:
    if reason := getattr(dataset, "unscorable", None):
        raise InputError(f"{reason}; only performance can be measured")


def score_log(
    path: Path,
    name: str,
    dataset: Dataset,
    sample_count: int,
    step: Callable[[], None],
    logged_dtype: str | None = None,
) -> tuple[Score, int]:
    """Score the first `sample_count` samples, and return also how many the log answers.

    `step` is called for each entry, to report progress. Responses that were logged as
    `logged_dtype` are converted to the data set's own type.
    """
    own_dtype = getattr(dataset, "response_dtype", None)
    if logged_dtype and own_dtype is None:
        raise InputError(f"--response-dtype: {name} reads its responses in one type only; drop it")
    answered = set()

    def responses() -> Iterator[tuple[int, bytes]]:
        for index, response in every_answer(dataset, read_responses(path)):
            step()
            if index >= sample_count:
                continue
            answered.add(index)
            if logged_dtype and logged_dtype != own_dtype:
                response = _values(index, response, logged_dtype).astype(own_dtype).tobytes()
            yield index, response
        if not answered:
            raise InputError(
                f"the log has none of the first {sample_count:,} samples; drop --count"
            )

    scorer: Scorer = load_plugin("scorer", name)
    score = scorer(dataset, responses())
    # A plug-in's scorer may return NumPy numbers, which cannot be written as JSON.
    metrics = {name: float(value) for name, value in score.metrics.items()}
    by_item = {name: list(map(float, values)) for name, values in score.by_item.items()}
    score = replace(score, samples=int(score.samples), metrics=metrics, by_item=by_item)
    return score, len(answered)


def _values(index: int, response: bytes, dtype: str) -> np.ndarray:
    if len(response) % np.dtype(dtype).itemsize:
        raise InputError(
            f"the response to sample {index} has {len(response):,} bytes, which are not {dtype} "
            "values; check --response-dtype"
        )
    return np.frombuffer(response, dtype)
