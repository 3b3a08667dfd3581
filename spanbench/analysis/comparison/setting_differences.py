"""Find what runs have in common, and what differs in their settings and environments."""

import itertools
from collections.abc import Sequence
from typing import Any

from spanbench.analysis.served import answers_in_text, is_served
from spanbench.conf.choices import Scenario
from spanbench.conf.declaration import Role
from spanbench.conf.settings import LOADGEN_FIELDS_WITH_FLAGS, names_with
from spanbench.store.comparison import Difference
from spanbench.store.result import setting
from spanbench.store.run_folder import Run

_MAIN_SETTINGS = ("model_name", *names_with(Role.HEADLINE))
_NOT_COMPARED = {
    *names_with(Role.NOT_COMPARED),
    # A run's config also has these entries, which are not settings.
    *("comparison", "confirming", "source", "conf_name", "benchmark", "working_directory"),
    "held_out_items",
}
_UNKNOWN_OF_A_SERVER = ("device", "dtype", "threads", "gpu", "gpu_driver")
_CHOSEN_BY_A_SERVER = ("max_batch_size", "workers", "max_batch_delay_ms")


def shared_settings(runs: Sequence[Run]) -> dict[str, Any]:
    facts = [_settings(run) for run in runs]
    return {
        name: facts[0][name]
        for name in _MAIN_SETTINGS
        if name in facts[0] and all(each.get(name) == facts[0][name] for each in facts)
    }


def shared_environment(runs: Sequence[Run]) -> dict[str, Any]:
    """Return the facts that do not differ, including those that only one of the runs has."""
    unequal = {difference.setting for difference in differences(runs)}
    return {
        name: value
        for run in runs
        for name, value in _environment(run).items()
        if name not in unequal
    }


def differences(runs: Sequence[Run]) -> list[Difference]:
    """Return the settings and facts on which the runs differ.

    A missing value, such as the version of a library that a run never loaded, is no difference.
    """
    facts = [_settings(run) | _environment(run) for run in runs]
    if len(set(map(answers_in_text, runs))) > 1:
        # The same prompts have other bytes as text than as tokens.
        for each in itertools.compress(facts, map(answers_in_text, runs)):
            each.pop("data_fingerprint", None)
    found = []
    for name in dict.fromkeys(name for each in facts for name in each):
        known = [each[name] for each in facts if name in each]
        if any(value != known[0] for value in known):
            found.append(Difference(setting=name, values=[each.get(name) for each in facts]))
    return found


def _settings(run: Run) -> dict[str, Any]:
    is_server = setting(run, "scenario") == Scenario.SERVER
    # Calibrated values only reflect a model's speed, so they are skipped. Server's load is kept,
    # because it changes the result.
    server_load = ("qps", "max_latency_ms") if is_server else ()
    return {
        name: setting.value
        for name, setting in run.config.items()
        if name not in _NOT_COMPARED
        and name.removeprefix("loadgen.") not in LOADGEN_FIELDS_WITH_FLAGS
        and (setting.source != "calibration" or name in server_load)
        and setting.value is not None
        and _is_known(run, name)
    }


def _is_known(run: Run, name: str) -> bool:
    """Return False for what a served run's config says only of the client."""
    if name in _CHOSEN_BY_A_SERVER and is_served(run):
        # Otherwise the samples of a request are the client's choice.
        return setting(run, "scenario") in (Scenario.OFFLINE, Scenario.MULTI_STREAM) and (
            not answers_in_text(run)
        )
    return not (name in _UNKNOWN_OF_A_SERVER and is_served(run))


def _environment(run: Run) -> dict[str, Any]:
    facts = run.environment.model_dump(exclude={"versions", "threads"}, exclude_none=True)
    facts = {name: value for name, value in facts.items() if _is_known(run, name)}
    return facts | {f"{name} version": each for name, each in run.environment.versions.items()}
