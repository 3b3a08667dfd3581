"""One declaration in the table of settings is all that a new setting needs."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import spanbench
from tests.support import ROOT, result_in

DECLARATION = """\
    spin_count: Declared[int, int] = Declared(
        default=7,
        help="A setting that only this test has.",
        group=SERVING,
        metavar="N",
        commands=LOADGEN_COMMANDS,
        limits={"gt": 0},
        roles=Role.IN_MANIFEST,
    )
"""

PROBE = """
import inspect, json, typer, spanbench
from spanbench.cli.main import app
from spanbench.conf.settings import check_settings
from spanbench.conf.sweep import build_grid, read_request
from spanbench.workflows.run.config import describe_config
from spanbench.workflows.run.plan import plan_run

def cells(model, *vary):
    return [cell.settings.spin_count for cell in build_grid(read_request(model, vary, {})).cells]

def stored(**given):
    plan = plan_run(check_settings(backend="numpy", **given))
    return describe_config(plan, None, plan.loadgen)["spin_count"].model_dump()

def refusal(function, *arguments, **keywords):
    try:
        function("digits-mlp", *arguments, **keywords)
    except spanbench.InputError as error:
        return str(error)

commands = typer.main.get_command(app).commands
print(json.dumps({
    "commands": [
        name for name, command in commands.items()
        if any("--spin-count" in option.opts for option in command.params)
    ],
    "last keyword": list(inspect.signature(spanbench.run).parameters)[-1],
    "documented": "only this test" in spanbench.run.__doc__,
    "refusals": [
        refusal(spanbench.run, spin_count=-4),
        refusal(spanbench.compare, "digits-mlp", spin_count=-4),
    ],
    "cells": [
        cells("digits-mlp", "spin-count=1,2"),
        cells("varied.toml"),
        cells("fixed.toml", "threads=1,2"),
    ],
    "stored": [
        stored(model="digits-mlp"),
        stored(model="model.toml"),
        stored(model="model.toml", spin_count=9),
    ],
}))
"""


def python(*arguments, path):
    environment = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
    )


@pytest.mark.slow
def test_a_setting_declared_once_reaches_flags_keywords_sweeps_manifests_and_results(tmp_path):
    shutil.copytree(ROOT / "spanbench", tmp_path / "copy/spanbench")
    table = tmp_path / "copy/spanbench/conf/settings.py"
    table.write_text(table.read_text().replace("\n    def ", f"{DECLARATION}\n    def ", 1))
    Path("varied.toml").write_text('model = "digits-mlp"\n[vary]\nspin_count = [3, 4]')
    Path("fixed.toml").write_text('model = "digits-mlp"\nspin-count = 5')
    Path("model.toml").write_text('base = "digits-mlp"\nspin_count = 6')

    probed = python("-c", PROBE, path=tmp_path / "copy")
    assert probed.returncode == 0, probed.stderr
    found = json.loads(probed.stdout)
    assert found["commands"] == ["run", "compare", "sweep", "tune"]
    assert (found["last keyword"], found["documented"]) == ("spin_count", True)
    assert all(re.search(r"--spin-count.*-4", refusal) for refusal in found["refusals"])
    assert found["cells"] == [[1, 2], [3, 4], [5, 5]]
    assert found["stored"] == [
        {"value": 7, "source": "default"},
        {"value": 6, "source": "manifest"},
        {"value": 9, "source": "flag"},
    ]

    flags = ("--backend", "numpy", "--duration", "0.1", "--spin-count", "8", "--out", "out")
    python("-m", "spanbench", "run", "digits-mlp", *flags, path=tmp_path / "copy")
    assert result_in("out")["config"]["spin_count"] == {"value": 8, "source": "flag"}


def test_run_takes_the_model_by_position_or_name_and_the_rest_by_name_only():
    model, *others = inspect.signature(spanbench.run).parameters.values()
    assert (model.kind, model.default) == (model.POSITIONAL_OR_KEYWORD, model.empty)
    assert {(each.kind, each.default) for each in others} == {
        (model.KEYWORD_ONLY, None),
        (model.KEYWORD_ONLY, False),
    }
    with pytest.raises(spanbench.InputError, match="--threads"):
        spanbench.run(model="digits-mlp", threads=0)
    with pytest.raises(TypeError, match="treads"):
        spanbench.run("digits-mlp", treads=1)


@pytest.mark.full
def test_a_type_checker_knows_the_keywords_of_run():
    Path("user.py").write_text(
        "import pathlib, spanbench\n"
        "run: spanbench.Run = spanbench.run('m', scenario='Offline', threads=None, qps=1)\n"
        "spanbench.run(model=pathlib.Path('m'), out='o', inputs=['x'], options={'a': 1})\n"
        "spanbench.run('m', threads='two')\n"
        "spanbench.run('m', treads=2)\n"
        "spanbench.run('m', 'numpy')\n"
        "spanbench.run()\n"
    )
    options = ("--follow-imports=silent", f"--cache-dir={ROOT / '.mypy_cache'}")
    config = f"--config-file={ROOT / 'pyproject.toml'}"
    report = python("-m", "mypy", config, *options, "user.py", path=ROOT).stdout
    assert set(re.findall(r"^user\.py:(\d+): error", report, re.MULTILINE)) == set("4567"), report
