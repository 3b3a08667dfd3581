"""The description of the system under test, from which any child can load it."""

from bisect import bisect_left
from dataclasses import dataclass

from spanbench.agents.base import ModelRequest
from spanbench.conf.inputs import InputSpec
from spanbench.datasets.base import DatasetRequest

COPYING_NOTE = "the model writes to its input, so each batch is copied first; the copy is timed"


@dataclass(frozen=True)
class CallLayout:
    """How the arrays that a model takes and gives differ from those with a row for each sample."""

    inputs: tuple[InputSpec, ...] = ()
    output_axes: tuple[int | None, ...] = ()
    """Each output's batch axis, or None if it has none. It is empty if they were not looked for."""
    text_outputs: tuple[int, ...] = ()
    """The positions of the outputs that hold strings."""

    @property
    def is_unbatched(self) -> bool:
        return bool(self.inputs) and all(spec.batch_axis is None for spec in self.inputs)


@dataclass(frozen=True)
class Serving:
    """How samples are put into batches and given to the model."""

    max_batch_size: int = 1
    max_batch_delay_ms: float = 0
    workers: int = 1
    padded_sizes: tuple[int, ...] = ()
    """The only batch sizes that the model takes, in rising order. It is empty if any will do."""
    copy_inputs: bool = False
    """The model writes to its inputs, so it must not be given the loaded samples themselves."""
    generates: bool = False
    """The model generates text, so LoadGen is told of first tokens and token counts."""
    pad_values: tuple[int | None, ...] = ()
    """The value that pads each input to a batch's longest sample, or None for one with no length.

    It is empty if only samples of one shape share a batch.
    """
    padded_lengths: tuple[int, ...] = ()
    """The only lengths that the model is given, in rising order. It is empty if any will do."""
    layout: CallLayout = CallLayout()

    splits_at_end_of_data: bool = False
    """No batch holds samples from two of an Offline query's passes over the loaded samples."""
    concurrency: int | None = None
    """If this is set, only so many of an Offline query's samples are in flight at a time."""
    token_dtype: str = "int64"
    """The type of the token ids that LoadGen logs, for an answer and for its first token."""

    @property
    def samples_at_once(self) -> int:
        """The number of samples that keeps the system fully busy."""
        return self.concurrency or self.max_batch_size * self.workers

    def size_run(self, size: int) -> int:
        """Return the size that a batch of `size` samples has after padding."""
        sizes = self.padded_sizes
        return sizes[bisect_left(sizes, size)] if sizes else size


@dataclass(frozen=True)
class SystemSpec:
    """A prepared model, its data set and its batching."""

    backend: str
    model: ModelRequest
    dataset: str
    data: DatasetRequest
    serving: Serving
    drawn: tuple[int, ...] = ()
    """The data set's index for each of LoadGen's. It is empty if they are the same."""
