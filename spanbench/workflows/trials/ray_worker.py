"""Runs one candidate on a Ray node. Files travel to and from the driver as bytes."""

import math
import os
import tempfile
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from spanbench.conf.settings import check_settings
from spanbench.conf.sweep import WEIGHTS
from spanbench.errors import InputError
from spanbench.models.local_files import is_local
from spanbench.report.terminal.progress import ProgressDisplay
from spanbench.store.cache import cached_folder, file_sha256, fingerprint
from spanbench.store.packing import pack_folder, unpack
from spanbench.store.result import Result
from spanbench.store.run_folder import load, write_result
from spanbench.workflows.trials.machines import CandidateOutcome, run_to_outcome

MAX_SENT_BYTES = 2_000_000_000


@dataclass(frozen=True)
class RayTask:
    folder: str
    """The candidate's relative folder, by which its error messages name its logs."""
    given: dict[str, Any]
    """The settings, with the driver's absolute paths."""
    files: dict[str, str]
    """The sha256 of each of the model's files and of user.conf, by its path on the driver."""
    packed: list[Any]
    """A Ray reference to those files' bytes. The list is empty if they are too large to send.

    Ray does not resolve a reference inside a list, so only a node that asks gets a copy.
    """
    node: str
    spanbench_version: str
    working_directory: str = field(default_factory=os.getcwd)
    """The driver's working folder, from which a model's own relative paths are counted."""
    limit_s: float = math.inf


def run_task(task: RayTask) -> tuple[CandidateOutcome, bytes | None]:
    """Return the outcome, and the packed run folder if the run got far enough to have one."""
    import ray

    return run_on_node(task, ray.get)


def run_on_node(
    task: RayTask, fetch: Callable[[Any], bytes]
) -> tuple[CandidateOutcome, bytes | None]:
    try:
        if (installed := version("spanbench")) != task.spanbench_version:
            raise InputError(
                f"{task.node} has spanbench {installed}; install {task.spanbench_version} there"
            )
        root = _receive_files(task, fetch)
    except InputError as problem:
        return CandidateOutcome("failed", str(problem)), None
    given = _with_paths_under(root, task.given) if root else task.given
    with tempfile.TemporaryDirectory(prefix="spanbench-") as scratch:
        folder = Path(scratch) / task.folder
        with chdir(_working_folder(task, root, Path(scratch))):
            outcome = run_to_outcome(
                check_settings(**given), folder, ProgressDisplay(quiet=True), task.limit_s
            )
        if outcome.error:
            # The driver puts its own folder in front of the logs' paths.
            outcome.error = outcome.error.replace(f"{scratch}/", "")
        if outcome.status == "failed":
            outcome.error = f"{outcome.error}{_missing_files_hint(task, was_sent=root is not None)}"
        if not folder.is_dir():
            return outcome, None
        result = Result.model_validate(load(folder).model_dump())
        result.environment.node = task.node
        write_result(folder, result)
        return outcome, pack_folder(folder)


def _receive_files(task: RayTask, fetch: Callable[[Any], bytes]) -> Path | None:
    """Unpack the model's files, and return the folder that stands for the driver's `/`.

    Return None if this node already has the same files at the same paths.
    """
    lacking = [
        path
        for path, sha256 in task.files.items()
        if not Path(path).is_file() or file_sha256(Path(path)) != sha256
    ]
    if not lacking:
        return None
    if not task.packed:
        raise InputError(
            f"the model's files are over the {MAX_SENT_BYTES / 1e9:g} GB that can be sent, and "
            f"{task.node} has no copy of {lacking[0]}; put them at the same path on every node"
        )
    return cached_folder(
        "sent", fingerprint(task.files), lambda folder: unpack(fetch(task.packed[0]), folder)
    )


def _working_folder(task: RayTask, root: Path | None, scratch: Path) -> Path:
    """Return the folder that stands for the driver's working folder on this node.

    A node that had to be sent the model does not share the driver's files. A folder of the same
    name there could hold other files, so a relative path finds only what was sent.
    """
    if root is None and Path(task.working_directory).is_dir():
        return Path(task.working_directory)
    folder = Path(f"{root or scratch}{task.working_directory}")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _with_paths_under(root: Path, given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with their paths changed to those of the files under `root`."""
    moved: dict[str, Any] = {}
    if is_local(given["model"]):
        moved["model"] = f"{root}{given['model']}"
    if "user_conf" in given:
        moved["user_conf"] = f"{root}{given['user_conf']}"
    if WEIGHTS in (options := given.get("options", {})):
        moved["options"] = options | {WEIGHTS: f"{root}{options[WEIGHTS]}"}
    return given | moved


def _missing_files_hint(task: RayTask, was_sent: bool) -> str:
    """Return a sentence on which files the node lacks, since that may be why the run failed."""
    if (data_dir := task.given.get("data_dir")) and not Path(data_dir).is_dir():
        return f". Data is not sent to Ray nodes: put {data_dir} on every node"
    if (python := Path(task.given.get("python", ""))).is_absolute() and not python.exists():
        return f". Environments are not sent to Ray nodes: install {python} on every node"
    if not was_sent:
        if Path(task.working_directory).is_dir():
            return ""
        return (
            f". {task.node} has no folder {task.working_directory}; if the model opens a file by "
            "a relative path, put that folder on every node"
        )
    names = [Path(path).name for path in task.files]
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    return (
        f". The node was sent {listed}; if the model reads other files, or its manifest has "
        "absolute paths, put the model's folder and those files at the same paths on every node"
    )
