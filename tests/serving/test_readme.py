"""The README's command for "how many users can my LLM server take?", with our server's address."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.serving.mock import mock_server
from tests.serving.servers import llama_server
from tests.support import ROOT, result_in

pytestmark = pytest.mark.slow

USERS = [1, 2, 4, 8, 16, 32]


def ask_how_many_users(cli, address, *more_flags):
    """Return the finished command, and the performance at each number of users."""
    readme = (ROOT / "README.md").read_text()
    (command,) = re.findall(r"^\$ spanbench (sweep http.*concurrency=.*)", readme, re.MULTILINE)
    arguments = shlex.split(command.replace("http://127.0.0.1:8000", address))
    done = cli(*arguments, *more_flags, "--out", "users")
    cells = json.loads(Path("users/sweep.json").read_text())["cells"]
    return done, {
        int(cell["values"]["concurrency"]): result_in(f"users/{cell['folder']}")["performance"]
        for cell in cells
    }


def test_it_finds_the_number_of_slots(cli):
    """A request takes 0.28 s, so one that must wait for a slot misses the bound of 0.5 s."""
    with mock_server(first_token_ms=250, per_token_ms=10, slots=16) as mock:
        done, cells = ask_how_many_users(cli, mock.address, "--duration=0.2", "--output-tokens=4")
    assert done.status == 0, done.out + done.err
    assert {users: cell["valid"] for users, cell in cells.items()} == {n: n <= 16 for n in USERS}
    assert re.search(r"most within the bounds is (concurrency[= ])?16\b", done.out), done.out


@pytest.mark.full
@pytest.mark.alone
def test_it_finds_a_limit_of_llama_server(cli):
    with llama_server() as address:
        brief = "--duration=1", "--input-tokens=8", "--output-tokens=4"
        done, cells = ask_how_many_users(cli, address, *brief)
    assert sorted(cells) == USERS
    assert not any(cell["errors"] for cell in cells.values())
    passed = [
        users
        for users, cell in cells.items()
        if cell["tokens"]["first_token_ns"]["p99"] <= 500e6
        and cell["tokens"]["per_output_token_ns"]["p99"] <= 50e6
    ]
    assert 32 not in passed
    answer = (
        rf"most within the bounds is \D*{max(passed)}\b" if passed else "No load that was tried"
    )
    assert re.search(answer, done.out), done.out
    assert done.status == (0 if passed else 3)
