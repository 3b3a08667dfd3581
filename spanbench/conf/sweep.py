"""Reads a sweep from flags or from a TOML file, and builds its grid of settings."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spanbench.conf.choices import Scenario, TraceLevel
from spanbench.conf.declaration import Role, only_given
from spanbench.conf.paths import built_in_manifests, user_path
from spanbench.conf.settings import SETTINGS, RunSettings, check_settings, names_with, settings_of
from spanbench.conf.text_files import read_toml
from spanbench.conf.vary import (
    BATCH,
    BOUNDS,
    OPTION,
    Varied,
    apply_values,
    parse_key,
    parse_vary,
    setting_of,
    value_of,
    with_scenario_for,
)
from spanbench.errors import InputError, unknown_name

MAX_CELLS = 10_000
WEIGHTS = "weights"
"""The `--option` whose value is a path."""
_VARY = "vary"
_MAY_BE_NAMES = ("model", "tokenizer")
"""The value of these settings is either a path or a name."""


@dataclass(frozen=True)
class SweepRequest:
    """A sweep as the user described it, before its values are checked."""

    given: dict[str, Any]
    """The fixed settings, as keywords for `check_settings`."""
    axes: dict[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class GridCell:
    values: dict[str, str]
    settings: RunSettings


@dataclass(frozen=True)
class Grid:
    """Every combination of a sweep's values."""

    shared: RunSettings
    axes: dict[str, list[str]]
    """The values of each key, in their standard spellings."""
    cells: list[GridCell]
    bounds_ms: dict[str, float | None]
    """The bounds within which the best cell is picked, by the name of their setting."""
    out: Path | None


def read_request(model: str, vary: Sequence[str], flags: Mapping[str, Any]) -> SweepRequest:
    """Combine the flags with the sweep file, if `model` is one. The flags override the file."""
    request = _read_file(model) or SweepRequest({"model": model})
    flags = only_given(flags)
    varied = _by_key([parse_vary(text) for text in vary])
    for key in varied:
        if _is_fixed(key, flags):
            raise InputError(f"--vary: {key} is also fixed by a flag; keep one of the two")
    from_file = {key: values for key, values in request.axes.items() if not _is_fixed(key, flags)}
    if not (axes := from_file | varied):
        raise InputError("nothing is varied; add --vary KEY=V1,V2, for example --vary threads=1,2")
    for name, value in flags.items():
        if isinstance(value, dict):
            flags[name] = request.given.get(name, {}) | value
    return SweepRequest(request.given | flags, axes)


def build_grid(request: SweepRequest, declared: Scenario | None = None) -> Grid:
    axes = request.axes
    if (count := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise InputError(f"the grid has {count:,} cells, over the limit of {MAX_CELLS:,}; split it")
    if {BATCH, "max_batch_size"} <= axes.keys():
        raise InputError("--vary: batch and max_batch_size are the same setting; keep one")
    varied_fields = {setting_of(key) for key in axes} - {"model"}
    given = {name: value for name, value in request.given.items() if name not in varied_fields}
    shared = with_scenario_for(_check_shared(given), axes, declared)
    bounds_ms, out = {name: getattr(shared, name) for name in BOUNDS}, shared.out
    shared = _without(shared, "out")
    cells = [
        _cell(shared, dict(zip(axes, values, strict=True)))
        for values in itertools.product(*axes.values())
    ]
    spelled = {key: list(dict.fromkeys(cell.values[key] for cell in cells)) for key in axes}
    for key, values in axes.items():
        if len(spelled[key]) < len(values):
            raise InputError(f"--vary: {key}={','.join(values)} has the same value twice")
    unheeded = [name for name in BOUNDS if not any(c.settings.is_given(name) for c in cells)]
    return Grid(_without(shared, *unheeded), spelled, cells, bounds_ms, out)


def _check_shared(given: dict[str, Any]) -> RunSettings:
    # A sweep traces by default, because its report lists each cell's top operators.
    return check_settings("sweep", **{"trace_level": TraceLevel.LIBRARY} | given)


def _cell(shared: RunSettings, values: dict[str, str]) -> GridCell:
    settings = apply_values(shared, values)
    spelled = {key: value_of(settings, key) for key in values}
    # In a scenario that has no bounds, they are only used to pick the best cell.
    unheeded = [name for name in BOUNDS if settings.scenario not in SETTINGS[name].scenarios]
    return GridCell(spelled, _without(settings, *unheeded))


def _without(settings: RunSettings, *names: str) -> RunSettings:
    return check_settings(**settings.given() | dict.fromkeys(names))


def _is_fixed(key: str, flags: Mapping[str, Any]) -> bool:
    return setting_of(key) in flags or key in [OPTION + name for name in flags.get("options", ())]


def _by_key(axes: Sequence[Varied]) -> dict[str, tuple[str, ...]]:
    by_key: dict[str, tuple[str, ...]] = {}
    for axis in axes:
        if axis.key in by_key:
            raise InputError(f"--vary: {axis.key} is given twice; list its values together")
        by_key[axis.key] = axis.values
    return by_key


def _read_file(model: str) -> SweepRequest | None:
    """Read a sweep file. Return None if `model` is any other kind of MODEL, such as a manifest."""
    if _is_remote(model) or (path := user_path(model)).suffix.lower() != ".toml":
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
    for key in axes.keys() & {*_MAY_BE_NAMES, OPTION + WEIGHTS, *names_with(Role.INPUT_PATH)}:
        axes[key] = tuple(_beside(folder, key, value) for value in axes[key])
    given = _fixed_settings(fields, folder)
    if "model" in axes:
        given["model"] = axes["model"][0]
    if "model" not in given:
        raise InputError('name the model above [vary], as in model = "resnet50"')
    _check_shared(given)
    return SweepRequest(given, axes)


def _fixed_settings(fields: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Read the fields above [vary]. Each may be named as its setting is, or as its flag is."""
    known = settings_of("sweep")
    by_flag = {each.flag.removeprefix("--").replace("-", "_"): name for name, each in known.items()}
    given = {by_flag.get(name, name): value for name, value in fields.items()}
    for name, value in given.items():
        if isinstance(value, list) and not (name in known and known[name].kind is tuple):
            raise InputError(f"to vary {name}, move it under [vary]")
        if name not in known:
            raise InputError(unknown_name("field", name, [_VARY, *known]))
        if name in (*_MAY_BE_NAMES, "out", *names_with(Role.INPUT_PATH)) and isinstance(value, str):
            given[name] = _beside(folder, name, value)
    if isinstance(options := given.get("options"), dict):
        options.update({key: _as_text(key, value) for key, value in options.items()})
        if WEIGHTS in options:
            options[WEIGHTS] = _beside(folder, WEIGHTS, options[WEIGHTS])
    return given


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


def _is_remote(model: str) -> bool:
    return model.lower().startswith(("hf:", "http://", "https://"))


def _beside(folder: Path, name: str, text: str) -> str:
    """Make a path relative to the sweep file's folder, so that the file works from anywhere."""
    if name == "model" and (text.lower() in built_in_manifests() or _is_remote(text)):
        return text
    path = folder / user_path(text)
    if name == "tokenizer" and not path.exists():
        return text
    # A bare name that is not a file is left alone, to be reported as a misspelt built-in model.
    is_name = name == "model" and not (path.suffix or "/" in text or path.exists())
    return text if is_name else str(path)
