"""This module defines what the harness needs from a data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from spanbench.conf.inputs import InputSpec
from spanbench.conf.tasks import Detection, Generation, TextOptions

Array = NDArray[Any]


@dataclass(frozen=True)
class DatasetRequest:
    """A data set's class is called with this request as its only argument."""

    data_dir: str | None = None
    count: int | None = None
    """The user asked for this many items. The harness itself takes the first `count`."""
    inputs: tuple[InputSpec, ...] = ()
    """These are the model's inputs. The tuple is empty if they are not known."""
    recipe: str | None = None
    """This is the manifest's `preprocess.recipe`."""
    processor_dir: str | None = None
    """This folder holds the model's own Transformers preprocessor, if it has one."""
    label_offset: int = 0
    """The data set adds this to the model's class numbers."""
    tokenizer: str | None = None
    """This is the path of the model's `tokenizer.json` or `vocab.txt`, if the class needs one."""
    generation: Generation | None = None
    detection: Detection | None = None
    trust_code: bool = False
    config_file: str | None = None
    """This is the path of the model's `config.json`, if the class needs it and there is one."""
    text: TextOptions | None = None
    padding: bool | None = None
    """Whether samples of unequal length are padded to share a batch. None lets the class choose."""
    input_tokens: int | None = None
    shared_prefix_tokens: int | None = None
    served_text: bool = False
    """The model is behind a server that takes text, so a sample is one string and not token ids.

    The string is the JSON of a text or of a list of chat messages, for `with_opening` to complete.
    If the model generates, `respond` gets each answer's UTF-8 bytes as a row of its first output.
    """


class Dataset(Protocol):
    """A data set supplies samples, and turns a model's outputs into responses for LoadGen.

    Its optional attributes are listed in docs/architecture.md.
    """

    def __len__(self) -> int: ...

    def load(self, index: int) -> Sequence[Array]:
        """Return one preprocessed sample: an array for each model input, with no batch axis.

        This is never timed. Samples of unequal shape share a batch only if there are `pad_values`.
        """

    def respond(self, outputs: Sequence[Array], indices: list[int]) -> Array | Sequence[Array]:
        """Return one array with a row for each sample's response, or an array for each sample.

        This is timed, and every worker thread calls it.
        """


def without_padding(output: Array, lengths: Sequence[int]) -> Array | list[Array]:
    """Cut each row of an output that has a vector for each position to its sample's own length.

    An output with two axes is left whole, as it may hold that many classes by chance.
    """
    if output.ndim < 3 or not min(lengths) < max(lengths) == output.shape[1]:
        return output
    return [row[:length] for row, length in zip(output, lengths, strict=True)]


def item_count(dataset: Dataset) -> int:
    """Return the number of items, which is what `--count` counts.

    An item is one sample, unless the data set has `item_ends`. In SQuAD, for example, an item is a
    question, and it has a sample for each window.
    """
    return len(getattr(dataset, "item_ends", dataset))


def samples_in(dataset: Dataset, items: int | None) -> int:
    """Return the number of samples in the first `items` items."""
    if items is None or items >= item_count(dataset):
        return len(dataset)
    ends: Sequence[int] | None = getattr(dataset, "item_ends", None)
    return ends[items - 1] if ends else items
