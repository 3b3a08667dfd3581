"""What a backend declares about itself, and the protocols that its agent can implement."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol, runtime_checkable

from spanbench.datasets.base import Array
from spanbench.models.artifact import Artifact
from spanbench.models.conversion import Converter
from spanbench.models.formats import FileFormat
from spanbench.models.quantization import Quantizer
from spanbench.tracer.operators import Capture, TraceTraits
from spanbench.tracer.recorder import Recorder

Predict = Callable[[Sequence[Array]], Sequence[Array]]


@dataclass(frozen=True)
class ModelRequest:
    """What to load, and how. A backend that cannot honour a field raises `InputError`."""

    model: Artifact
    device: str = "auto"
    """One of `auto`, `cpu`, `cuda[:N]` and `xpu[:N]`."""
    dtype: str | None = None
    """The type to compute in. None leaves the model in the type that it comes in."""
    threads: int = 1
    """How many threads the framework may use for one batch."""
    workers: int = 1
    """How many threads may call `predict` at once."""
    options: dict[str, str] = field(default_factory=dict)
    timeout: float = 300
    """After this many seconds, a request to a served model has failed."""


class Agent(Protocol):
    """A loaded model.

    It may also have these attributes:

    - `notes: list[str]`, which are shown to the user.
    - `output_names: list[str]`, which are read after the first call, and compared between runs.
    - `gpu_name: str` and `gpu_driver: str`, for a GPU that NVIDIA's driver does not know.
    - `end_token_ids: list[int]`, which the audit needs if the model generates text.
    """

    @property
    def device(self) -> str:
        """The device that the model is really on: `cpu`, `cuda:N` or `xpu:N`."""

    @property
    def dtype(self) -> str | None:
        """The type that the model really computes in, or None if that cannot be known."""

    def predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Run a batch, and return only when its outputs are in host memory.

        There is an array for each of `request.model.inputs`, with the batch at its `batch_axis`.
        Several threads may call this at once.
        """


@dataclass(frozen=True)
class Backend:
    """A backend's declaration, which an entry point in `spanbench.backends` names.

    The parent process reads it, so the module that defines it must not import a framework.
    """

    load: Callable[[ModelRequest], Agent]
    formats: tuple[str, ...]
    """The artefact formats that `load` takes. If one is `onnx` or `pte`, others are converted."""
    requires: tuple[str, ...] = ()
    """The modules that must be installed, with the framework's own first."""
    extra: str | None = None
    """The spanbench extra that installs them."""
    options: tuple[str, ...] = ()
    """The keys that `--option` may set."""
    generates: bool = False
    """Whether it honours `model.generation`. Its `predict` then takes token ids and their mask,
    tells a `GenerationSteps` of each step, and returns the new tokens and each row's count of them.
    """
    how_to_get: str | None = None
    """What the user should do if it is not installed and no extra can install it."""
    start_up_s: float = 4.0
    """About how long a child takes to start and import the framework, for a sweep's estimate."""

    # The fields below are for the built-in backends, and are not part of the plug-in interface.
    default_rank: int | None = None
    """Without `--backend`, the lowest rank that can run the model is used. None comes last."""
    takes_plain_functions: bool = False
    """Whether it runs a factory's model when that model belongs to no framework."""
    gives_gradients: bool = False
    """Whether its agent implements `TimesGradients`."""
    trace_traits: TraceTraits = field(default_factory=TraceTraits)
    file_formats: tuple[FileFormat, ...] = ()
    """The kinds of model file that its package can describe."""
    converters: tuple[Converter, ...] = ()
    """The conversions that its package can make, for any backend that needs them."""
    seed: Callable[[Any, int], object] | None = None
    """Seeds the framework's random numbers, given the framework's module and the seed."""
    model_class: str | None = None
    """The dotted name of the framework's model class. The next three take its instances."""
    watch: Callable[[Any], Any] | None = None
    """Makes the `LiveAgent` with which `spanbench.profile` watches a model."""
    read_inputs: Callable[[Artifact, Any], Artifact] | None = None
    """Adds the inputs that a factory's model declares to its artefact."""
    picklable: Callable[[Any], object] | None = None
    """Returns what to pickle in place of a model that would not unpickle in another process."""
    why_random: str | None = None
    """The usual reasons why its models answer one input in different ways, with their fixes."""
    training_fault: Callable[[Callable[[], object]], str | None] | None = None
    """Given a function that calls the model, describes a training mode that no answer shows."""
    selftest_model: str | None = None
    """The `module:function` that builds the model of `doctor --selftest`."""
    describe_served: Callable[[str, ModelRequest], Artifact] | None = None
    """Asks the server at a URL about its model. The backend's agent then implements `Served`."""
    faster_dtypes: tuple[str, ...] = ()
    """The lower precisions that `tune` tries, on a device that has instructions for them."""
    faster_options: tuple[Mapping[str, str], ...] = ()
    """The sets of options that `tune` tries, the quickest to prepare first."""
    image_options: tuple[str, ...] = ()
    """Those of its options that have no effect unless an input is an image."""
    roof_probe: Callable[[str, int], "RoofProbe"] | None = None
    """Given a device and a thread count, makes the work that shows the device's limits."""
    quantizes: tuple[str, ...] = ()
    """The values of `--quantize`, apart from `none`, that its `quantizer` can make."""
    quantizer: Quantizer | None = None
    casts_on_load: bool = False
    """Whether its agent applies `--dtype` itself, so that a model is converted in float32."""
    load_snippet: Callable[[ModelRequest], str | None] | None = None
    """Returns Python source that loads a prepared model as the agent does, without spanbench.

    The source defines `predict(*inputs)`. The result is None if the model needs spanbench's code.
    """


