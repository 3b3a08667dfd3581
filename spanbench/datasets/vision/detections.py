"""Convert a detector's outputs, laid out as its manifest says, to boxes, scores and labels."""

from collections.abc import Sequence

import numpy as np

from spanbench.conf.inputs import format_shape
from spanbench.conf.tasks import Detection
from spanbench.datasets.base import Array
from spanbench.errors import InputError


def check_detections(
    outputs: Sequence[Array], layout: Detection, batch_size: int, label_count: int
) -> None:
    named = dict(zip(layout.outputs, outputs, strict=False))
    found = named["boxes"].shape[1] if "boxes" in named and named["boxes"].ndim == 3 else -1
    expected = {
        "boxes": (batch_size, found, 4),
        # The last logit stands for "no object".
        "logits": (batch_size, found, label_count + 1),
        "scores": (batch_size, found),
        "labels": (batch_size, found),
        "count": (batch_size,),
    }
    for name in expected.keys() & layout.outputs:
        if name not in named or named[name].shape != expected[name]:
            raise _unexpected(outputs, layout, label_count)


def find_detections(
    outputs: Sequence[Array], layout: Detection
) -> tuple[Array, Array, Array, Array]:
    """Return boxes as (ymin, xmin, ymax, xmax), scores, labels, and a mask of those to keep."""
    named = dict(zip(layout.outputs, outputs, strict=False))
    if "logits" in named:
        logits = named["logits"].astype(np.float32, copy=False)
        odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
        scores, labels = odds[..., :-1].max(-1) / odds.sum(-1), odds[..., :-1].argmax(-1)
    else:
        scores, labels = named["scores"], named["labels"]
    kept = ~(scores < layout.min_score)
    if "count" in named:
        kept &= np.arange(scores.shape[1]) < named["count"][:, None]
    return _corners(named["boxes"], layout.box_order), scores, labels.astype(np.float32), kept


def _corners(boxes: Array, order: str) -> Array:
    if order == "cxcywh":
        centre, half = boxes[..., :2], boxes[..., 2:] / 2
        boxes = np.concatenate([centre - half, centre + half], axis=-1)
    return boxes if order == "yxyx" else boxes[..., [1, 0, 3, 2]]


def _unexpected(outputs: Sequence[Array], layout: Detection, label_count: int) -> InputError:
    shapes = ", ".join(format_shape(output.shape) for output in outputs[:6])
    wanted = [
        f"{label_count + 1} logits for each box" if name == "logits" else name
        for name in layout.outputs
    ]
    return InputError(
        f"the model's outputs are {shapes}, but coco expects {', '.join(wanted)}; "
        "describe them in a manifest's [detection] table"
    )
