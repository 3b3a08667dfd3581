import numpy as np

from spanbench.conf.inputs import parse_input
from spanbench.datasets.base import DatasetRequest
from spanbench.datasets.digits import Digits, load_split
from spanbench.datasets.synthetic import Synthetic
from tests.support import held_out_digits


def test_the_scored_digits_are_not_among_those_trained_on():
    dataset, (pixels, labels) = Digits(DatasetRequest()), held_out_digits()
    assert np.array_equal([dataset.load(index)[0] for index in range(len(dataset))], pixels)
    assert np.array_equal(dataset.labels, labels)
    training = {row.tobytes() for row in load_split("training")[0]}
    assert len(training) == 1797 - 360
    assert not training & {row.tobytes() for row in pixels}


def test_synthetic_samples_are_repeatable_bounded_and_consistent_in_length():
    inputs = ("ids:4-6:int64:512", "attention_mask:4-6:int64", "x:2x3:float16")
    dataset = Synthetic(DatasetRequest(inputs=tuple(map(parse_input, inputs))))
    samples = [dataset.load(index) for index in range(len(dataset))]
    ids = np.concatenate([sample[0] for sample in samples])
    assert (ids.min(), ids.max(), ids.dtype) == (0, 511, np.int64)
    assert {(len(ids), mask.sum()) for ids, mask, _ in samples} == {(4, 4), (5, 5), (6, 6)}
    assert (samples[0][2].shape, samples[0][2].dtype) == ((2, 3), np.float16)
    assert np.array_equal(dataset.load(5)[0], samples[5][0])
