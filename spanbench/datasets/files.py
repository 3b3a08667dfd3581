"""Find and read a data set's files. Each error describes the layout that was expected."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spanbench.conf.text_files import read_text
from spanbench.datasets.base import DatasetRequest
from spanbench.errors import InputError

_JSON_LIMIT_MB = 500


def data_path(request: DatasetRequest, dataset: str, layout: str) -> Path:
    """Return the path given as `--data-dir`, which must exist."""
    if request.data_dir is None:
        raise InputError(f"{dataset} needs --data-dir: {layout}")
    if not (path := Path(request.data_dir)).exists():
        raise wrong_layout(f"{path} does not exist", layout)
    return path


def data_file(request: DatasetRequest, dataset: str, name: str, layout: str) -> Path:
    """Return the path of the file `name` in `--data-dir`, which must exist."""
    if not (path := data_path(request, dataset, layout) / name).is_file():
        raise wrong_layout(f"{path} does not exist", layout)
    return path


def only_file(request: DatasetRequest, dataset: str, layout: str) -> Path:
    """Return the file given as `--data-dir`, or the only one in that folder."""
    path = data_path(request, dataset, layout)
    if not path.is_dir():
        return path
    if len(files := visible_files(path)) != 1:
        raise wrong_layout(f"{path} is a folder of {len(files):,} files", layout)
    return files[0]


def visible_files(folder: Path) -> list[Path]:
    """Return the files at any depth in a folder, sorted, except hidden ones and Python's caches."""
    skipped = (".", "__pycache__")
    return sorted(
        path
        for path in folder.rglob("*")
        if not path.is_dir()
        and not any(part.startswith(skipped) for part in path.relative_to(folder).parts)
    )


def listed_names(path: Path) -> list[str]:
    """Return the names in a text file that has one on each line."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def wrong_layout(problem: str, layout: str) -> InputError:
    return InputError(f"{problem}; --data-dir should be {layout}")


@contextmanager
def json_contents(path: Path, layout: str) -> Iterator[Any]:
    """Yield a JSON file's contents, and report errors in the block as faults of that file.

    A `KeyError` means that a field is missing, and a `TypeError` or `ValueError` that one is wrong.
    """
    try:
        contents = json.loads(read_text(path, limit_mb=_JSON_LIMIT_MB))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is cut off or is not JSON ({error}); fetch it again") from None
    try:
        yield contents
    except KeyError as error:
        raise wrong_layout(f"{path} lacks a field {error}", layout) from None
    except (TypeError, ValueError) as error:
        raise wrong_layout(f"{path} is not structured as expected ({error})", layout) from None


def text_field(entry: Any, name: str) -> str:
    if not isinstance(value := entry[name], str):
        raise TypeError(f"'{name}' is {value!r:.40}, not text")
    return value
