"""`gradients.json`: the time of a backward pass, by trainable tensor."""

from pathlib import Path

from pydantic import BaseModel

from spanbench.store import layout
from spanbench.store.atomic import replacing
from spanbench.store.run_folder import read_versioned, result_json

FORMAT_VERSION = 1


class TensorTimes(BaseModel):
    name: str
    shape: list[int]
    t_dw_ns: int | None
    t_dy_ns: int | None
    added_layers: list[str]
    """Those with no weights, whose time is in `t_dy_ns`."""
    why_unmeasured: str | None = None


class Gradients(BaseModel):
    """Times are for one pass: the sum, over operators, of each one's median."""

    format_version: int = FORMAT_VERSION
    passes: int
    backward_ns: int
    tensors: list[TensorTimes]
    """In the order in which the forward pass uses them."""
    unassigned_ns: dict[str, int]
    """What belongs to no one tensor, by operator type."""


def has_gradients(folder: Path) -> bool:
    return (folder / layout.GRADIENTS).is_file()


def load_gradients(folder: Path) -> Gradients:
    return read_versioned(folder / layout.GRADIENTS, Gradients, FORMAT_VERSION)


def write_gradients(path: Path, gradients: Gradients) -> None:
    with replacing(path) as partial:
        partial.write_text(result_json(gradients), encoding="utf-8")
