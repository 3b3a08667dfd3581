import numpy as np
import pytest

import spanbench
from spanbench.models.definitions.digits_mlp import trained_digits_weights
from tests.support import held_out_digits, responses

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sklearn_classifier():
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier

    pixels, labels = load_digits(return_X_y=True)
    training = np.arange(len(labels)) % 5 != 0
    network = MLPClassifier((128, 64), random_state=0, max_iter=500)
    return network.fit(pixels[training] / 16, labels[training])


@pytest.mark.parametrize(
    "backend", ["numpy", "onnxruntime", pytest.param("pytorch", marks=pytest.mark.full)]
)
def test_digits_mlp_predicts_what_scikit_learn_does(sklearn_classifier, backend):
    run = spanbench.run("digits-mlp", backend=backend, mode="accuracy", scenario="Offline")
    pixels, labels = held_out_digits()
    expected = sklearn_classifier.predict(pixels)
    assert {i: answer[0] for i, answer in responses(run.folder)} == dict(enumerate(expected))
    assert run.accuracy.metrics["top1"] == pytest.approx(100 * np.mean(expected == labels))
    assert run.accuracy.metrics["top1"] > 95


def test_digits_mlp_is_trained_once():
    made_ns = trained_digits_weights().stat().st_mtime_ns
    assert trained_digits_weights().stat().st_mtime_ns == made_ns


@pytest.mark.parametrize(
    ("backend", "scenario"),
    [
        pytest.param("pytorch", "SingleStream", marks=pytest.mark.full),
        ("onnxruntime", "Server"),
        pytest.param("tensorflow", "MultiStream", marks=pytest.mark.full),
        pytest.param("jax", "Offline", marks=pytest.mark.full),
    ],
)
def test_resnet50_scores_the_reference_175_of_201(imagenet_dir, backend, scenario):
    run = spanbench.run(
        "resnet50", backend=backend, data_dir=imagenet_dir, mode="accuracy", scenario=scenario,
        threads=1,
    )  # fmt: skip
    labels = [
        int(line.split()[1]) for line in (imagenet_dir / "val_map.txt").read_text().splitlines()
    ]
    # MultiStream logs some samples twice.
    answers = dict(responses(run.folder))
    good = sum(int(answer[0]) == labels[index] for index, answer in answers.items())
    assert abs(good - 175) <= 1
    assert (run.folder / "accuracy/accuracy.txt").read_text() == (
        f"accuracy={100 * good / 201:.3f}%, good={good}, total=201\n"
    )
    assert run.accuracy.target is None
