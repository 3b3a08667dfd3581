"""`compare`: compares models by running them now, or compares stored runs."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from spanbench.analysis.comparison.assemble import compare_runs
from spanbench.analysis.comparison.gate import Limits, run_checks
from spanbench.analysis.statistics.ratios import MIN_ROUNDS
from spanbench.analysis.statistics.repeats import timed_rounds
from spanbench.conf.choices import Mode
from spanbench.conf.declaration import StrPath
from spanbench.conf.paths import user_path
from spanbench.conf.registry import registered
from spanbench.conf.settings import flag_for
from spanbench.conf.vary import Varied, parse_key, parse_vary, setting_of
from spanbench.errors import InputError
from spanbench.report.terminal.progress import ProgressDisplay
from spanbench.store import layout
from spanbench.store.comparison import Comparison, is_comparison, load_comparison, write_comparison
from spanbench.store.run_folder import Run, create_folder
from spanbench.workflows.compare.contenders import (
    meant_to_differ,
    plan_contenders,
    stored_contenders,
)
from spanbench.workflows.compare.interleaved import run_interleaved
from spanbench.workflows.compare.stored_baseline import repeated_settings, with_stored_load
from spanbench.workflows.live_objects import references_to, with_arrays_saved
from spanbench.workflows.run.plan import Plan

DEFAULT_ROUNDS = 6
DEFAULT_PEAK_ROUNDS = MIN_ROUNDS
"""With --find-peak a round is a whole search, so there are as few as give a verdict."""
MAX_ROUNDS = 1000


def compare(
    *targets: StrPath | Run | Callable[..., Any],
    backend: str | Sequence[str] | None = None,
    vary: Mapping[str, Sequence[object]] | str | Sequence[str] | None = None,
    rounds: int | None = None,
    out: StrPath | None = None,
    progress: bool = False,
    fail_if_slower: str | float | None = None,
    fail_if_less_accurate: str | float | None = None,
    fail_if_more_memory: str | float | None = None,
    fail_if_different: bool = False,
    **settings: Any,
) -> Comparison:
    """Compare models, or runs and their folders, as `spanbench compare` does.

    `backend` may be a list. `vary` has the form `{"dtype": ["float32", "bfloat16"]}`. A limit is a
    percentage, such as `"5%"`. Models and the other keywords are as for `spanbench.run`.

    The result's `passed` is false if a check failed, or if a contender failed or was INVALID.
    `InputError` is raised for a wrong setting, and for a check that could not be decided. Any other
    error means that no contender could start.
    """
    limits = parse_limits(
        fail_if_slower, fail_if_less_accurate, fail_if_more_memory, fail_if_different
    )
    with references_to([t.folder if isinstance(t, Run) else t for t in targets]) as named:
        comparison = compare_and_check(
            named, limits, backend, vary, rounds, out, progress, **with_arrays_saved(settings)
        )
    require_decided(comparison)
    return comparison


def parse_limits(
    slower: object, less_accurate: object, more_memory: object, different: bool
) -> Limits:
    return Limits(
        _share("--fail-if-slower", slower),
        _share("--fail-if-less-accurate", less_accurate),
        _share("--fail-if-more-memory", more_memory),
        different,
    )


def compare_and_check(
    named: Sequence[str],
    limits: Limits,
    backend: str | Sequence[str] | None = None,
    vary: Mapping[str, Sequence[object]] | str | Sequence[str] | None = None,
    rounds: int | None = None,
    out: StrPath | None = None,
    progress: bool = False,
    **settings: Any,
) -> Comparison:
    """Make the comparison and run its checks. An undecided check is returned like any other."""
    if not named:
        raise InputError("give a model, or the folders of two runs")
    backends = [backend] if isinstance(backend, str) else list(backend or ())
    folder = user_path(out) if out else None
    folders = list(itertools.takewhile(_is_stored, named))
    if models := named[len(folders) :]:
        for misplaced in filter(_is_stored, models):
            raise InputError(f"{misplaced} is a run folder; give it before {models[0]}")
        stored, axes = stored_contenders(folders), _axes(vary or ())
        plans = _plans(models, backends, axes, settings, stored)
        if rounds is None:
            finds_peak = next(iter(plans.values())).settings.find_peak
            rounds = DEFAULT_PEAK_ROUNDS if finds_peak else DEFAULT_ROUNDS
        _check_rounds(rounds, limits, stored)
        if limits.less_accurate is not None:
            _require_scoring(plans)
        if limits.more_memory is not None and any(plan.source.url for plan in plans.values()):
            raise InputError(
                "--fail-if-more-memory: a server's memory cannot be measured from its client; "
                "drop the flag"
            )
        with ProgressDisplay(quiet=not progress) as display:
            varied = meant_to_differ(axes)
            comparison = run_interleaved(plans, rounds, varied, folder, display, stored)
    else:
        _refuse_settings({"backend": backends, "vary": vary, "rounds": rounds} | settings)
        comparison = _compare_stored(named, folder)
    comparison.checks = run_checks(comparison, limits)
    # A saved comparison that is only shown again keeps the checks that it was made with.
    if comparison.folder and (models or len(folders) > 1):
        write_comparison(comparison.folder, comparison)
    return comparison


def require_decided(comparison: Comparison) -> None:
    """Raise `InputError` if an undecided check is all that keeps a comparison from passing."""
    if comparison.status != "ok" or any(each.outcome == "failed" for each in comparison.checks):
        return
    for check in (each for each in comparison.checks if each.outcome == "undecided"):
        error = InputError(f"{check.flag} has no verdict on {check.contender}: {check.why}")
        error.folder = comparison.folder
        raise error


def _share(flag: str, given: object) -> float | None:
    if given is None:
        return None
    number = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+) *(%?)", str(given).strip())
    # A bare 0.05 could be meant as a share or as a percentage.
    if not number or (not number[2] and 0 < float(number[1]) < 1):
        raise InputError(f"{flag}: write a percentage, such as 5%, not '{given}'")
    return float(number[1]) / 100


def _check_rounds(rounds: int, limits: Limits, stored: Mapping[str, Run]) -> None:
    if type(rounds) is not int or not 1 <= rounds <= MAX_ROUNDS:
        raise InputError(f"--rounds: give a whole number from 1 to {MAX_ROUNDS}, not {rounds!r}")
    if limits.slower is not None and rounds < MIN_ROUNDS:
        raise InputError(f"--fail-if-slower needs --rounds {MIN_ROUNDS} or more to reach a verdict")
    for name, run in stored.items():
        if limits.slower is not None and (count := len(timed_rounds(run))) < MIN_ROUNDS:
            raise InputError(
                f"--fail-if-slower needs {MIN_ROUNDS} repeats of {name}, which has {count}; "
                "make it again with run --repeat 5"
            )


def _plans(
    models: Sequence[str],
    backends: Sequence[str],
    axes: Sequence[Varied],
    settings: Mapping[str, Any],
    stored: Mapping[str, Run],
) -> dict[str, Plan]:
    if not stored:
        return plan_contenders(models, backends, axes, settings, {})
    baseline = next(iter(stored.values()))
    varied = {setting_of(axis.key) for axis in axes}
    repeated = repeated_settings(baseline, settings, varied)
    if (backend := repeated.pop("backend", None)) and not backends:
        backends = [backend]
    plans = plan_contenders(models, backends, axes, repeated, stored)
    return {name: with_stored_load(plan, baseline) for name, plan in plans.items()}


def _require_scoring(plans: Mapping[str, Plan]) -> None:
    """Refuse at once what would otherwise end as an undecided check after all the rounds."""
    for plan in plans.values():
        is_off = plan.settings.is_given("mode") and plan.settings.mode is Mode.PERFORMANCE
        if is_off or plan.dataset not in registered("scorer"):
            raise InputError(
                "--fail-if-less-accurate needs an accuracy score of every contender; "
                "use a --dataset with labels, and --mode both"
            )


def _is_stored(target: str) -> bool:
    return Path(target, layout.RESULT).is_file() or is_comparison(Path(target))


def _axes(vary: Mapping[str, Sequence[object]] | str | Sequence[str]) -> list[Varied]:
    if not isinstance(vary, Mapping):
        return [parse_vary(text) for text in ([vary] if isinstance(vary, str) else vary)]
    for key, values in vary.items():
        if isinstance(values, str) or not isinstance(values, Sequence):
            raise InputError(f"vary: give a list of values for {key}, not {values!r}")
    return [Varied(parse_key(key), tuple(map(str, values))) for key, values in vary.items()]


def _refuse_settings(given: Mapping[str, object]) -> None:
    for name, value in given.items():
        if value is not None and value is not False and value != []:
            raise InputError(f"{flag_for(name)} has no effect on stored runs, which are not rerun")


def _compare_stored(folders: Sequence[str], out: Path | None) -> Comparison:
    if len(folders) == 1:
        if not is_comparison(Path(folders[0])):
            raise InputError(f"{folders[0]} is one run; give a second to compare it with")
        if out:
            raise InputError(f"--out: {folders[0]} is a comparison already; copy the folder")
        return load_comparison(Path(folders[0]))
    comparison = compare_runs(stored_contenders(folders))
    if out:
        comparison.folder = create_folder(out, "").absolute()
        (out / layout.LOGS).rmdir()
    return comparison
