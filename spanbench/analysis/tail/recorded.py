"""Read what the scored pass recorded about each batch and query. None of it needs a trace."""

import zipfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from spanbench.analysis.statistics.scored_pass import batch_columns
from spanbench.analysis.trace.intervals import Floats, Ints
from spanbench.conf.choices import Scenario
from spanbench.errors import InputError
from spanbench.store import layout
from spanbench.store.detail_log import read_detail_log
from spanbench.store.latencies import arrivals_ns
from spanbench.store.result import is_served, setting
from spanbench.store.run_folder import Run
from spanbench.store.tables import read_columns, read_table

_SCHEDULE_TOLERANCE, _SCHEDULE_TOLERANCE_NS = 0.1, 50_000
_TOKENS = ("input_tokens", "output_tokens")


@dataclass(frozen=True)
class Counters:
    """Readings of running totals. A worker's first comes before its first batch."""

    end_ns: Ints
    """The end of the batch after which each reading was taken."""
    worker: Ints
    totals: dict[str, Ints]
    """The counters that this kernel has, by their `layout.COUNTER_NAMES`."""
    collections_ns: Ints
    """A row with the start and the end of each garbage collection."""
    fault_ns: float
    """The CPU time of one page fault on that machine."""


@dataclass(frozen=True)
class Recorded:
    """A scored pass. Its batches are in order of their start, which is 0 for the first."""

    scenario: Scenario
    issued_ns: Ints
    start_ns: Ints
    end_ns: Ints
    size: Ints
    worker: Ints
    due_ns: Ints | None = None
    """If queries are queued, when each one's latency began, in the order of the batches."""
    samples: Ints | None = None
    """The samples that were answered, in the order of the batches."""
    sample_values: Ints | None = None
    """The number of input values in each of `samples`, before any padding."""
    dataset_indices: Ints | None = None
    """The data set's index of each of the numbers in `samples`, if it is known."""
    lengths: dict[str, Floats] = field(default_factory=dict)
    """For each measure of length, such as output tokens, the greatest in each batch."""
    counters: Counters | None = None
    batch_delay_ns: int = 0
    is_served: bool = False
    on_accelerator: bool = False

    @property
    def duration_ns(self) -> Floats:
        return (self.end_ns - self.start_ns).astype(np.float64)

    @property
    def batch_of_sample(self) -> Ints:
        return np.repeat(np.arange(len(self.size)), self.size)

    def greatest(self, by_sample: Ints | Floats) -> Floats:
        """Return the greatest value among each batch's samples."""
        return np.maximum.reduceat(by_sample, np.cumsum(self.size) - self.size).astype(np.float64)


def read_recorded(run: Run) -> Recorded:
    names = ("issued_ns", "start_ns", "end_ns", "size", "worker")
    issued_ns, start_ns, end_ns, size, worker = batch_columns(run, *names)
    if (size < 1).any() or (end_ns < start_ns).any() or (np.diff(start_ns) < 0).any():
        raise InputError(f"{run.folder / layout.BATCHES} is damaged: its rows are out of order")
    origin_ns = int(start_ns[0])
    found = Recorded(
        Scenario(setting(run, "scenario")),
        issued_ns - origin_ns,
        start_ns - origin_ns,
        end_ns - origin_ns,
        size,
        worker,
        batch_delay_ns=round((setting(run, "max_batch_delay_ms") or 0) * 1e6),
        is_served=is_served(run),
        on_accelerator=not str(setting(run, "device") or "cpu").startswith("cpu"),
    )
    if (path := run.folder / layout.COUNTERS).is_file():
        found = _with_counters(found, path)
    failed_ns = np.zeros(0, np.int64)
    if (path := run.folder / layout.REQUESTS).is_file():
        found, failed_ns = _with_requests(found, path, origin_ns)
    if not found.scenario.is_queued:
        return found
    due_ns = found.issued_ns
    if (size > 1).any() and (run.folder / layout.ARRIVALS).is_file():
        due_ns = arrivals_ns(run.folder, int(size.sum())) - origin_ns
    elif (size > 1).any():
        # An older run has the issue time of only each batch's oldest query.
        due_ns = np.repeat(found.issued_ns, size)
    if found.scenario is Scenario.SERVER:
        due_ns = as_scheduled(run, due_ns, np.repeat(found.end_ns, size), failed_ns)
    return replace(found, due_ns=due_ns)