def load_on_use(target: str) -> Callable[..., Any]:
    """Return a function that imports `module:name`, and so its framework, only when called."""
    return lambda *arguments: resolve_name(target)(*arguments)


class LevelUnavailableError(Exception):
    """This model cannot be traced at this level. The message says why."""


class ProfilerBusyError(LevelUnavailableError):
    """The user is running the framework's profiler, which therefore also holds CUPTI."""


@contextmanager
def private_api(owner: str) -> Iterator[None]:
    """Guard a use of a framework's internals. If they have changed, only a trace level is lost."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as absent:
        raise LevelUnavailableError(f"{owner} lacks what tracing uses: {absent}"[:200]) from None


Workload = tuple[Callable[[], object], int]
"""A call that returns when its work is done, and the FLOPs or bytes of that work."""


def queued(work: Callable[[], Any], amount: int, wait: Callable[[Any], object]) -> Workload:
    """Return a GPU's work eight times in a row, which hides the time to start and to wait."""

    def call() -> None:
        for _ in range(7):
            work()
        wait(work())

    return call, 8 * amount


class RoofProbe(Protocol):
    def product(self, side: int, dtype: str) -> Workload:
        """Return a product of square matrices. Raise any error if the type is not supported."""

    def streams(self, size_bytes: int) -> Sequence[Workload]:
        """Return ways of moving data that take up this much memory."""


class OperatorProfiler(Protocol):
    def capture(self) -> AbstractContextManager[Predict]:
        """Record operators while the context is open. It yields the `predict` to call."""

    def results(self) -> Capture:
        """Return the latest capture's operators. Those of unread captures may be included."""


@runtime_checkable
class TracesOperators(Protocol):
    def operator_profiler(self, scratch: Path) -> OperatorProfiler:
        """Return a profiler, which may write in `scratch`. This is called before any `predict`."""


@runtime_checkable
class TracesRegions(Protocol):
    def trace_regions(self, recorder: Recorder) -> AbstractContextManager[None]:
        """Record the framework's own kind of named region as blocks."""


@runtime_checkable
class TracesLayers(Protocol):
    def trace_layers(self, recorder: Recorder) -> AbstractContextManager[None]:
        """Record a span for each layer that runs while the context is open."""


@runtime_checkable
class Compiles(Protocol):
    @property
    def compiles_per_shape(self) -> bool:
        """Whether each new input shape is compiled. Batches are then padded to a few sizes."""

    def compilations(self) -> int:
        """Return the number of compilations so far."""


@runtime_checkable
class PlansMemory(Protocol):
    def planned_memory_bytes(self) -> int:
        """Return the memory that was set aside for activations when the model was exported."""


@runtime_checkable
class ObservesDtype(Protocol):
    def observed_dtype(self, inputs: Sequence[Array]) -> str | None:
        """Make an untimed call and return the type that it computed in, which overrules `dtype`."""
