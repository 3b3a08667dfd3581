"""Quantize a model with a backend's own tools, once, into the cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import packages_distributions, version
from pathlib import Path

from spanbench.conf.choices import Dtype
from spanbench.conf.registry import require
from spanbench.datasets.base import Array
from spanbench.errors import InputError, SpanbenchError, describe_exception
from spanbench.models.artifact import Artifact
from spanbench.store.cache import cached_folder, file_sha256, fingerprint
from spanbench.store.cache_space import MODEL_MARK

INT8 = "int8"
"""The precision that a quantized model reports."""


@dataclass(frozen=True)
class Quantization:
    """This tells a quantizer what to make."""

    mode: str
    feeds: Callable[[], Iterator[dict[str, Array]]]
    """Yields the model's inputs by name, for each call on the calibration samples."""
    call_count: int = 0
    data_fingerprint: str = ""


@dataclass(frozen=True)
class Quantizer:
    """A backend's way to turn a float32 model into an int8 one."""

    write: Callable[[Artifact, Quantization, Path], None]
    """Writes the quantized model to the path, and any other files of it beside that."""
    format: str
    file_name: str
    recipe: Callable[[], Sequence[object]]
    """Returns what else decides the result, such as a version of the code or the kind of CPU."""
    requires: tuple[str, ...]
    extra: str
    notes: Callable[[Artifact], Sequence[str]] = lambda _: ()
    """Returns what the user should know of a model that it has quantized."""


def quantize(artifact: Artifact, quantizer: Quantizer, quantization: Quantization) -> Artifact:
    flag = f"--quantize {quantization.mode}"
    if artifact.dtype in (INT8, "int4", "float8"):
        raise InputError(f"{flag}: the model is quantized to {artifact.dtype} already; drop it")
    if artifact.dtype not in (None, Dtype.FLOAT32):
        raise InputError(f"{flag}: the model is {artifact.dtype}; give it in float32")
    require(quantizer.requires, extra=quantizer.extra, needed_by=flag)

    def fill(folder: Path) -> None:
        try:
            quantizer.write(artifact, quantization, folder / quantizer.file_name)
        except (SpanbenchError, OSError, MemoryError):
            raise
        except Exception as error:
            raise InputError(
                f"{flag}: this model cannot be quantized ({describe_exception(error):.300}); "
                "try another --quantize or --backend"
            ) from error

    # The files are hashed because a factory's fingerprint leaves out its weights.
    key = fingerprint(
        [file_sha256(Path(file)) for file in (artifact.path, *artifact.data_files)],
        str(quantization.mode),
        quantization.data_fingerprint,
        quantizer.file_name,
        quantizer.recipe(),
        _versions(quantizer.requires),
    )
    path = cached_folder(quantization.mode, key, fill) / quantizer.file_name
    others = (file for file in path.parent.iterdir() if file.name not in (path.name, MODEL_MARK))
    return replace(
        artifact,
        format=quantizer.format,
        path=str(path),
        dtype=INT8,
        data_files=tuple(sorted(map(str, others))),
    )


def may_saturate() -> bool:
    """Return whether this CPU sums pairs of 8-bit products in 16 bits, which can overflow.

    That is an x86 CPU without VNNI. Weights of 7 bits prevent it.
    """
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return "sse2" in flags and flags.isdisjoint(("avx512_vnni", "avx_vnni"))


def nothing_quantized_error(mode: str, wanted: str) -> InputError:
    return InputError(f"--quantize {mode}: the model has no {wanted} to quantize; drop the flag")


def _versions(modules: Iterable[str]) -> list[str]:
    distributions = packages_distributions()
    return [version(name) for module in modules for name in distributions.get(module, ())]
