"""`--ray`: runs candidates on a cluster that is already running. spanbench never starts one."""

import logging
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from spanbench.conf.declaration import Role
from spanbench.conf.settings import names_with
from spanbench.conf.sweep import WEIGHTS
from spanbench.conf.vary import describe_values
from spanbench.errors import InputError, RunError, one_line
from spanbench.models.local_files import absolute_path, files_at, is_local, local_files
from spanbench.store.atomic import replacing
from spanbench.store.cache import file_sha256
from spanbench.store.packing import pack, unpack
from spanbench.workflows.trials.machines import Candidate, CandidateListener, CandidateOutcome
from spanbench.workflows.trials.ray_nodes import (
    Node,
    Reservation,
    free_reservation,
    possible_reservations,
    shared_hosts,
    usable_nodes,
)
from spanbench.workflows.trials.ray_worker import MAX_SENT_BYTES, RayTask, run_task

MAX_ATTEMPTS = 3
_POLL_S = 1.0
_CONNECT_S = 10
_START_S = 10
"""A run that has not started by then is reported, and moves if another node is free."""
_WAIT_FOR_NODES_S = 120
_SUSPECT_S = 60
"""A node that lost or held up a run is avoided this long. Ray lists a dead node for a while."""
_PRIVACY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Without this, Ray replaces 127.0.0.1 with the interface that has a route to a public DNS
    # server. The driver listens where its node does in either case.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextmanager
def connected(
    address: str, candidates: Sequence[Candidate], listener: CandidateListener
) -> Iterator["RayCluster"]:
    """Join the cluster at `address`, and check that it can run all the candidates."""
    check_address(address)
    os.environ.update(_PRIVACY_VARIABLES)
    import ray

    # Ray prints its warnings on stdout, where they would mix with the results.
    with redirect_stdout(sys.stderr):
        _join(ray, address, listener)
        try:
            yield RayCluster(ray, candidates, listener)
        except (ray.exceptions.RayError, ConnectionError) as error:
            raise RunError(f"the Ray cluster failed: {one_line(error)}") from None
        finally:
            ray.shutdown()


def _join(ray: Any, address: str, listener: CandidateListener) -> None:
    on_stop = signal.getsignal(signal.SIGTERM)
    for attempts_left in reversed(range(MAX_ATTEMPTS)):
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            break
        except Exception as error:
            cause = error.__cause__ or error
            # For ray://, the head forks a server for each client, and gRPC can crash in the fork.
            if not (attempts_left and isinstance(cause, ConnectionAbortedError)):
                raise InputError(
                    f"--ray: cannot join the cluster at {address}: {one_line(cause)}; "
                    "run this command on one of its nodes, or give its ray://HOST:PORT address"
                ) from None
            listener.note(f"Ray's client server at {address} did not start; trying again")
            ray.shutdown()
    # Ray installs a handler of its own, which would exit without printing the summary.
    signal.signal(signal.SIGTERM, on_stop)


def check_address(address: str) -> None:
    """Refuse an address at which no cluster is running.

    Ray itself would start a cluster for `local`, and would retry a closed port for many minutes.
    """
    if address == "auto":
        return
    parts = re.fullmatch(r"(?:ray://)?\[?([\w.:-]+?)\]?:([0-9]{1,5})", address)
    if not parts or int(parts[2]) > 65535:
        raise InputError(
            f"--ray: write '{address}' as HOST:PORT, ray://HOST:PORT or auto, "
            "for a cluster that is running"
        )
    try:
        socket.create_connection((parts[1], int(parts[2])), _CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"--ray: nothing answers at {address} ({getattr(error, 'strerror', None) or error}); "
            "start the cluster, and give the address that `ray start --head` prints"
        ) from None


@dataclass
class _PendingCandidate:
    candidate: Candidate
    lost_on: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Attempt:
    """A candidate that has been sent to a node. `ready` and `result` are Ray references."""

    pending: _PendingCandidate
    reservation: Reservation
    actor: Any
    ready: Any
    result: Any
    sent_at_s: float = field(default_factory=time.monotonic)
    has_started: bool = False


def _worker_class() -> type:
    """Return the class of the actor that holds a reservation and runs one candidate in it.

    Unlike a task, an actor can show that Ray has given it its resources. The class is local so
    that Ray sends its code, and a node without spanbench fails in `run` with a clear error.
    """

    class Worker:
        def ready(self) -> None:
            pass

        def run(self, function: Callable[[Any], Any], task: Any) -> Any:
            return function(task)

    return Worker


