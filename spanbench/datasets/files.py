"""Finding and reading a data set's files, with errors that show the layout expected."""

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
    if request.data_dir is None:
        raise InputError(f"{dataset} needs --data-dir: {layout}")
    if not (path := Path(request.data_dir)).exists():
        raise wrong_layout(f"{path} does not exist", layout)
    return path


def data_file(request: DatasetRequest, dataset: str, name: str, layout: str) -> Path:
    """The file `name` in `--data-dir`."""
    if not (path := data_path(request, dataset, layout) / name).is_file():
        raise wrong_layout(f"{path} does not exist", layout)
    return path


def wrong_layout(problem: str, layout: str) -> InputError:
    return InputError(f"{problem}; --data-dir should be {layout}")


@contextmanager
def json_contents(path: Path, layout: str) -> Iterator[Any]:
    """The parsed file. A field that the block finds missing or of the wrong type is named."""
    try:
        contents = json.loads(read_text(path, limit_mb=_JSON_LIMIT_MB))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is cut off or is not JSON ({error}); fetch it again") from None
    try:
        yield contents
    except KeyError as error:
        raise wrong_layout(f"{path} lacks a field {error}", layout) from None
    except (TypeError, ValueError) as error:
        raise wrong_layout(f"{path} has another structure ({error})", layout) from None


def text_field(entry: Any, name: str) -> str:
    if not isinstance(value := entry[name], str):
        raise TypeError(f"'{name}' is {value!r:.40}, not text")
    return value
