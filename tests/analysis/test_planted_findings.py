"""Real runs with a planted inefficiency, and the commands that their findings give."""

import json
import shlex

import pytest

from benchmarks.inefficiencies import KINDS, planted_run


def kinds_and_commands(cli, *arguments, out):
    assert cli(*arguments, "--out", out).status in (0, 3)
    rows = json.loads(cli("show", out, "--json").out)["rows"]
    # Other work on the machine is a true finding, and could outrank any plant.
    return {row["kind"]: row["command"] for row in rows if row["kind"] not in ("busy", "tail")}


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_the_first_finding_names_the_plant_and_its_command_removes_it(cli, tmp_path, kind):
    planted = ["run", *planted_run(kind, tmp_path), "--duration", "0.3"]
    found = kinds_and_commands(cli, *planted, out=tmp_path / "planted")
    assert next(iter(found)) == kind
    after = kinds_and_commands(cli, *shlex.split(found[kind])[1:], out=tmp_path / "fixed")
    assert not after.keys() & KINDS
    assert (tmp_path / "fixed/report.html").is_file()
