"""This module describes a model that is on the local disk."""

from dataclasses import dataclass, field

from spanbench.conf.inputs import FLOAT_DTYPES, InputSpec
from spanbench.conf.tasks import Generation


@dataclass(frozen=True)
class Artifact:
    """An artefact is a model on the local disk in one format, with what is known of its inputs."""

    format: str
    """The format is `factory`, `definition`, or the name of a file format that a backend lists."""
    path: str
    entry: str = ""
    """This names the file's factory or signature, or the definition that the weights are for."""
    inputs: tuple[InputSpec, ...] = ()
    default_lengths: dict[str, int] = field(default_factory=dict)
    """Synthetic samples use these lengths for axes that the model and the user both leave open."""
    batch_size: int | None = None
    """If this is set, the model takes only batches of exactly this size."""
    max_batch_size: int | None = None
    dtype: str | None = None
    """This is the floating-point type that the file fixes, if it fixes one."""
    data_files: tuple[str, ...] = ()
    """These are the model's other files, such as external weights."""
    trust_code: bool = False
    """This is true if the user allows code to run while the model loads."""
    fingerprint: str = ""
    generation: Generation | None = None
    """If this is set, the model generates text. Otherwise it makes one forward pass."""
    tokenizer: str | None = None
    """This is the path of the data set's tokenizer, if the data set uses one."""

    declared_inputs: tuple[InputSpec, ...] = ()
    """These are the inputs as the model's file declares them, with any batch axis in the shape."""
    optional_inputs: tuple[str, ...] = ()
    processor_dir: str | None = None
    """This folder has the Hugging Face files that say how the model's inputs are prepared."""
    notes: tuple[str, ...] = ()
    """These tell the user what was chosen or assumed while the model was read."""
    output_names: tuple[str, ...] = ()
    """A server's metadata lists these, in the order in which the outputs are used."""
    memory_orders: tuple[tuple[int, ...], ...] = ()
    """If the file fixes how its inputs lie in memory, this has each one's axes, outermost first."""

    @property
    def input_dtype(self) -> str | None:
        """Return the type of the first floating-point input, if there is one."""
        return next((spec.dtype for spec in self.inputs if spec.dtype in FLOAT_DTYPES), None)
