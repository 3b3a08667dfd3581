"""Long names stay short enough to read, and different enough to tell apart."""

import gzip
import json

import pytest

from spanbench.report.html.labels import short_labels
from tests.support import real_data

ELEMENTWISE = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::{}<c10::BFloat16>, "
    "std::array<char*, 3ul> >(int, std::array<char*, 3ul>)"
)


@pytest.mark.parametrize("most", [34, 64])
def test_layers_keep_their_block_and_their_own_name(most):
    wanted = [(block, name) for block in range(12) for name in ("query", "key")]
    paths = [
        f"vision_tower.encoder.layers.{block}.residual_attention.self_attention.projections.{name}"
        for block, name in wanted
    ]
    for label, (block, name) in zip(short_labels(paths, most), wanted, strict=True):
        assert len(label) <= most
        assert f"layers.{block}" in label
        assert label.endswith(name)


def test_kernels_keep_the_functor_that_is_their_only_difference():
    functors = ["AddFunctor", "MulFunctor", "GeluImpl"]
    labels = short_labels([ELEMENTWISE.format(each) for each in functors], 34)
    assert [[each for each in functors if each in label] for label in labels] == [
        [each] for each in functors
    ]


def test_a_name_that_fits_is_unchanged_and_equal_names_get_one_label():
    long = ELEMENTWISE.format("Add")
    labels = short_labels(["aten::mm", long, "", long], 30)
    assert labels == ["aten::mm", labels[1], "", labels[1]]


@pytest.mark.parametrize(
    "names",
    [
        [f"{'x' * 50}{number}{'x' * 50}" for number in range(12)],
        [f"void {space}::kernel_of_one_name<float>(int)" for space in ("first", "second")],
        ["(anonymous namespace)::" * count for count in (2, 3)],
        ["-" * 40, "-" * 41, "字" * 40],
    ],
)
def test_names_that_no_word_tells_apart_still_get_different_labels(names):
    labels = short_labels(names, 20)
    assert len(set(labels)) == len(names)
    assert max(map(len, labels)) <= 20


def test_words_alone_tell_a_real_traces_kernels_apart():
    with gzip.open(real_data("gpu-traces") / "alexnet-a100.json.gz") as file:
        events = json.load(file)["traceEvents"]
    names = sorted({event["name"] for event in events if event.get("cat") == "kernel"})
    labels = short_labels(names, 44)
    assert len(set(labels)) == 16
    assert all(len(label) <= 44 and " #" not in label for label in labels)
