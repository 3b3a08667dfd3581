"""Decides whether a folder holds the same sweep, and which of its cells can be kept."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from spanbench.conf.declaration import Role
from spanbench.conf.settings import SETTINGS, RunSettings
from spanbench.conf.sweep import WEIGHTS, Grid, GridCell
from spanbench.conf.vary import OPTION, value_of
from spanbench.errors import InputError
from spanbench.models.local_files import absolute_path, files_at, is_local, local_files
from spanbench.models.reference import resolve_reference
from spanbench.models.urls import is_url
from spanbench.store.atomic import remove
from spanbench.store.cache import file_sha256, fingerprint
from spanbench.store.run_folder import DEFAULT_PARENT, load
from spanbench.store.sweep import CELLS, CellRecord, SweepState, cell_folder, is_sweep, read_state
from spanbench.store.tuning import Tuning
from spanbench.workflows.trials.machines import Candidate, CandidateOutcome, outcome_of_run

_MEASURED = ("ok", "invalid")


class SourceFiles:
    """Fingerprints of the user's files that some runs read, taken before the first began."""

    def __init__(self, cells: Iterable[GridCell | Candidate]) -> None:
        self._files: dict[str, list[Path]] = {}
        data_dirs: dict[str, Path] = {}
        for cell in cells:
            settings = cell.settings
            if (name := _named("model", cell.values)) not in self._files:
                self._files[name] = local_files(settings.model)
            weights = settings.options.get(WEIGHTS)
            if weights and (name := _named(OPTION + WEIGHTS, cell.values)) not in self._files:
                self._files[name] = files_at(weights)
            if settings.user_conf:
                self._files[_named("user_conf", cell.values)] = [settings.user_conf]
            if settings.data_dir and settings.data_dir.is_file():
                self._files[_named("data_dir", cell.values) + " file"] = [settings.data_dir]
            if settings.tokenizer and (files := files_at(settings.tokenizer)):
                self._files[_named("tokenizer", cell.values)] = files
            if settings.data_dir:
                data_dirs[_named("data_dir", cell.values)] = settings.data_dir
            if folder := settings.calibration_dir:
                name = _named("calibration_dir", cell.values)
                if folder.is_file():
                    self._files[name] = [folder]
                else:
                    data_dirs[name] = folder
        self._stamps = {name: _stamps(files) for name, files in self._files.items()}
        self.fingerprints = {name: _contents(files) for name, files in self._files.items()}
        self.fingerprints |= {name: _listing(folder) for name, folder in data_dirs.items()}

    def changed(self) -> str | None:
        """Return the name of a setting whose files have been edited since then, if any."""
        for name, files in self._files.items():
            if _stamps(files) != self._stamps[name] and _contents(files) != self.fingerprints[name]:
                return name
        return None


def _named(field: str, values: dict[str, str]) -> str:
    return f"{field}={values[field]}" if field in values else field


def _stamps(files: list[Path]) -> list[tuple[int, int]]:
    found = [file.stat() for file in files if file.is_file()]
    return [(stat.st_mtime_ns, stat.st_size) for stat in found]


def _contents(files: list[Path]) -> str:
    try:
        return fingerprint(*(file_sha256(file) for file in files if file.is_file()))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def _listing(folder: Path) -> str:
    """Fingerprint the files' names and sizes. Reading them could take longer than the sweep."""
    files = sorted(path for path in folder.rglob("[!.]*") if path.is_file())
    return fingerprint([(str(file.relative_to(folder)), file.stat().st_size) for file in files])


def new_state(grid: Grid, sources: SourceFiles) -> SweepState:
    models = dict.fromkeys(cell.settings.model for cell in grid.cells)
    return SweepState(
        model_name=", ".join(resolve_reference(model).name for model in models),
        settings=dict(identifying_settings(grid.shared, grid.axes)),
        fingerprints=sources.fingerprints,
        axes=grid.axes,
        bound_ms=grid.bounds_ms["max_latency_ms"],
        ttft_bound_ms=grid.bounds_ms["max_ttft_ms"],
        tpot_bound_ms=grid.bounds_ms["max_tpot_ms"],
    )


def identifying_settings(
    shared: RunSettings, left_out: Collection[str]
) -> Iterator[tuple[str, Any]]:
    """Yield the settings that identify a sweep or a search.

    Defaults are left out, so that a sweep still resumes after a release adds a setting.
    """
    if shared.find_peak:
        yield "find_peak", True
    for name, value in shared.items():
        declared = SETTINGS[name]
        if Role.NO_EFFECT_ON_RESULTS in declared.roles:
            continue
        if name in left_out or value == declared.default:
            continue
        if Role.INPUT_PATH in declared.roles or (name == "model" and _is_a_path(value)):
            # Only the name is kept, so that files can be moved. Fingerprints cover the contents.
            yield name, absolute_path(value).name
        elif name == "inputs":
            yield name, [str(spec) for spec in value]
        elif name == "options":
            for key, text in value.items():
                if OPTION + key not in left_out:
                    yield OPTION + key, Path(text).name if key == WEIGHTS else text
        else:
            yield name, value_of(shared, name)