class RayCluster:
    """Runs each candidate in a Ray actor of its own, and tries it again if that is lost."""

    def __init__(
        self, ray: Any, candidates: Sequence[Candidate], listener: CandidateListener
    ) -> None:
        self._ray, self._listener = ray, listener
        # Ray's own restarts are off, so that we choose the node for each attempt.
        self._worker = ray.remote(max_restarts=0)(_worker_class())
        self._sent: dict[object, tuple[dict[str, str], list[Any]]] = {}
        self._suspect_until_s: dict[str, float] = {}
        nodes = usable_nodes(ray.nodes())
        for candidate in candidates:
            if not any(possible_reservations(node, candidate.settings) for node in nodes):
                needs = "a GPU" if candidate.settings.device.startswith("cuda") else "a CPU"
                raise InputError(f"--ray: no node of the cluster has {needs} for these settings")
        for host in shared_hosts(nodes):
            listener.note(
                f"several Ray nodes are on {host}, so their timings can disturb each other"
            )

    def capacity(self, candidate: Candidate) -> int:
        nodes = usable_nodes(self._ray.nodes())
        return max(1, sum(len(possible_reservations(node, candidate.settings)) for node in nodes))

    def run(
        self, candidates: Sequence[Candidate], parent: Path
    ) -> Iterator[tuple[Candidate, CandidateOutcome]]:
        waiting = [_PendingCandidate(candidate) for candidate in candidates]
        attempts: list[_Attempt] = []
        busy_at_s = time.monotonic()
        while waiting or attempts:
            self._send_what_fits(waiting, attempts)
            self._move_held_up(attempts)
            finished = self._wait(attempts)
            if any(attempt.has_started for attempt in attempts):
                busy_at_s = time.monotonic()
            for attempt in finished:
                attempts.remove(attempt)
                pending, node = attempt.pending, attempt.reservation.node
                outcome = self._collect(attempt.result, pending, node, parent)
                self._ray.kill(attempt.actor)
                if outcome:
                    outcome.node, outcome.lost_on = node.name, pending.lost_on
                    yield pending.candidate, outcome
                    busy_at_s = time.monotonic()
                else:
                    waiting.insert(0, pending)
            if time.monotonic() - busy_at_s > _WAIT_FOR_NODES_S:
                raise RunError(_nothing_can_start(attempts))

    def _trusted_nodes(self) -> list[Node]:
        alive, now_s = usable_nodes(self._ray.nodes()), time.monotonic()
        return [node for node in alive if self._suspect_until_s.get(node.id, 0) < now_s]

    def _send_what_fits(self, waiting: list[_PendingCandidate], attempts: list[_Attempt]) -> None:
        nodes = self._trusted_nodes()
        if not nodes and not attempts:
            nodes = usable_nodes(self._ray.nodes())
        for pending in list(waiting):
            taken = [attempt.reservation for attempt in attempts]
            if reservation := free_reservation(nodes, pending.candidate.settings, taken):
                waiting.remove(pending)
                attempts.append(self._send(pending, reservation))
        if not attempts:
            self._listener.note(f"no Ray node is left; waiting {_WAIT_FOR_NODES_S} s for one")

    def _move_held_up(self, attempts: list[_Attempt]) -> None:
        """Report each attempt that Ray has not started in time, and move it to a free node."""
        for number, attempt in enumerate(attempts):
            if attempt.has_started or time.monotonic() - attempt.sent_at_s < _START_S:
                continue
            node = attempt.reservation.node
            self._listener.note(f"waiting for {_describe_need(attempt.reservation)}")
            self._suspect_until_s[node.id] = time.monotonic() + _SUSPECT_S
            taken, settings = [a.reservation for a in attempts], attempt.pending.candidate.settings
            if elsewhere := free_reservation(self._trusted_nodes(), settings, taken):
                self._ray.kill(attempt.actor)
                attempts[number] = self._send(attempt.pending, elsewhere)

    def _wait(self, attempts: Sequence[_Attempt]) -> list[_Attempt]:
        """Wait a moment for an attempt to start or end, and return those that have ended."""
        awaited = {each.result if each.has_started else each.ready: each for each in attempts}
        if not awaited:
            time.sleep(_POLL_S)
            return []
        done, _ = self._ray.wait(list(awaited), timeout=_POLL_S)
        finished = []
        for reference in done:
            if (attempt := awaited[reference]).has_started:
                finished.append(attempt)
                continue
            try:
                self._ray.get(reference)
            except self._ray.exceptions.RayError:
                # The result holds the same error.
                finished.append(attempt)
            else:
                attempt.has_started, node = True, attempt.reservation.node
                self._suspect_until_s.pop(node.id, None)
                self._listener.cell_started(attempt.pending.candidate.values, node.name)
        return finished

    def _send(self, pending: _PendingCandidate, reservation: Reservation) -> _Attempt:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        task = self._task_for(pending.candidate, reservation)
        actor = self._worker.options(
            num_cpus=reservation.cpus,
            num_gpus=reservation.gpus,
            scheduling_strategy=NodeAffinitySchedulingStrategy(reservation.node.id, soft=False),
        ).remote()
        ready = actor.ready.remote()
        return _Attempt(pending, reservation, actor, ready, actor.run.remote(run_task, task))

    def _task_for(self, candidate: Candidate, reservation: Reservation) -> RayTask:
        given = candidate.settings.given()
        for name in given.keys() & {*names_with(Role.INPUT_PATH), "model"}:
            if name != "model" or is_local(given[name]):
                given[name] = str(absolute_path(given[name]))
        # A name that is not a path here is looked up on the node's PATH.
        if (python := candidate.settings.python) and python.exists():
            given["python"] = str(absolute_path(python))
        if weights := candidate.settings.options.get(WEIGHTS):
            given["options"] = given["options"] | {WEIGHTS: str(absolute_path(weights))}
        if not reservation.whole_node:
            given.setdefault("threads", max(1, int(reservation.cpus) // candidate.settings.workers))
        files, packed = self._files_for(candidate)
        return RayTask(
            candidate.folder,
            given,
            files,
            packed,
            reservation.node.name,
            version("spanbench"),
            limit_s=candidate.limit_s,
        )

    def _files_for(self, candidate: Candidate) -> tuple[dict[str, str], list[Any]]:
        """Return the `files` and `packed` of a `RayTask`. Each set of files is packed once."""
        settings = candidate.settings
        model, *paths = key = settings.model, settings.user_conf, settings.options.get(WEIGHTS)
        if key not in self._sent:
            files = sorted({*local_files(model)}.union(*(files_at(p) for p in paths if p)))
            fits = sum(file.stat().st_size for file in files) <= MAX_SENT_BYTES
            self._sent[key] = (
                {str(file): file_sha256(file) for file in files},
                [self._ray.put(pack(Path("/"), files))] if files and fits else [],
            )
        return self._sent[key]

    def _collect(
        self, reference: Any, pending: _PendingCandidate, node: Node, parent: Path
    ) -> CandidateOutcome | None:
        """Return a finished task's outcome, or None if it was lost and should be tried again."""
        errors, values = self._ray.exceptions, pending.candidate.values
        try:
            returned: tuple[CandidateOutcome, bytes | None] = self._ray.get(reference)
        except errors.OutOfMemoryError:
            cause = f"Ray stopped it because {node.name} was out of memory"
            return CandidateOutcome("out_of_memory", cause)
        except errors.RayTaskError as error:
            raise RunError(
                f"{node.name} cannot start a run: {one_line(error.cause)}; "
                "every node needs this version of spanbench, with the model's extras"
            ) from None
        except errors.RayError as error:
            self._suspect_until_s[node.id] = time.monotonic() + _SUSPECT_S
            if isinstance(error, errors.ActorUnschedulableError):
                return None
            pending.lost_on.append(node.name)
            if len(pending.lost_on) == MAX_ATTEMPTS:
                cause = f"its worker was lost {MAX_ATTEMPTS} times, last with {one_line(error)}"
                return CandidateOutcome("failed", cause)
            self._listener.note(f"lost {describe_values(values)} on {node.name}; trying it again")
            return None
        outcome, packed = returned
        folder = parent / pending.candidate.folder
        if outcome.error:
            outcome.error = outcome.error.replace(pending.candidate.folder, str(folder))
        if packed:
            _receive(packed, folder)
        return outcome


def _describe_need(reservation: Reservation) -> str:
    node = reservation.node
    gpus = f" and {reservation.gpus} of its {node.gpus} GPUs" if reservation.gpus else ""
    return (
        f"{node.name}, where a run needs {reservation.cpus:g} of its {node.cpus} CPUs{gpus} to "
        "itself; another Ray job probably holds some, which `ray status` shows"
    )


def _nothing_can_start(attempts: Sequence[_Attempt]) -> str:
    if not attempts:
        return "no Ray node is left that can do the remaining runs"
    return (
        f"no run could start in {_WAIT_FOR_NODES_S} s of waiting for "
        f"{_describe_need(attempts[0].reservation)}. When the node is free, "
        "run the same command again to resume"
    )


def _receive(packed: bytes, folder: Path) -> None:
    try:
        folder.parent.mkdir(exist_ok=True)
        with replacing(folder) as partial:
            unpack(packed, partial)
    except OSError as error:
        raise RunError(f"cannot write {folder}: {error.strerror}") from None
