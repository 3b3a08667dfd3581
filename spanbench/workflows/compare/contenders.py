"""Lists and names the contenders: the models and settings, or stored runs, that are compared."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from spanbench.agents.lookup import get_backend
from spanbench.conf.choices import Quantize
from spanbench.conf.declaration import Role
from spanbench.conf.settings import SETTINGS, RunSettings, check_settings, flag_for, names_with
from spanbench.conf.vary import (
    INPUT,
    LENGTH,
    OPTION,
    Varied,
    apply_values,
    setting_of,
    value_of,
    with_scenario_for,
)
from spanbench.errors import InputError
from spanbench.models.reference import declared_scenario
from spanbench.store.run_folder import Run, load
from spanbench.workflows.compare.served import plan_together
from spanbench.workflows.run.plan import Plan
from spanbench.workflows.run.quantizing import on_shared_terms
from spanbench.workflows.sweep.lengths import check_length
from spanbench.workflows.trials.peak import require_searchable

MAX_CONTENDERS = 12


def plan_contenders(
    models: Sequence[str],
    backends: Sequence[str],
    vary: Sequence[Varied],
    given: Mapping[str, Any],
    stored: Mapping[str, Run],
) -> dict[str, Plan]:
    """Return a plan for each combination of model, backend and varied values, by name.

    The first is the baseline, unless there are `stored` runs to compare with. A wrong
    setting of any contender is refused before any work starts.
    """
    one_backend = backends[0] if len(backends) == 1 else None
    settings = check_settings("compare", model=models[0], backend=one_backend, **given)
    listed = [Varied("model", tuple(models)), Varied("backend", tuple(backends))]
    axes = [*(axis for axis in listed if len(axis.values) > 1), *vary]
    _check_axes(axes, settings)
    keys = [axis.key for axis in axes]
    settings = with_scenario_for(settings, keys, declared_scenario(models))
    if settings.find_peak:
        require_searchable(settings)
    check_length(models, keys, given)
    grid = [
        dict(zip(keys, each, strict=True)) for each in itertools.product(*(a.values for a in axes))
    ]
    stored_names, baseline = list(stored), next((run.config for run in stored.values()), None)
    grid = _without_unquantizable(grid)
    asked = on_shared_terms([apply_values(settings, values) for values in grid])
    plans, labelled_by = _distinct(plan_together(asked, baseline), grid)
    if len(scenarios := dict.fromkeys(plan.settings.scenario for plan in plans)) > 1:
        raise InputError(
            f"the models' manifests put them in {' and '.join(scenarios)}, whose times mean "
            f"different things; choose one, as with --scenario {[*scenarios][-1]}"
        )
    if len(stored_names) + len(plans) < 2:
        raise InputError(
            "there is nothing to compare: give --backend twice, a second model, or two values "
            "of an option, as in --vary dtype=float32,bfloat16"
        )
    names_tell_apart = len({plan.manifest.name for plan in plans}) >= len(
        {plan.settings.model for plan in plans}
    )
    names = [
        " ".join(_label(plan, key, names_tell_apart) for key in own_keys or ["model"])
        for plan, own_keys in zip(plans, labelled_by, strict=True)
    ]
    return dict(zip(_numbered([*stored_names, *names])[len(stored_names) :], plans, strict=True))


def _without_unquantizable(grid: list[dict[str, str]]) -> list[dict[str, str]]:
    """Drop each pair of a backend and a quantization that it lacks, if both are in other pairs."""
    if not {"backend", "quantize"} <= grid[0].keys():
        return grid
    able = [
        values
        for values in grid
        if Quantize.parse(values["quantize"])
        in (Quantize.NONE, *get_backend(values["backend"].lower()).quantizes)
    ]
    used = {item for values in able for item in values.items()}
    return able if all(values.items() <= used for values in grid) else grid


def _distinct(
    plans: Sequence[Plan], grid: Sequence[dict[str, str]]
) -> tuple[list[Plan], list[list[str]]]:
    """Return the plans, and the keys that apply to each.

    If a varied key applies only to the served contenders, or only to the others, then the rest
    would be repeated for each of its values. Only their first plan is kept.
    """
    if len({plan.source.url is None for plan in plans}) == 1:
        return list(plans), [list(values) for values in grid]
    kept: dict[tuple[tuple[str, str], ...], Plan] = {}
    for plan, values in zip(plans, grid, strict=True):
        kept.setdefault(tuple(item for item in values.items() if _applies(item[0], plan)), plan)
    return list(kept.values()), [[key for key, _ in items] for items in kept]


def _applies(key: str, plan: Plan) -> bool:
    if key.startswith(OPTION):
        return key.removeprefix(OPTION) in plan.settings.options
    return setting_of(key) not in SETTINGS or plan.settings.is_given(setting_of(key))


def meant_to_differ(vary: Sequence[Varied]) -> set[str]:
    """Return the names of the varied settings, and of the settings that depend on them."""
    names = {setting_of(axis.key) for axis in vary}
    dependent = {name for name, each in SETTINGS.items() if names & set(each.default_depends_on)}
    changing_samples = (LENGTH, *names_with(Role.CHANGES_SAMPLES))
    if any(name in changing_samples or name.startswith(INPUT) for name in names):
        dependent.add("data_fingerprint")
    return names | dependent | ({"input_tokens"} if LENGTH in names else set())


def stored_contenders(folders: Sequence[str]) -> dict[str, Run]:
    """Load the runs. Each is named after its folder, or its whole path if two names are equal."""
    runs = [load(folder) for folder in folders]
    names = [run.folder.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [str(Path(folder)) for folder in folders]
    return dict(zip(_numbered(names), runs, strict=True))


def _check_axes(axes: Sequence[Varied], settings: RunSettings) -> None:
    count = 1
    for number, axis in enumerate(axes):
        key = axis.key
        count *= len(axis.values)
        if key in names_with(Role.SAME_FOR_CONTENDERS):
            raise InputError(f"--vary: contenders must share one {key}; make a run of each instead")
        if key in (earlier.key for earlier in axes[:number]):
            raise InputError(f"--vary: {key} is given twice; list all its values in one place")
        if key != "model" and key in settings.given():
            raise InputError(f"--vary {key} and {flag_for(key)} conflict; keep only one")
    if count > MAX_CONTENDERS:
        raise InputError(
            f"these options make {count} contenders, and the limit is {MAX_CONTENDERS}; "
            "use `spanbench sweep` for a grid"
        )


def _label(plan: Plan, key: str, names_tell_apart: bool) -> str:
    if key == "model" and names_tell_apart:
        return plan.manifest.name
    value = value_of(plan.settings, key)
    return value if key in ("model", "backend") else f"{key.removeprefix('option.')}={value}"


def _numbered(names: Sequence[str]) -> list[str]:
    """Add `(2)` to a repeated name. Comparing a contender with itself measures the noise."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return unique
