"""Sweeps on a real two-node Ray cluster. `test_ray.py` runs this in namespaces of its own.

The network namespace has only loopback. The process namespace ends every Ray process with this
one. The driver alone has a mount with the model in it, so no node can read that.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

HERE = Path.cwd()
TUNED = Path(__file__).parents[1] / "tune/models.py"
PEAK = ("--scenario", "Server", "--max-latency-ms", "1", "--qps", "400")
"""The model takes 2 ms, so this search ends after one probe."""
MODEL = """
import os, time
from pathlib import Path
from helpers.timing import PAUSE_S

def make():
    def model(x):
        if (hold := Path(os.environ["HOLD"])).exists():
            (hold.parent / f"held-{x.shape[1]}").write_text(os.environ.get("NODE", "head"))
            while hold.exists():
                time.sleep(0.05)
        time.sleep(PAUSE_S)
        return x
    return model

def kills_its_worker():
    os.kill(os.getppid(), 9)
    time.sleep(60)

def reads_a_file():
    (Path(__file__).parent / "weights.bin").read_bytes()
"""
OTHER_JOB = """
import sys, ray
from pathlib import Path

@ray.remote(num_cpus=1)
class Holder:
    def ready(self):
        pass

ray.init("auto")
holder = Holder.remote()
ray.get(holder.ready.remote())
Path("cpu-taken").touch()
sys.stdin.read()
"""
PRIVATE_FILES = {
    "model.py": MODEL,
    "helpers/timing.py": "PAUSE_S = 0.002",
    "user.conf": "*.*.min_duration = 123",
    "weights.bin": "",
}


def keep_ray_private():
    if [name for _, name in socket.if_nameindex()] != ["lo"] or os.getpid() != 1:
        sys.exit("Ray is only started in namespaces with nothing but loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ.update(
        HOME=str(HERE),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="off",
        # Ray stops tasks when the whole machine is short of memory, whoever is using it.
        RAY_memory_monitor_refresh_ms="0",
        HOLD=str(HERE / "hold"),
    )
    (HERE / "ray_bootstrap_config.yaml").write_text("{}")
    # A socket's path must be short, and nothing of Ray's should outlive the test.
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
    os.environ["RAY_TMPDIR"] = "/dev/shm"


def start_sweep(address, name, model, *flags):
    for file, text in PRIVATE_FILES.items():
        (path := Path("staged") / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    Path("private").mkdir(exist_ok=True)
    command = [Path(sys.executable).with_name("spanbench"), "sweep", f"private/model.py:{model}"]
    command += ["--input", "x:1:float32", "--scenario", "Offline", "--trace-level", "none"]
    command += ["--user-conf", "private/user.conf", "--ray", address, "--out", name, *flags]
    with_mount = ["unshare", "--mount", "sh", "-c", 'mount --bind staged private && exec "$@"', "-"]
    with Path(f"{name}.out").open("w") as out, Path(f"{name}.err").open("w") as err:
        return subprocess.Popen([*with_mount, *command], stdout=out, stderr=err)


def wait_for(condition, driver):
    while not condition():
        if driver.poll() is not None:
            sys.exit(f"the sweep ended early: {[p.read_text() for p in HERE.glob('*.err')]}")
        time.sleep(0.1)


def held():
    return {path.read_text(): path.name.removeprefix("held-") for path in HERE.glob("held-*")}


def kill_node(node):
    """As a power cut would: all of its processes at once, with no farewell."""
    roots = [
        psutil.Process(info.process.pid) for each in node.all_processes.values() for info in each
    ]
    for process in [*roots, *(child for root in roots for child in root.children(recursive=True))]:
        if process.is_running():
            process.kill()


def main():
    keep_ray_private()
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    head = cluster.add_node(num_cpus=2, include_dashboard=False, ray_client_server_port=10001)
    os.environ["NODE"] = "second"
    second = cluster.add_node(num_cpus=2, num_gpus=0)
    seen = {"nodes": {"head": head.node_id[:8], "second": second.node_id[:8]}}

    Path("hold").touch()
    driver = start_sweep(cluster.address, "killed", "make", "--vary", "length=1,2,3,4", "--json")
    wait_for(lambda: held().keys() == {"head", "second"}, driver)
    time.sleep(2)
    seen["held"], seen["at_once"] = held(), len(list(HERE.glob("held-*")))
    listening = [each for each in psutil.net_connections() if each.status == "LISTEN"]
    seen["listening"] = sorted({each.laddr.ip for each in listening})
    kill_node(second)
    Path("hold").unlink()
    seen["killed"] = driver.wait()

    client = "ray://127.0.0.1:10001"
    seen["client"] = start_sweep(client, "client", "make", "--vary", "length=5").wait()
    seen["lacking"] = start_sweep("auto", "lacking", "reads_a_file", "--vary", "length=1").wait()
    seen["fatal"] = start_sweep("auto", "fatal", "kills_its_worker", "--vary", "length=1").wait()
    seen["no_gpu"] = start_sweep("auto", "no_gpu", "make", "--vary", "device=cpu,cuda").wait()

    tune = [Path(sys.executable).with_name("spanbench"), "tune", f"{TUNED}:quick_on_one_thread"]
    tune += [
        "--input",
        "x:1:float32",
        "--duration",
        "0.1",
        "--budget",
        "40s",
        "--trace-level",
        "none",
    ]
    with Path("tuned.err").open("w") as err:
        seen["tuned"] = subprocess.call([*tune, "--ray", "auto", "--out", "tuned"], stderr=err)

    other_job = subprocess.Popen([sys.executable, "-c", OTHER_JOB], stdin=subprocess.PIPE)
    wait_for(Path("cpu-taken").exists, other_job)
    driver = start_sweep("auto", "shared", "make", "--vary", "length=1", "--find-peak", *PEAK)
    wait_for(lambda: "2 CPUs" in Path("shared.err").read_text(), driver)
    seen["said_while_waiting"] = Path("shared.err").read_text()
    other_job.communicate()
    seen["shared"] = driver.wait()

    Path("hold").touch()
    driver = start_sweep(cluster.address, "stopped", "make", "--vary", "length=9")
    wait_for(Path("held-9").exists, driver)
    driver.send_signal(signal.SIGTERM)
    seen["stopped"] = driver.wait()
    deadline_s = time.monotonic() + 60
    while (left := timed_children()) and time.monotonic() < deadline_s:
        time.sleep(0.2)
    seen["left_running"] = left

    # Any attempt to reach an address beyond loopback fails here for want of a route, and counts.
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    seen["unroutable"] = int(counts[names.index("OutNoRoutes")])
    Path("seen.json").write_text(json.dumps(seen))
    os._exit(0)


def timed_children():
    commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    return sum("spanbench.harness.passes.child" in command for command in commands)


if __name__ == "__main__":
    main()
