import json
import shutil
from pathlib import Path

import pytest

from spanbench.analysis.sweep import open_sweep
from spanbench.conf.sweep import build_grid, read_request
from spanbench.errors import InputError
from spanbench.store.sweep import cell_folder, claimed, read_state
from spanbench.workflows.sweep.resume import SourceFiles, new_state, ran_another_model, resume
from tests.support import ROOT
from tests.workflows.sweep.made_up import made_up_sweep


@pytest.fixture
def stored():
    """Of `digits-mlp --backend numpy --duration 0.1 --trace-level none`, with these axes."""
    return Path(shutil.copytree(ROOT / "tests/fixtures/sweep-format-1", "stored"))


def resumed(folder, **flags):
    flags = {"backend": "numpy", "duration": 0.1, "trace_level": "none"} | flags
    grid = build_grid(read_request("digits-mlp", ["dtype=fp32,tf32", "batch=8,16"], flags))
    state = new_state(grid, SourceFiles(grid.cells))
    resume(folder, state, retry=False)
    return [record and record.status for _, record in state.grid()]


def edit(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def test_format_1_still_opens_and_resumes(stored):
    measured, failed = open_sweep(stored).cells
    log = (stored / measured.record.folder / "performance/mlperf_log_summary.txt").read_text()
    assert f"Samples per second: {measured.speed.samples_per_second:g}\n" in log
    assert (failed.status, failed.speed) == ("failed", None)
    assert resumed(stored) == ["ok", None, "failed", None]


def test_a_cell_that_finished_just_before_the_kill_is_kept(stored):
    edit(stored / "sweep.json", lambda state: state["cells"].clear())
    assert resumed(stored) == ["ok", None, None, None]


def test_a_cell_whose_folder_was_deleted_runs_again(stored):
    shutil.rmtree(stored / "cells")
    assert resumed(stored) == [None, None, "failed", None]


def test_other_settings_are_refused(stored):
    with pytest.raises(InputError, match=r"duration.*0\.1.*2.*--out"):
        resumed(stored, duration=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(format_version=2), "2.*upgrade"),
        (lambda state: state.pop("axes"), "axes"),
        (lambda state: state["cells"][0].update(folder="cells/../../x"), "cells.folder"),
    ],
)
def test_a_state_that_cannot_be_trusted_is_refused(stored, change, message):
    edit(stored / "sweep.json", change)
    with pytest.raises(InputError, match=message):
        read_state(stored)


def test_a_folder_with_other_files_is_not_taken_over():
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    for path in ("mine", "mine/notes.txt"):
        with pytest.raises(InputError, match=r"--out.*mine"), claimed(Path(path)):
            pass
    assert [path.name for path in Path("mine").iterdir()] == ["notes.txt"]


def test_values_that_read_alike_have_their_own_folders():
    values = ("a/b", "a b", "A-B", "a-b", "../../a", "é" * 500)
    folders = [cell_folder({"option.x": value}) for value in values]
    assert len({folder.lower() for folder in folders}) == len(values)
    assert all(folder.count("/") == 1 and len(folder) < 200 for folder in folders)


def test_a_hub_model_that_has_changed_is_noticed():
    folder = made_up_sweep(["batch"], {("1",): ("ok", 1, 1), ("2",): ("ok", 1, 1)})
    first, second = read_state(folder).cells
    path = folder / second.folder / "result.json"
    edit(path, lambda result: result["config"]["source"].update(value={"hub": "org/name"}))
    assert not ran_another_model(folder, second, [first])
    edit(path, lambda result: result["environment"].update(model_fingerprint="newer"))
    assert ran_another_model(folder, second, [first])
