"""Making, writing and opening a run folder."""

import itertools
import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import BaseModel, Field, ValidationError

from spanbench.conf.validation import first_problem
from spanbench.errors import InputError
from spanbench.store import layout
from spanbench.store.atomic import replacing
from spanbench.store.result import FORMAT_VERSION, Result

if TYPE_CHECKING:
    import pyarrow as pa

DEFAULT_PARENT = Path("runs")

_Stored = TypeVar("_Stored", bound=BaseModel)


class Run(Result):
    """A run folder: the fields of its `result.json`, and its tables."""

    folder: Path = Field(exclude=True)

    def spans(self) -> "pa.Table":
        """The trace, a row a span."""
        return self._table(layout.TRACE, self.trace, "was not traced; run it with --trace-level")

    def batches(self) -> "pa.Table":
        """The scored pass's timings, a row a batch."""
        return self._table(layout.BATCHES, self.performance, "has no performance pass")

    def _table(self, name: str, part: object, why_absent: str) -> "pa.Table":
        from spanbench.store.tables import read_table

        if part is None:
            raise InputError(f"{self.folder} {why_absent}")
        return read_table(self.folder / name)


def create_folder(chosen: Path | None, label: str) -> Path:
    """A folder that no other run has, or will: `logs/` is made as the claim on it."""
    try:
        if chosen is None:
            return _create_named(label)
        if chosen.exists() and (not chosen.is_dir() or any(chosen.iterdir())):
            raise FileExistsError
        chosen.mkdir(parents=True, exist_ok=True)
        (chosen / layout.LOGS).mkdir()
    except FileExistsError:
        raise InputError(
            f"--out: {chosen} already exists, and runs are never overwritten; choose a new folder"
        ) from None
    except OSError as error:
        raise InputError(
            f"cannot create {chosen or DEFAULT_PARENT}: {error.strerror}; choose another with --out"
        ) from None
    return chosen


def _create_named(label: str) -> Path:
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9_.-]+', '-', label)[:80]}"
    attempts = itertools.count(2)
    folder = DEFAULT_PARENT / stem
    while True:
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            folder = DEFAULT_PARENT / f"{stem}-{next(attempts)}"
        else:
            (folder / layout.LOGS).mkdir()
            return folder


def write_result(folder: Path, result: Result) -> None:
    with replacing(folder / layout.RESULT) as partial, partial.open("w", encoding="utf-8") as file:
        file.write(result_json(result))
        file.flush()
        os.fsync(file.fileno())


def result_json(result: BaseModel) -> str:
    # Through `json`, which escapes the file names that are not valid UTF-8.
    return json.dumps(result.model_dump(), indent=2) + "\n"


def load(folder: str | os.PathLike[str]) -> Run:
    """Open a run folder."""
    path = Path(folder) / layout.RESULT
    try:
        return read_versioned(path, Run, FORMAT_VERSION, folder=Path(folder).absolute())
    except OSError as error:
        if (Path(folder) / layout.COMPARISON).is_file():
            runs = sorted(str(each.parent) for each in Path(folder).glob(f"*/{layout.RESULT}"))
            raise InputError(
                f"{folder} is a comparison: see it with `spanbench compare {folder}`, "
                f"or open one of its runs: {', '.join(runs)}"
            ) from None
        raise InputError(f"{folder} is not a run folder: {path}: {error.strerror}") from None


def read_versioned(path: Path, schema: type[_Stored], newest: int, **extra: object) -> _Stored:
    """A JSON file of ours, with `extra` fields added. One that cannot be read raises `OSError`."""
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} is not spanbench's: it has no format_version")
    if version > newest:
        raise InputError(f"{path} has format version {version}; upgrade spanbench to read it")
    try:
        return schema.model_validate(fields | extra)
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {': '.join(first_problem(error, []))}") from None
