import numpy as np
import pytest

from spanbench.accuracy.log import read_responses
from spanbench.accuracy.top1 import score
from spanbench.datasets.classification import Classification
from spanbench.errors import InputError

DATASET = Classification(np.array([1, 2, 3, 4]), class_count=10, label_offset=0)
ONE, TWO = "0000803F", "00000040"


def log_of(*entries):
    lines = [f'{{ "seq_id" : 0, "qsl_idx" : {i}, "data" : "{data}" }}' for i, data in entries]
    return "[\n" + ",\n".join(lines) + "\n]\n"


def score_text(tmp_path, text):
    (tmp_path / "log.json").write_text(text)
    return score(DATASET, read_responses(tmp_path / "log.json"))


def test_the_first_duplicate_counts_and_only_logged_samples_divide(tmp_path):
    found = score_text(tmp_path, log_of((0, ONE), (1, TWO), (2, ONE), (0, TWO)))
    assert found.text == "accuracy=66.667%, good=2, total=3"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (log_of(), "no responses"),
        (log_of((0, "")), "has 0 bytes"),
        (log_of((4, ONE)), "has sample 4"),
        (log_of((0, ONE))[:-3], "cut off"),
        (log_of((0, ONE))[:-9], "line 2"),
    ],
)
def test_a_damaged_log_is_named_and_never_scored(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        score_text(tmp_path, text)
