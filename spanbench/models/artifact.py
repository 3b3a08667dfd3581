"""A model on the local disk, in one format."""

from dataclasses import dataclass, field

from spanbench.conf.inputs import FLOAT_DTYPES, InputSpec
from spanbench.conf.tasks import Generation


@dataclass(frozen=True)
class Artifact:
    format: str
    """`onnx`, `factory`, `definition`, or any other that a backend lists."""
    path: str
    entry: str = ""
    """The name of the factory in the file, or of the definition that the weights are for."""
    inputs: tuple[InputSpec, ...] = ()
    default_lengths: dict[str, int] = field(default_factory=dict)
    """For synthetic samples, where neither the model nor the user gives an axis's length."""
    batch_size: int | None = None
    """Set if the model takes only this many samples at once."""
    max_batch_size: int | None = None
    dtype: str | None = None
    """The floating-point type that the file fixes, if it does."""
    data_files: tuple[str, ...] = ()
    """The other files that the model is made of."""
    trust_code: bool = False
    """Whether the user lets loading it run code."""
    fingerprint: str = ""
    generation: Generation | None = None
    """Set if the model is to generate text, and not to make one forward pass."""

    @property
    def input_dtype(self) -> str | None:
        """The type of its first floating-point input."""
        return next((spec.dtype for spec in self.inputs if spec.dtype in FLOAT_DTYPES), None)
