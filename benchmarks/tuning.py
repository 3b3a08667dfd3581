"""Whether `tune` finds the best candidate quickly, and claims a win only when there is one."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import spanbench
from benchmarks.rounds import Row, TargetRow
from spanbench.tracer.overhead import Ratio

CONTROLS = 20
MOST_FALSE_WINS = 2
NEAR_BEST = 1.05
_SPACE = ("digits-mlp", "--backend", "onnxruntime", "--scenario", "Offline")
_SAME = Path(__file__).with_name("models.py")
_GRID = (
    "quantize=none,int8-dynamic,int8-static",
    "threads=1,2",
    # The search tries no batch above the 328 samples whose accuracy it can check.
    "max_batch_size=1,2,4,8,16,32,64,128,256",
)


def tune_controls() -> list[Row]:
    """tune, candidates that are all the same (A/A)"""
    flags = ["--input", "x:8:float32", "--count", "64", "--duration", "0.05"]
    flags += ["--budget", "1m", "--trace-level", "none"]
    searches = [_tune(f"{_SAME}:same_on_any_threads", *flags) for _ in range(CONTROLS)]
    # A search that confirmed nothing could not have claimed a false win.
    ratios = [each["speedup"]["ratio"] for each in searches if each["speedup"]]
    wins = sum(each["winner"] is not None for each in searches)
    return [
        Row("speed-ups", f"{min(ratios):.3f} to {max(ratios):.3f}"),
        TargetRow(
            "wins claimed",
            f"{wins} of {len(ratios)}",
            target=f"at most {MOST_FALSE_WINS} of {CONTROLS}",
            met=wins <= MOST_FALSE_WINS and len(ratios) == CONTROLS,
        ),
    ]


def tune_against_sweep() -> list[Row]:
    """tune, given a third of the time that a sweep takes over the same space"""
    fixed = (*_SPACE, "--workers", "1", "--calibration-count", "32", "--trace-level", "none")
    with tempfile.TemporaryDirectory() as folder:
        axes = [word for axis in _GRID for word in ("--vary", axis)]
        _, sweep_s = _timed("sweep", *fixed, *axes, "--duration", "1", "--out", f"{folder}/all")
        cells = json.loads(Path(folder, "all/sweep.json").read_text())["cells"]
        best = max(
            (each for each in cells if each["status"] == "ok"),
            key=lambda each: _rate(Path(folder, "all", each["folder"])),
        )["values"]
        budget_s = int(sweep_s / 3)
        printed, tune_s = _timed(
            "tune", *fixed, "--budget", f"{budget_s}s", "--out", f"{folder}/tuned", "--json"
        )
        tuning = json.loads(printed)
        found = {"quantize": "none"} | (tuning["winner"] or tuning["baseline"])["settings"]
        manifests = [_manifest(Path(folder, f"{n}.toml"), v) for n, v in enumerate((best, found))]
        (pair,) = spanbench.compare(
            *manifests, mode="performance", duration=1, rounds=10, out=f"{folder}/pair"
        ).pairs
    ratio = Ratio(pair.ratio, pair.low or 0, pair.high or 0, 10)
    return [
        Row("the sweep", f"{len(cells)} cells in {sweep_s:.0f} s; best {_described(best)}"),
        TargetRow(
            "the search",
            f"{len(tuning['candidates'])} candidates in {tune_s:.0f} s",
            target=f"at most {sweep_s / 3:.0f} s",
            met=tune_s <= sweep_s / 3,
        ),
        TargetRow(
            "its choice, against that best",
            _described(found),
            ratio,
            target=f"at most {NEAR_BEST}, or inside the noise",
            met=pair.ratio <= NEAR_BEST or pair.verdict != "slower",
        ),
    ]


def _rate(folder: Path) -> float:
    return spanbench.load(folder).performance.samples_per_second


def _described(values: dict[str, str]) -> str:
    return f"{values['quantize']}, {values['threads']} threads, batch {values['max_batch_size']}"


def _manifest(path: Path, values: dict[str, str]) -> Path:
    fields = {"base": "digits-mlp", "backend": "onnxruntime", "scenario": "Offline"} | values
    path.write_text("\n".join(f'{key} = "{value}"' for key, value in fields.items()))
    return path


def _tune(*arguments: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(_timed("tune", *arguments, "--out", folder, "--json")[0])


def _timed(*arguments: str) -> tuple[str, float]:
    start_s = time.monotonic()
    command = [sys.executable, "-m", "spanbench", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    # A sweep with an INVALID cell exits with 3.
    if done.returncode not in (0, 3):
        raise RuntimeError(done.stderr)
    return done.stdout, time.monotonic() - start_s
