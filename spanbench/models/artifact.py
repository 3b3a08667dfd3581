"""A model on the local disk, in one format."""

from dataclasses import dataclass

from spanbench.conf.inputs import InputSpec


@dataclass(frozen=True)
class Artifact:
    format: str
    """`onnx`, `factory`, `definition`, or any other that a backend lists."""
    path: str
    entry: str = ""
    """The name of the factory in the file, or of the definition that the weights are for."""
    inputs: tuple[InputSpec, ...] = ()
    batch_size: int | None = None
    """Set if the model takes only this many samples at once."""
    dtype: str | None = None
    """The floating-point type that the file fixes, if it does."""
    fingerprint: str = ""