def _is_a_path(model: str) -> bool:
    return is_local(model) and not is_url(model)


def default_folder(state: SweepState) -> Path:
    """Name a folder after the model, settings and keys, so that the same command resumes it."""
    shared_files = {name: found for name, found in state.fingerprints.items() if "=" not in name}
    identity = json.dumps([state.settings, shared_files, sorted(state.axes)], sort_keys=True)
    name = "models" if "model" in state.axes else re.sub(r"[^\w.-]+", "-", state.model_name)[:60]
    return DEFAULT_PARENT / f"sweep-{name}-{fingerprint(identity)[:8]}"


def _attempts(first: Path) -> Iterator[Path]:
    yield first
    yield from (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))


def latest_attempt(first: Path) -> Path:
    """Return the last of the folders `first`, `first-2` and so on that exists, or else `first`."""
    return [first, *itertools.takewhile(Path.exists, _attempts(first))][-1]


def next_attempt(first: Path) -> Path:
    return next(itertools.filterfalse(Path.exists, _attempts(first)))


def is_finished(folder: Path, state: SweepState) -> bool:
    """Return whether the folder already holds every cell of the state's grid."""
    if not is_sweep(folder):
        return False
    grid = state.model_copy(update={"cells": read_state(folder).cells}).grid()
    return all(record and (folder / record.folder).exists() for _, record in grid)


def cell_record(values: dict[str, str], outcome: CandidateOutcome) -> CellRecord:
    return CellRecord(values=values, folder=cell_folder(values), **asdict(outcome))


def resume(folder: Path, state: SweepState, retry: bool) -> None:
    """Add the finished cells in `folder` to `state`, and delete the folders of the others."""
    if not is_sweep(folder):
        return
    earlier = read_state(folder)
    if difference := next(_differences(earlier, state), None):
        raise InputError(
            f"{folder} holds a different sweep: {difference}; choose a new folder with --out"
        )
    state.fingerprints = earlier.fingerprints | state.fingerprints
    state.cells = earlier.cells
    for abandoned in (folder / CELLS).glob(".partial-*"):
        remove(abandoned)
    for values, record in state.grid():
        path = folder / cell_folder(values)
        if record and not (retry and record.status != "ok") and _can_be_kept(record.status, path):
            continue
        if record:
            state.cells.remove(record)
        else:
            # The cell may have finished just before a kill, too late to be recorded.
            with suppress(InputError):
                if (run := load(path)).status == "ok":
                    state.cells.append(cell_record(values, outcome_of_run(run)))
                    continue
        remove(path)


def _can_be_kept(status: str, path: Path) -> bool:
    """Return False for a measured cell whose folder has been deleted or damaged."""
    if status not in _MEASURED:
        return True
    with suppress(InputError):
        return load(path).status != "interrupted"
    return False


def ran_another_model(folder: Path, record: CellRecord, earlier: Sequence[CellRecord]) -> bool:
    """Return whether a cell ran a different hub or served model from the earlier cells.

    Such a model can change, which shows only after a run has fetched it or asked the server.
    """
    keys = ("model", "backend", OPTION + WEIGHTS, OPTION + "model")
    alike = (
        other
        for other in earlier
        if other.status in _MEASURED
        and all(other.values.get(k) == record.values.get(k) for k in keys)
    )
    with suppress(InputError):
        if record.status in _MEASURED and (first := next(alike, None)):
            runs = [load(folder / each.folder) for each in (first, record)]
            source = runs[1].config["source"].value
            can_change = isinstance(source, dict) and ("hub" in source or "url" in source)
            return can_change and len({run.environment.model_fingerprint for run in runs}) > 1
    return False


def _differences(earlier: SweepState, now: SweepState) -> Iterator[str]:
    if earlier.axes.keys() != now.axes.keys():
        yield f"it varies {' and '.join(earlier.axes)}, not {' and '.join(now.axes)}"
    yield from setting_differences(earlier, now)


def setting_differences(earlier: SweepState | Tuning, now: SweepState | Tuning) -> Iterator[str]:
    for name in sorted(earlier.settings.keys() | now.settings.keys(), key=lambda n: n != "model"):
        was, has = (state.settings.get(name, "the default") for state in (earlier, now))
        if was != has:
            yield f"its {name} is {was}, not {has}"
    for name in earlier.fingerprints.keys() & now.fingerprints.keys():
        if earlier.fingerprints[name] != now.fingerprints[name]:
            yield f"the files of its {name} have changed"
