"""Create, write and open run folders."""

import itertools
import json
import os
import re
from datetime import datetime
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from spanbench.conf.choices import Scenario
from spanbench.conf.validation import first_problem
from spanbench.errors import InputError
from spanbench.store import layout
from spanbench.store.atomic import replacing
from spanbench.store.result import FORMAT_VERSION, Result, has_latencies, setting

if TYPE_CHECKING:
    import pyarrow as pa
    from numpy.typing import NDArray

DEFAULT_PARENT = Path("runs")

_Stored = TypeVar("_Stored", bound=BaseModel)


class Run(Result):
    """A run has the fields of its folder's `result.json`, and methods that read its tables."""

    folder: Path = Field(exclude=True)

    def spans(self) -> "pa.Table":
        """Return the trace, with one row for each span."""
        return self._table(layout.TRACE, self.trace, "was not traced; run it with --trace-level")

    def batches(self) -> "pa.Table":
        """Return the scored pass's timings, with one row for each batch."""
        return self._table(layout.BATCHES, self.performance, "has no performance pass")

    def latencies(self) -> "dict[str, NDArray[Any]]":
        """Return each query's `issued_ns`, `start_ns`, `end_ns` and `latency_ns`, as columns.

        These are spanbench's own times. A query counts as issued when LoadGen hands it over, while
        LoadGen's own figures count from when it was due.
        """
        from spanbench.store.latencies import query_times

        if not has_latencies(self):
            why = "is one Offline query" if self.performance else "has no performance pass"
            raise InputError(f"{self.folder} {why}, so it has no latencies")
        return query_times(self.folder, is_server=Scenario(setting(self, "scenario")).is_queued)

    def rows(
        self, by: str, *, group: str | None = None, depth: int | None = None
    ) -> list[dict[str, Any]]:
        """Return the rows of a view, with the keys that `spanbench show --json` gives them."""
        # The views are built on this class, so this module cannot import them.
        views = resolve_name("spanbench.analysis.views.registry:RunViews")(self)
        table = views.table(by, group, depth)
        return [{column.key: row.get(column.key) for column in table.columns} for row in table.rows]

    def __repr__(self) -> str:
        model = self.config.get("model_name") or self.config.get("model")
        named = [model and model.value, setting(self, "backend"), setting(self, "scenario")]
        facts = [*map(str, filter(None, named)), self.status]
        if (performance := self.performance) and has_latencies(self):
            facts.append(f"p90 {performance.latency_ns['p90'] / 1e6:.3g} ms")
        if performance:
            rate = performance.samples_per_second
            facts.append(f"{rate:,.0f} samples/s" if rate >= 100 else f"{rate:.3g} samples/s")
        if self.accuracy:
            facts += [f"{name} {value:.4g}" for name, value in self.accuracy.metrics.items()][:1]
        return f"<Run {self.folder.name}: {', '.join(facts)}>"

    __str__ = __repr__

    def __repr_args__(self) -> list[tuple[str, Any]]:
        # Pretty-printers, such as Rich's, use this in place of `__repr__`.
        return [("folder", self.folder), ("status", self.status)]

    def _table(self, name: str, part: object, why_absent: str) -> "pa.Table":
        from spanbench.store.tables import read_table

        if part is None:
            raise InputError(f"{self.folder} {why_absent}")
        return read_table(self.folder / name)


def create_folder(chosen: Path | None, label: str) -> Path:
    """Create an empty run folder, at `chosen` or else under a new name in `runs/`.

    Creating `logs/` inside it is atomic, so two runs can never claim the same folder.
    """
    try:
        if chosen is None:
            return _create_with_new_name(label)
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


def _create_with_new_name(label: str) -> Path:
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
    write_json(folder / layout.RESULT, result)


def write_json(path: Path, contents: BaseModel) -> None:
    """Replace a JSON file atomically, and wait until it has reached the disk."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write(result_json(contents))
        file.flush()
        os.fsync(file.fileno())


def result_json(result: BaseModel) -> str:
    # Unlike pydantic's writer, `json` can escape a file name that is not valid UTF-8.
    return json.dumps(result.model_dump(), indent=2) + "\n"


def load(folder: str | os.PathLike[str]) -> Run:
    """Open a run folder."""
    path = Path(folder) / layout.RESULT
    try:
        data = path.read_bytes()
    except OSError as error:
        if (Path(folder) / layout.COMPARISON).is_file():
            runs = sorted(str(each.parent) for each in Path(folder).glob(f"*/{layout.RESULT}"))
            raise InputError(
                f"{folder} is a comparison: see it with `spanbench compare {folder}`, "
                f"or open one of its runs: {', '.join(runs)}"
            ) from None
        if nested := next(Path(folder).glob(f"*/*/{layout.RESULT}"), None):
            raise InputError(
                f"{folder} is not a run folder, but holds several; give one, as {nested.parent}"
            ) from None
        raise InputError(f"{folder} is not a run folder: {path}: {error.strerror}") from None
    return _parse(path, data, Run, FORMAT_VERSION, folder=Path(folder).absolute())


def read_versioned(path: Path, schema: type[_Stored], newest: int, **extra: object) -> _Stored:
    """Read one of our JSON files whose format version is at most `newest`, and add `extra`."""
    try:
        return _parse(path, path.read_bytes(), schema, newest, **extra)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _parse(path: Path, data: bytes, schema: type[_Stored], newest: int, **extra: object) -> _Stored:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by spanbench: it has no format_version")
    if version > newest:
        raise InputError(f"{path} has format version {version}; upgrade spanbench to read it")
    try:
        return schema.model_validate(fields | extra)
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {': '.join(first_problem(error, []))}") from None
