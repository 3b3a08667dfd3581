"""Read the scored pass's batch timings, which need no trace."""

from spanbench.analysis.trace.intervals import Ints
from spanbench.errors import InputError
from spanbench.store import layout
from spanbench.store.run_folder import Run
from spanbench.store.tables import read_columns


def batch_columns(run: Run, *names: str) -> list[Ints]:
    columns = read_columns(path := run.folder / layout.BATCHES, *names)
    if not len(columns[0]):
        raise InputError(f"{path} is damaged: it is empty")
    return columns


def batch_times_ns(run: Run) -> Ints:
    start_ns, end_ns = batch_columns(run, "start_ns", "end_ns")
    return end_ns - start_ns
