import numpy as np
import pytest

from spanbench.analysis.agreement import compare_outputs
from spanbench.analysis.block_differences import OUTSIDE, REST, block_differences

LOGITS = np.array([[1, 10, 9.999], [-10, 0, 3]], dtype=np.float32)


def transformer(blocks=6):
    parts = {"": 1, ".attn": 10, ".attn.proj": 20, ".mlp.up": 30, ".mlp.down": 30}
    layers = {f"h.{n}{part}": time for n in range(blocks) for part, time in parts.items()}
    return {"embed": 5, **layers, OUTSIDE: 7}


def rows(first, second, one_model=True, fuse_forward=()):
    blocks = block_differences({"a": first, "b": second}, one_model, fuse_forward)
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
    assert rows(eager, {"conv": 40, "head": 9}, fuse_forward="b") == {
        "conv + bn + relu": (65, 40),
        "head + softmax": (22, 9),
    }


def agreement(theirs, ours):
    return compare_outputs({"sample0_output0": theirs}, {"sample0_output0": ours}, 1e-3)


def test_rounding_is_agreement_even_where_it_breaks_a_tie():
    found = agreement(LOGITS, LOGITS + np.float32([0, 0, 0.004]))
    assert (found.differs, found.equal_predictions, found.predictions) == (False, 0.5, 2)
    assert found.largest_difference == pytest.approx(0.004, rel=1e-3)
    with_holes = np.float32([[np.nan, -np.inf, 1]])
    assert not agreement(with_holes, with_holes.copy()).differs


@pytest.mark.parametrize(
    ("theirs", "ours", "why"),
    [
        (LOGITS, LOGITS * 1.1, "off by 1, in values of up to 10"),
        (LOGITS, LOGITS * np.nan, "NaN"),
        (LOGITS, LOGITS[:, :2], "shape is 2x2, not 2x3"),
        (np.uint16([[50000, 7]]), np.uint16([[50000, 8]]), "off by 1,"),
        (np.array([True]), np.array([False]), "off by 1,"),
    ],
)
def test_other_answers_are_flagged(theirs, ours, why):
    found = agreement(theirs, ours)
    assert found.differs
    assert why in found.why
