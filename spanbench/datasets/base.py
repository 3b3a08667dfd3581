"""What the harness asks of a data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from spanbench.conf.inputs import InputSpec

Array = NDArray[Any]


@dataclass(frozen=True)
class DatasetRequest:
    """The one argument of a data set's class."""

    data_dir: str | None = None
    count: int | None = None
    """How many items the user asked for. The harness takes the first `count` itself."""
    inputs: tuple[InputSpec, ...] = ()
    """The model's inputs, where they are known."""
    recipe: str | None = None
    processor_dir: str | None = None
    """A folder with the model's own Transformers preprocessor, if it has one."""
    label_offset: int = 0


class Dataset(Protocol):
    """A class attribute `needs_data_dir = True` marks one that reads the user's files."""

    def __len__(self) -> int: ...

    def load(self, index: int) -> Sequence[Array]:
        """One sample, preprocessed: an array for each model input, with no batch axis.

        Never timed. Samples may differ in shape; only equal ones share a batch.
        """

    def respond(self, outputs: Sequence[Array], indices: list[int]) -> Array | Sequence[Array]:
        """A batch's responses: one array with a row for each sample, or an array for each.

        Timed, and called from every worker thread.
        """
