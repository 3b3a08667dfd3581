"""Turn the models and arrays that a Python caller passes into files, which children can read."""

import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from spanbench.datasets.array_files import Column, as_column
from spanbench.datasets.base import Array
from spanbench.errors import InputError, one_line
from spanbench.models.pickled import save_as_factory
from spanbench.store import layout
from spanbench.store.cache import cached_folder, fingerprint

_GIVE_ARRAYS = "give an array, or a dict of them, as in {'x': x, 'labels': labels}"


@contextmanager
def references_to(models: Sequence[object]) -> Iterator[list[str]]:
    """Yield a MODEL argument for each model. That of an object is valid only inside the block."""
    with ExitStack() as cleanup:
        references, seen = [], Counter[str]()
        for model in models:
            if isinstance(model, str | os.PathLike):
                references.append(os.fsdecode(model))
                continue
            name = re.sub(r"\W", "", str(getattr(model, "__name__", type(model).__name__)))
            seen[name] += 1
            name += f"-{seen[name]}" if seen[name] > 1 else ""
            # The cache is not used, because a training loop would fill it with old weights.
            scratch = Path(cleanup.enter_context(TemporaryDirectory(prefix="spanbench-")))
            references.append(str(save_as_factory(model, name, scratch / layout.LIVE_OBJECT)))
        yield references


def with_arrays_saved(settings: Mapping[str, Any]) -> dict[str, Any]:
    """If `dataset` is arrays and not a name, save them and name them as the data set.

    They are kept in the cache, so that a later comparison can repeat a run's settings.
    """
    if (data := settings.get("dataset")) is None or isinstance(data, str):
        return dict(settings)
    if settings.get("data_dir"):
        raise InputError("dataset holds the samples already; drop data_dir")
    named = data if isinstance(data, Mapping) else {"x": data}
    # A pair could be two inputs, an input with its labels, or two samples.
    if isinstance(data, tuple | os.PathLike) or not named:
        raise InputError(f"dataset: {_GIVE_ARRAYS}; for files, give a name and data_dir")
    columns = {str(name): _column(f"dataset: {name}", each) for name, each in named.items()}
    if len({len(column) for column in columns.values()}) > 1:
        rows = ", ".join(f"{name} has {len(column):,}" for name, column in columns.items())
        raise InputError(f"dataset: every array needs a row for each sample, but {rows}")
    key = fingerprint(*(_fingerprint(name, column) for name, column in columns.items()))
    folder = cached_folder("arrays", key, lambda empty: _write(columns, empty))
    return {**settings, "dataset": "arrays", "data_dir": folder}


def _column(where: str, values: Any) -> Column:
    try:
        if isinstance(values, list | tuple):
            return as_column(map(_as_array, values), where)
        array = _as_array(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{where} is not a NumPy array ({one_line(error, 150)})") from error
    if not array.ndim or not array.size:
        raise InputError(f"{where}, a {type(values).__name__}, has no rows; {_GIVE_ARRAYS}")
    return as_column(array, where) if array.dtype == object else array


def _as_array(values: Any) -> Array:
    # A tensor that is on a GPU, or that needs gradients, does not convert as it is.
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def _fingerprint(name: str, column: Column) -> str:
    arrays = column if isinstance(column, list) else [column]
    return fingerprint(name, *(fingerprint(a.dtype.str, a.shape, a.tobytes()) for a in arrays))


def _write(columns: Mapping[str, Column], folder: Path) -> None:
    """Write one `.npz` file, or one for each sample if their shapes differ."""
    files: list[Mapping[str, Any]] = [columns]
    if any(isinstance(column, list) for column in columns.values()):
        files = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
    for number, arrays in enumerate(files):
        # `numpy.savez` would take some names, such as `file`, for its own arguments.
        with zipfile.ZipFile(folder / f"{number}.npz", "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
