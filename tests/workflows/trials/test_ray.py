import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import logged, result_in

pytestmark = pytest.mark.full

NAMESPACES = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


def isolating_command():
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("Ray runs only in a network namespace, which needs unshare and ip")
    for command in (NAMESPACES, [*NAMESPACES, "--map-root-user"]):
        tried = subprocess.run([*command, "true"], capture_output=True, text=True, check=False)
        if tried.returncode == 0:
            return command
    pytest.skip(f"Ray runs only in a network namespace, and none can be made: {tried.stderr}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    script = Path(__file__).with_name("ray_scenario.py")
    command = [*isolating_command(), sys.executable, "-P", script]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=540, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for errors in folder.glob("*.err"):
        assert "Traceback" not in errors.read_text(), errors.read_text()
    return folder


@pytest.fixture
def seen(folder):
    return json.loads((folder / "seen.json").read_text())


def cells_of(sweep):
    return {
        c["values"]["length"]: c for c in json.loads((sweep / "sweep.json").read_text())["cells"]
    }


def test_a_sweep_finishes_though_a_node_is_killed(folder, seen):
    cells = cells_of(folder / "killed")
    # Offline can be INVALID on a busy machine, for running faster than it calibrated.
    assert seen["killed"] in (0, 3), (folder / "killed.err").read_text()
    assert sorted(cells) == ["1", "2", "3", "4"]
    assert {cell["status"] for cell in cells.values()} <= {"ok", "invalid"}
    lost = cells[seen["held"]["second"]]
    assert [node.rpartition("/")[2] for node in lost["lost_on"]] == [seen["nodes"]["second"]]
    assert (
        f"length={seen['held']['second']} on {lost['lost_on'][0]}; "
        in (folder / "killed.err").read_text()
    )
    # Ray's own warning about the dead node must not get into the JSON.
    assert len(json.loads((folder / "killed.out").read_text())["rows"]) == 4


def test_run_folders_come_back_and_name_their_node(folder, seen):
    for length, cell in cells_of(folder / "killed").items():
        result = result_in(folder / "killed" / cell["folder"])
        assert result["config"]["inputs"]["value"] == [f"x:{length}:float32"]
        assert result["environment"]["node"] == cell["node"]
        assert cell["node"].endswith(seen["nodes"]["head"])


def test_the_model_its_imports_and_user_conf_reach_nodes_that_cannot_read_them(folder):
    assert not any((folder / "private").iterdir())
    for cell in cells_of(folder / "killed").values():
        assert logged(folder / "killed" / cell["folder"])["effective_min_duration_ms"] == 123


def test_a_driver_can_join_through_the_client_server(folder, seen):
    assert seen["client"] in (0, 3), (folder / "client.err").read_text()
    result = result_in(folder / "client" / cells_of(folder / "client")["5"]["folder"])
    assert result["performance"]["samples"] > 0


def test_a_cell_holds_a_whole_node(seen):
    """Each node has two CPUs, and four cells were waiting."""
    assert seen["at_once"] == 2


def test_a_file_that_was_not_sent_is_explained(folder, seen):
    error = cells_of(folder / "lacking")["1"]["error"]
    assert seen["lacking"] == 1
    assert "weights.bin" in error
    assert "timing.py" in error
    log = error.partition("details are in ")[2].partition(". ")[0]
    assert "FileNotFoundError" in (folder / log).read_text()


def test_a_cell_that_always_loses_its_worker_is_given_up(folder, seen):
    cell = cells_of(folder / "fatal")["1"]
    assert (seen["fatal"], cell["status"], len(cell["lost_on"])) == (1, "failed", 3)


def test_cells_that_no_node_can_run_are_refused(folder, seen):
    assert seen["no_gpu"] == 2
    assert "GPU" in (folder / "no_gpu.err").read_text()
    assert not (folder / "no_gpu").exists()


def test_a_cell_says_that_it_waits_for_a_cpu_that_another_job_holds(seen):
    assert seen["nodes"]["head"] in seen["said_while_waiting"]
    assert "started" not in seen["said_while_waiting"]


def test_a_node_searches_for_the_peak_and_its_probes_come_back(folder, seen):
    cell = cells_of(folder / "shared")["1"]
    assert (seen["shared"], cell["status"], cell["lost_on"]) == (3, "invalid", [])
    assert logged(folder / "shared" / cell["folder"] / "probes/1")["effective_target_qps"] == 400


def test_stopping_the_driver_stops_its_cells(seen):
    assert (seen["stopped"], seen["left_running"]) == (130, 0)


def test_nothing_listens_or_reaches_beyond_loopback(seen):
    assert set(seen["listening"]) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert seen["listening"]
    assert seen["unroutable"] == 0


def test_a_search_runs_its_first_trials_on_the_cluster(folder, seen):
    assert seen["tuned"] == 0, (folder / "tuned.err").read_text()
    tuning = json.loads((folder / "tuned/tuning.json").read_text())
    assert all(each["node"].endswith(seen["nodes"]["head"]) for each in tuning["candidates"])
    assert tuning["finalist"] == "numpy threads=1"
