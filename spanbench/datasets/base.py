"""What the harness asks of a data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from spanbench.conf.inputs import InputSpec
from spanbench.conf.tasks import Detection, Generation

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
    """The manifest's `preprocess.recipe`."""
    processor_dir: str | None = None
    """A folder with the model's own Transformers preprocessor, if it has one."""
    label_offset: int = 0
    """To add to the model's class numbers."""
    tokenizer: str | None = None
    """The path of the model's `tokenizer.json` or `vocab.txt`, for a class that needs one."""
    generation: Generation | None = None
    detection: Detection | None = None
    trust_code: bool = False


class Dataset(Protocol):
    """Its optional attributes are listed in docs/architecture.md."""

    def __len__(self) -> int: ...

    def load(self, index: int) -> Sequence[Array]:
        """One sample, preprocessed: an array for each model input, with no batch axis.

        Never timed. Samples may differ in shape; only equal ones share a batch.
        """

    def respond(self, outputs: Sequence[Array], indices: list[int]) -> Array | Sequence[Array]:
        """A batch's responses: one array with a row for each sample, or an array for each.

        Timed, and called from every worker thread.
        """


def item_count(dataset: Dataset) -> int:
    """An item is a sample, unless `item_ends` groups several, as a question does its windows."""
    return len(getattr(dataset, "item_ends", dataset))


def samples_in(dataset: Dataset, items: int | None) -> int:
    """How many samples the first `items` items are."""
    if items is None or items >= item_count(dataset):
        return len(dataset)
    ends: Sequence[int] | None = getattr(dataset, "item_ends", None)
    return ends[items - 1] if ends else items
