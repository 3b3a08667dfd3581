"""A spanbench data set and its scorer, for regression on a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spanbench import InputError
from spanbench.plugin import DatasetRequest, Responses, Score, first_answers


class CsvTable:
    """A CSV file of numbers whose last column is to be predicted; needs --data-dir"""

    needs_data_dir = True

    def __init__(self, request: DatasetRequest) -> None:
        try:
            table = np.loadtxt(request.data_dir or "", np.float32, delimiter=",", ndmin=2)
        except (OSError, ValueError) as error:
            # The user sees this as one line, with no traceback.
            raise InputError(f"--data-dir should be a CSV file of numbers: {error}") from None
        self._features, self.labels = table[:, :-1], table[:, -1]

    def __len__(self) -> int:
        return len(self.labels)

    def load(self, index: int) -> Sequence[Any]:
        return [self._features[index]]

    def respond(self, outputs: Sequence[Any], indices: list[int]) -> Any:
        return outputs[0].reshape(len(indices)).astype(np.float32)


def score(dataset: CsvTable, responses: Responses) -> Score:
    errors = [
        abs(float(np.frombuffer(response, np.float32)[0] - dataset.labels[index]))
        for index, response in first_answers(dataset, responses)
    ]
    mean = sum(errors) / len(errors)
    return Score(samples=len(errors), metrics={"mean_abs_error": mean}, text=f"mae={mean:.6g}")
