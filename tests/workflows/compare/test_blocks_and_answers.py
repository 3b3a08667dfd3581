import numpy as np
import pytest

import spanbench
from spanbench.analysis.comparison.block_differences import OUTSIDE, REST, Side, block_differences
from tests.support import torch_factory


def transformer(blocks=6):
    parts = {"": 1, ".attn": 10, ".attn.proj": 20, ".mlp.up": 30, ".mlp.down": 30}
    layers = {f"h.{n}{part}": time for n in range(blocks) for part, time in parts.items()}
    return {"embed": 5, **layers, OUTSIDE: 7}


def rows(first, second, one_model=True, forward=False):
    sides = {"a": Side(first), "b": Side(second, forward)}
    blocks = block_differences(sides, one_model)
    return {block.path: tuple(block.times_ns.values()) for block in blocks}


def test_a_slow_layer_is_found_however_deep_and_the_rows_add_up():
    before = transformer()
    after = {path: 1.02 * time for path, time in before.items()} | {"h.3.mlp.up": 140}
    found = rows(before, after)
    assert next(iter(found.items())) == ("h.3.mlp.up", (30, 140))
    assert list(found)[-1] == REST
    assert np.sum(list(found.values()), axis=0) == pytest.approx(
        [sum(before.values()), sum(after.values())]
    )


def test_a_difference_that_is_everywhere_is_shown_by_whole_blocks():
    found = rows(transformer(), {path: time / 2 for path, time in transformer().items()})
    assert set(found) == {"embed", OUTSIDE, *(f"h.{n}" for n in range(6))}


def test_fused_layers_are_compared_together_and_never_as_a_saving():
    eager = {"conv": 50, "bn": 10, "relu": 5, "body.conv": 100, "body.relu": 9, OUTSIDE: 1}
    fused = {"relu": 40, "body.relu": 60, OUTSIDE: 1}
    assert rows(eager, fused) == {"body": (109, 60), "conv + bn + relu": (65, 40), OUTSIDE: (1, 1)}
    assert rows(eager, fused, one_model=False)["conv"] == (50, None)


def test_layers_fused_into_the_one_before_are_compared_with_that_one():
    eager = {"conv": 50, "bn": 10, "relu": 5, "head": 20, "softmax": 2}
    assert rows(eager, {"conv": 40, "head": 9}, forward=True) == {
        "conv + bn + relu": (65, 40),
        "head + softmax": (22, 9),
    }


@pytest.mark.full
def test_convolutions_that_an_export_folded_are_compared_with_themselves():
    comparison = spanbench.compare(
        torch_factory("with_batch_norms"), backend=["pytorch", "onnxruntime"], rounds=1,
        inputs="x:16x8x8:float32", duration=0.1, trace_level="framework", trace_queries=3,
    )  # fmt: skip
    # On some CPUs, the last layer has an operator of its own, which reorders the output.
    paths = {block.path.removesuffix(" + 5") for block in comparison.blocks}
    assert paths - {OUTSIDE, "5"} == {"0 + 1 + 2", "3 + 4"}
