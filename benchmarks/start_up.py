"""How long `spanbench --help` takes."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from time import perf_counter

from benchmarks.rounds import Rounds, Row

ROUNDS = 21
NUMPY, CONTROL, HELP = "import numpy", "import numpy again (A/A)", "spanbench --help"


def start_up() -> list[Row]:
    """Start-up, as a whole process"""
    numpy = [sys.executable, "-c", NUMPY]
    commands = {
        NUMPY: numpy,
        CONTROL: numpy,
        HELP: [Path(sys.executable).with_name("spanbench"), "--help"],
    }
    rounds = Rounds({name: partial(_seconds, each) for name, each in commands.items()}, ROUNDS)
    return rounds.rows(NUMPY, lambda s: f"{s * 1000:.0f} ms", [HELP], at_most=5)


def _seconds(command: list[str]) -> float:
    start_s = perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return perf_counter() - start_s
