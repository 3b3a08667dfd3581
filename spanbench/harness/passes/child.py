"""The entry point of every child process.

Its arguments are the job's class, the path of the job's JSON, and three file descriptors.
"""

import faulthandler
import fcntl
import json
import os
import select
import signal
import sys
from pathlib import Path
from pkgutil import resolve_name

from spanbench.harness.protocol import jobs
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.events import DUMP_STACKS_SIGNAL
from spanbench.harness.protocol.preparation import PrepareJob
from spanbench.harness.protocol.progress import ProgressCounters
from spanbench.harness.protocol.roof import RoofJob
from spanbench.harness.protocol.wire import decode

TASKS = {
    PrepareJob: "preparation:prepare",
    jobs.TimedJob: "timed:timed_pass",
    jobs.AccuracyJob: "accuracy:accuracy_pass",
    jobs.ProfileJob: "profile:profile_pass",
    jobs.BackwardJob: "profile:backward_pass",
    jobs.AnswersJob: "answer_check:compare_answers",
    jobs.RepeatJob: "cache_check:time_repeats",
    jobs.CuptiJob: "cupti_check:check_cupti",
    RoofJob: "roof:measure_roof",
}
"""The function of this package that does each job. A child imports only the one that it needs."""


def _die_with_parent(parent_pipe: int) -> None:
    """Have the kernel kill this process group when the parent's end of the pipe closes.

    Unlike a watching thread, this works while a hung model holds the interpreter lock.
    """
    fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([parent_pipe], [], [], 0)[0]:
        os._exit(1)


def main() -> None:
    job_class, job_path = sys.argv[1:3]
    events, shared_memory, parent_pipe = map(int, sys.argv[3:])
    # A model's file that parses its own arguments must not see ours.
    del sys.argv[1:]
    for descriptor in (events, shared_memory, parent_pipe):
        os.set_inheritable(descriptor, False)
    _die_with_parent(parent_pipe)
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS_SIGNAL, chain=True)
    connection = SupervisorConnection(events, ProgressCounters(shared_memory))
    try:
        job = decode(resolve_name(job_class), json.loads(Path(job_path).read_bytes()))
        task = resolve_name(f"{__package__}.{TASKS[type(job)]}")
        connection.finish(task(job, connection))
    except BaseException as error:
        connection.fail(error)


if __name__ == "__main__":
    main()
