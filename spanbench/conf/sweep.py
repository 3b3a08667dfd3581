"""A sweep as the user describes it, in flags or a TOML file, and the grid that it stands for."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spanbench.conf.choices import Scenario, TraceLevel
from spanbench.conf.manifest import built_in_manifests
from spanbench.conf.paths import user_path
from spanbench.conf.settings import RunSettings, check_settings
from spanbench.conf.text_files import read_toml
from spanbench.conf.vary import (
    BATCH,
    OPTION,
    Varied,
    apply_values,
    given_fields,
    parse_key,
    parse_vary,
    value_of,
    with_scenario_for,
)
from spanbench.errors import InputError, unknown_name

MAX_CELLS = 10_000
PATH_FIELDS = ("data_dir", "user_conf")
WEIGHTS = "weights"
"""The `--option` whose value is a path."""
_VARY = "vary"
_FILE_ALIASES = {"input": "inputs", "option": "options"}


@dataclass(frozen=True)
class SweepRequest:
    given: dict[str, Any]
    """For `check_settings`."""
    axes: dict[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class GridCell:
    values: dict[str, str]
    settings: RunSettings


@dataclass(frozen=True)
class Grid:
    shared: RunSettings
    axes: dict[str, list[str]]
    """Each value in its one spelling."""
    cells: list[GridCell]
    bound_ms: float | None
    out: Path | None


def read_request(model: str, vary: Sequence[str], flags: Mapping[str, Any]) -> SweepRequest:
    """`model` may be a sweep file, which the flags then override."""
    request = _read_file(user_path(model)) or SweepRequest({"model": model})
    flags = {
        name: value for name, value in flags.items() if value is not None and value is not False
    }
    varied = _by_key([parse_vary(text) for text in vary])
    for key in varied:
        if _is_fixed(key, flags):
            raise InputError(f"--vary: {key} is also fixed by a flag; keep one of the two")
    from_file = {key: values for key, values in request.axes.items() if not _is_fixed(key, flags)}
    if not (axes := from_file | varied):
        raise InputError("nothing is varied; add --vary KEY=V1,V2, for example --vary threads=1,2")
    if "options" in flags:
        flags["options"] = request.given.get("options", {}) | flags["options"]
    return SweepRequest(request.given | flags, axes)


def build_grid(request: SweepRequest) -> Grid:
    axes = request.axes
    if (count := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise InputError(f"the grid has {count:,} cells, over the limit of {MAX_CELLS:,}; split it")
    if {BATCH, "max_batch_size"} <= axes.keys():
        raise InputError("--vary: batch and max_batch_size are the same setting; keep one")
    varied_fields = {_field_of(key) for key in axes} - {"model"}
    given = {name: value for name, value in request.given.items() if name not in varied_fields}
    # The report's top operators come from a trace.
    shared = check_settings(**{"trace_level": TraceLevel.LIBRARY} | given)
    shared = with_scenario_for(shared, axes)
    bound_ms, out = shared.max_latency_ms, shared.out
    shared = _without(shared, "out")
    cells = [
        _cell(shared, dict(zip(axes, values, strict=True)))
        for values in itertools.product(*axes.values())
    ]
    spelled = {key: list(dict.fromkeys(cell.values[key] for cell in cells)) for key in axes}
    for key, values in axes.items():
        if len(spelled[key]) < len(values):
            raise InputError(f"--vary: {key}={','.join(values)} has the same value twice")
    if all(cell.settings.scenario is not Scenario.SERVER for cell in cells):
        shared = _without(shared, "max_latency_ms")
    return Grid(shared, spelled, cells, bound_ms, out)


def _cell(shared: RunSettings, values: dict[str, str]) -> GridCell:
    settings = apply_values(shared, values)
    spelled = {key: value_of(settings, key) for key in values}
    if settings.scenario is not Scenario.SERVER:
        # There the bound only picks the best cell.
        settings = _without(settings, "max_latency_ms")
    return GridCell(spelled, settings)


def _without(settings: RunSettings, name: str) -> RunSettings:
    return check_settings(**given_fields(settings) | {name: None})


def _field_of(key: str) -> str:
    return "max_batch_size" if key == BATCH else key


def _is_fixed(key: str, flags: Mapping[str, Any]) -> bool:
    return _field_of(key) in flags or key in [OPTION + name for name in flags.get("options", ())]


def _by_key(axes: Sequence[Varied]) -> dict[str, tuple[str, ...]]:
    by_key: dict[str, tuple[str, ...]] = {}
    for axis in axes:
        if axis.key in by_key:
            raise InputError(f"--vary: {axis.key} is given twice; list its values together")
        by_key[axis.key] = axis.values
    return by_key


def _read_file(path: Path) -> SweepRequest | None:
    """None for any other kind of MODEL, a manifest included."""
    if path.suffix.lower() != ".toml":
        return None
    fields = {key.lower().replace("-", "_"): value for key, value in read_toml(path).items()}
    if not fields.keys() & {"model", _VARY}:
        return None
    try:
        return _parse_file(fields, path.absolute().parent)
    except InputError as problem:
        raise InputError(f"{path}: {str(problem).removeprefix('--vary: ')}") from None


def _parse_file(fields: dict[str, Any], folder: Path) -> SweepRequest:
    table = fields.pop(_VARY, {})
    if not isinstance(table, dict):
        raise InputError("vary should be a table: write [vary], then lines such as batch = [1, 4]")
    axes = _by_key(list(_axes_in(table)))
    for key in axes.keys() & {"model", OPTION + WEIGHTS, *PATH_FIELDS}:
        axes[key] = tuple(_beside(folder, key, value) for value in axes[key])
    given = {_FILE_ALIASES.get(name, name): value for name, value in fields.items()}
    for name in given.keys() - RunSettings.model_fields.keys():
        if isinstance(given[name], list):
            raise InputError(f"to vary {name}, move it under [vary]")
        raise InputError(unknown_name("field", name, [_VARY, *RunSettings.model_fields]))
    for name in given.keys() & {"model", "out", *PATH_FIELDS}:
        if isinstance(given[name], str):
            given[name] = _beside(folder, name, given[name])
    if "model" in axes:
        given["model"] = axes["model"][0]
    if "model" not in given:
        raise InputError('name the model above [vary], as in model = "resnet50"')
    if isinstance(given.get("inputs"), str):
        given["inputs"] = [given["inputs"]]
    if isinstance(options := given.get("options"), dict):
        options.update({key: _as_text(key, value) for key, value in options.items()})
        if WEIGHTS in options:
            options[WEIGHTS] = _beside(folder, WEIGHTS, options[WEIGHTS])
    for name, value in given.items():
        if isinstance(value, list) and name != "inputs":
            raise InputError(f"to vary {name}, move it under [vary]")
    check_settings(**{"trace_level": TraceLevel.LIBRARY} | given)
    return SweepRequest(given, axes)


def _axes_in(table: Mapping[str, Any], prefix: str = "") -> Iterator[Varied]:
    for name, listed in table.items():
        key = prefix + name
        if isinstance(listed, dict):
            # TOML reads `option.compile` as a table in a table.
            yield from _axes_in(listed, f"{key}.")
        elif not isinstance(listed, list):
            raise InputError(
                f"vary.{key} should be a list, such as [1, 2]; a fixed setting goes above [vary]"
            )
        elif not listed:
            raise InputError(f"vary.{key} has no values")
        else:
            yield Varied(parse_key(key), tuple(_as_text(key, value) for value in listed))


def _as_text(key: str, value: object) -> str:
    if not isinstance(value, str | int | float):
        raise InputError(f"{key}: a value is text, a number, true or false, not {value!r:.80}")
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _beside(folder: Path, name: str, text: str) -> str:
    """Paths count from the file's folder, so that it runs from anywhere."""
    if name == "model" and (text.lower() in built_in_manifests() or text.startswith("hf:")):
        return text
    path = folder / user_path(text)
    # A bare name that is no file is a misspelt built-in one, and gets that error.
    is_name = name == "model" and not (path.suffix or "/" in text or path.exists())
    return text if is_name else str(path)
