"""`compare RUN MODEL`: plans a new model with the settings of a stored run."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from spanbench.analysis.served import is_served
from spanbench.conf.choices import Mode, Scenario
from spanbench.conf.declaration import Role, only_given
from spanbench.conf.option_values import DECODING_OPTIONS
from spanbench.conf.settings import SETTINGS, names_with, settings_of
from spanbench.errors import InputError
from spanbench.store.result import USER_SOURCES, setting
from spanbench.store.run_folder import Run
from spanbench.workflows.mlperf.replay import stored_loadgen_values
from spanbench.workflows.run.plan import Plan

# Trust in one model's code is not trust in another's.
_NOT_REPEATED = ("model", "trust_code", *names_with(Role.NOT_REPLAYED))
_REPEATED_AS_RESOLVED = ("scenario", "mode", "rules", "dataset", "data_dir", "device", "threads")
_LOAD = {*settings_of("compare").keys() - settings_of("profile"), "count"}
"""These describe the work and not the model, so they are repeated even from a manifest."""
_SERVER_LOAD = (
    *("server_target_qps", "server_coalesce_queries"),
    *("server_target_latency_ns", "ttft_latency", "tpot_latency"),
)


def repeated_settings(
    run: Run, given: Mapping[str, Any], varied: Collection[str]
) -> dict[str, Any]:
    """Return the run's settings, with the user's own on top, and without the `varied` ones.

    What the old model implied, such as its backend or precision, is left for the new one to imply.
    """
    if setting(run, "scenario") is None:
        raise InputError(f"{run.folder} is a profile or a trace; give a folder that `run` made")
    is_concurrent = setting(run, "scenario") == Scenario.CONCURRENT
    beside_loadgen = ("samples_per_query", *["max_latency_ms"] * is_concurrent)
    repeated: dict[str, Any] = {
        name: each.value
        for name, each in run.config.items()
        if name in settings_of("compare") and name not in (*_NOT_REPEATED, *varied)
        # `with_stored_load` repeats LoadGen's settings, whatever their source was.
        if not SETTINGS[name].loadgen_key or name in beside_loadgen
        if (each.is_chosen if name in _LOAD else each.by_user)
        or name in (*_REPEATED_AS_RESOLVED, "samples_per_query")
    }
    if setting(run, "held_out_items"):
        repeated["calibration_count"] = setting(run, "calibration_count")
    if is_served(run):
        repeated = {n: v for n, v in repeated.items() if n not in ("device", "threads")}
    if run.accuracy is None and "mode" in repeated and not run.config["mode"].by_user:
        # A contender is scored only if its data allows that, whatever its mode says.
        repeated["mode"] = Mode.PERFORMANCE
    if setting(run, "find_peak"):
        repeated["find_peak"] = True
    elif given.get("find_peak"):
        raise InputError(f"--find-peak: {run.folder} has no peak; make it again with --find-peak")
    generation = setting(run, "generation") or {}
    options = {key: generation[key] for key in DECODING_OPTIONS if generation.get(key)}
    options |= repeated.get("options", {})
    # The old weights would replace the new model.
    options.pop("weights", None)
    chosen = {name: value for name, value in only_given(given).items() if value not in ([], ())}
    return repeated | chosen | {"options": options | dict(chosen.get("options", {})) or None}


def with_stored_load(plan: Plan, run: Run) -> Plan:
    """Give the plan the run's LoadGen settings, except estimates of the old model's speed."""
    if plan.settings.scenario != setting(run, "scenario"):
        raise InputError(
            f"--scenario: {run.folder} is a run of {setting(run, 'scenario')}; leave the flag out"
        )
    loadgen = plan.loadgen.copy()
    is_server = plan.settings.scenario is Scenario.SERVER
    for name, value in stored_loadgen_values(run).items():
        stored = run.config[f"loadgen.{name}"]
        is_load = name == "min_duration_ms" or (is_server and name in _SERVER_LOAD)
        is_repeated = is_load or stored.by_user or stored.source in ("manifest", "default")
        if is_repeated and name in loadgen.values and loadgen.sources[name] not in USER_SOURCES:
            loadgen.set("flag", **{name: value})
    # A run that stored no seed used the first samples.
    return replace(plan, loadgen=loadgen, sample_seed=setting(run, "sample_seed"))
