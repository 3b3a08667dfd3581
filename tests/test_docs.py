"""The `sh` and `python` blocks of each page run in order, in one empty folder.

A block whose first line is a comment with a file name is written to that file instead.
"""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from spanbench.conf.choices import Scenario
from spanbench.conf.user_conf import read_user_conf
from tests.support import COMMAND, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LONGEST = {
    "analysis",
    "ci",
    "comparing",
    "export",
    "gpu",
    "models",
    "profiling",
    "python",
    "tracing",
    "tuning",
}


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in found if language in languages]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.full] if page.stem in LONGEST else [])
        for page in PAGES
        if blocks(page, "sh", "python")
    ],
)
def test_the_commands_on_a_page_work(page, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}")
    for language, code in blocks(page, "sh", "python", "toml"):
        if name := re.match(r"# (\S+\.(py|toml))\n", code):
            Path(name[1]).write_text(code)
            continue
        if language == "toml":
            tomllib.loads(code)
            continue
        program = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
        done = subprocess.run([*program, code], capture_output=True, text=True, check=False)
        assert done.returncode == 0, code + done.stdout + done.stderr


def test_the_user_conf_example_means_what_it_says():
    ((_, code),) = blocks(ROOT / "docs/scenarios.md", "ini")
    Path("user.conf").write_text(code)
    assert read_user_conf(Path("user.conf")).settings("digits-mlp", Scenario.SERVER) == {
        "server_target_qps": 200,
        "server_target_latency_ns": 20_500_000,
        "min_duration_ms": 1000,
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