def _with_counters(found: Recorded, path: Path) -> Recorded:
    try:
        with np.load(path) as file:
            arrays = {name: file[name].astype(np.int64) for name in file.files}
        totals = {name: arrays[name] for name in layout.COUNTER_NAMES if name in arrays}
        counters = Counters(
            arrays["end_ns"],
            arrays["worker"],
            totals,
            arrays["collections_ns"].reshape(-1, 2),
            float(arrays["fault_ns"]),
        )
        samples = arrays["samples"]
        sizes = arrays["sample_sizes"][samples]
        lengths = {len(each) for each in (counters.end_ns, counters.worker, *totals.values())}
        is_whole = len(samples) == found.size.sum() and len(lengths) == 1 and "cpu_ns" in totals
    except (OSError, EOFError, ValueError, TypeError, LookupError, zipfile.BadZipFile):
        is_whole = False
    if not is_whole:
        raise InputError(f"{path} is damaged; delete it to see the tail without its counters")
    return replace(
        found,
        counters=counters,
        samples=samples,
        sample_values=sizes,
        dataset_indices=arrays.get("dataset_indices"),
        lengths={"input_values": found.greatest(sizes)},
    )


def _with_requests(found: Recorded, path: Path, origin_ns: int) -> tuple[Recorded, Ints]:
    """Add token counts and a served model's samples. Also return the failures' issue times."""
    issued_ns, sent_ns, sample, *tokens = read_columns(
        path, "issued_ns", "sent_ns", "sample", *_TOKENS
    )
    succeeded = read_table(path, ["error"])["error"].is_null().to_numpy(zero_copy_only=False)
    batch = np.searchsorted(found.start_ns, sent_ns[succeeded] - origin_ns, side="right") - 1
    lengths = dict(found.lengths)
    for name, counts in zip(_TOKENS, tokens, strict=True):
        lengths[name] = np.zeros(len(found.size))
        np.fmax.at(lengths[name], batch, counts[succeeded])
    found = replace(found, lengths=lengths)
    if found.is_served and (found.size == 1).all() and len(batch) == len(found.size):
        samples = sample[succeeded][np.argsort(batch, kind="stable")]
        indices, numbers = np.unique(samples, return_inverse=True)
        found = replace(found, samples=numbers, dataset_indices=indices)
    return found, issued_ns[~succeeded] - origin_ns


def as_scheduled(run: Run, issued_ns: Ints, end_ns: Ints, failed_ns: Ints) -> Ints:
    """Return when each query was due, which is where LoadGen's own latency starts.

    A stall that holds the interpreter lock also holds up the hand-over of the queries behind it,
    so their issue times hide their wait. The schedule is used only if it gives LoadGen's mean.
    """
    with suppress(InputError, KeyError, TypeError, ValueError):
        log = read_detail_log(run.folder / layout.PERFORMANCE / layout.DETAIL_LOG).values
        every_ns = np.concatenate([issued_ns, failed_ns])
        due_ns = np.empty_like(every_ns)
        due_ns[np.argsort(every_ns, kind="stable")] = schedule_ns(
            log["effective_schedule_rng_seed"], log["effective_target_qps"], len(every_ns)
        )
        due_ns = (due_ns + (every_ns - due_ns).min())[: len(issued_ns)]
        logged_ns = run.performance.latency_ns["mean"] if run.performance else 0
        tolerance_ns = _SCHEDULE_TOLERANCE * logged_ns + _SCHEDULE_TOLERANCE_NS
        if abs((end_ns - due_ns).mean() - logged_ns) <= tolerance_ns:
            return np.asarray(due_ns, np.int64)
    return issued_ns


def schedule_ns(seed: int, qps: float, count: int) -> Ints:
    """Return LoadGen's arrival times, which come from C++'s `exponential_distribution`."""
    # NumPy's legacy generator is seeded as `std::mt19937` is, and C++ uses two words for a double.
    words = np.random.RandomState(seed % 2**32).randint(2**32, size=(count, 2), dtype=np.uint32)
    uniform = (words[:, 0] + words[:, 1] * 2.0**32) / 2.0**64
    gaps_ns = (-np.log1p(-uniform) / qps * 1e9).astype(np.int64)
    due_ns: Ints = np.cumsum(gaps_ns) - gaps_ns
    return due_ns
