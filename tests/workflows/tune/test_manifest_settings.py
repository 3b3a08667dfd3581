"""How each command treats the run settings that a manifest such as `best.toml` holds."""

from pathlib import Path

import pytest

import spanbench
from spanbench.conf.settings import check_settings
from spanbench.conf.vary import parse_vary
from spanbench.errors import InputError
from spanbench.workflows.compare.contenders import plan_contenders
from spanbench.workflows.compare.stored_baseline import repeated_settings
from spanbench.workflows.run.plan import plan_run

MANIFEST = """
base = "digits-mlp"
backend = "pytorch"
scenario = "Concurrent"
concurrency = 4
threads = 1
max_batch_size = 3
options = {compile = true, channels_last = "true"}
"""


def test_a_manifest_holds_settings_and_flags_override_them():
    Path("best.toml").write_text(MANIFEST)
    flags = {"threads": 2, "options": {"compile": "false"}}

    settings = plan_run(check_settings(model="best.toml", **flags)).settings

    assert (settings.backend, settings.concurrency, settings.max_batch_size) == ("pytorch", 4, 3)
    assert {settings.source_of(n) for n in ("backend", "concurrency", "max_batch_size")} == {
        "manifest"
    }
    assert settings.threads == 2
    assert settings.options == {"compile": "false", "channels_last": "true"}


def test_a_manifests_data_is_found_beside_it():
    Path("tuned").mkdir()
    Path("tuned/best.toml").write_text('base = "resnet50"\ndata_dir = "images"')
    settings = plan_run(check_settings(model="tuned/best.toml")).settings
    assert settings.data_dir == Path("tuned/images").absolute()


@pytest.mark.parametrize("line", ["trust_code = true", 'python = "/bin/sh"'])
def test_a_manifest_cannot_grant_trust_or_choose_a_program(line):
    Path("best.toml").write_text(f'base = "digits-mlp"\n{line}')
    with pytest.raises(InputError, match="unknown field"):
        plan_run(check_settings(model="best.toml"))


def test_contenders_whose_manifests_name_other_scenarios_are_refused_before_they_run():
    Path("best.toml").write_text('base = "digits-mlp"\nscenario = "Offline"')
    with pytest.raises(InputError, match="--scenario Offline"):
        spanbench.compare("digits-mlp", "best.toml")
    assert not Path("runs").exists()


def server_manifest(name="best.toml", qps=300, bound_ms=50):
    load = f"qps = {qps}\nmax_latency_ms = {bound_ms}\nworkers = 2\nmax_batch_size = 2"
    Path(name).write_text(f'base = "digits-mlp"\nbackend = "numpy"\nscenario = "Server"\n{load}')
    return name


def server_load(run):
    fields = "server_target_qps", "server_target_latency_ns"
    return [run.config[f"loadgen.{field}"].value for field in fields]


@pytest.mark.slow
def test_a_run_has_the_manifests_rate_and_a_later_contender_gets_its_load():
    run = spanbench.run(server_manifest(), duration=0.1, max_duration=0.2)

    assert server_load(run) == [300, 50e6]
    repeated = repeated_settings(run, {}, ())
    assert (repeated["workers"], repeated["max_batch_size"]) == (2, 2)
    assert "backend" not in repeated


@pytest.mark.full
@pytest.mark.slow
def test_contenders_with_rates_of_their_own_are_compared_at_one_load():
    models = server_manifest("a.toml", 900, 50), server_manifest("b.toml", 600, 40)

    comparison = spanbench.compare(*models, duration=0.1, max_duration=0.2, rounds=3)

    runs = [spanbench.load(comparison.folder / each.folder) for each in comparison.contenders]
    assert list(map(server_load, runs)) == [[600, 50e6]] * 2


def test_servers_rate_is_not_taken_for_the_rate_of_offline():
    assert (
        plan_run(check_settings(model=server_manifest(), scenario="Offline")).settings.qps is None
    )


@pytest.mark.parametrize(
    ("varied", "scenario"), [("workers=1,2", "Server"), ("samples_per_query=2,4", "MultiStream")]
)
def test_a_varied_key_keeps_the_manifests_scenario_if_it_has_an_effect_there(varied, scenario):
    plans = plan_contenders([server_manifest()], [], [parse_vary(varied)], {}, {})
    assert {plan.settings.scenario for plan in plans.values()} == {scenario}


def test_an_ignored_flag_is_judged_by_the_manifests_scenario():
    notes = plan_run(check_settings(model=server_manifest(), samples_per_query=4)).notes
    assert "--samples-per-query is ignored in Server" in notes[0]


@pytest.mark.slow
@pytest.mark.full
def test_a_profile_has_its_own_batch_size_and_not_the_manifests(cli):
    done = cli("profile", server_manifest(), "--batch-size", "8", "--calls", "2", "--out", "out")

    assert done.status == 0, done.err
    assert spanbench.load("out").config["batch_size"].value == 8
