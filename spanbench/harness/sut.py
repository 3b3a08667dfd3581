"""The system under test: how each scenario's queries reach the executors."""

import threading
from collections.abc import Callable
from queue import Empty, Queue, SimpleQueue
from time import perf_counter_ns

from spanbench.conf.choices import Scenario
from spanbench.harness.batching import split_query
from spanbench.harness.executor import Executor, Issue, Pipeline
from spanbench.harness.link import Link

Task = Callable[[Executor], None]
_Waiting = tuple[int, int, int]
"""A Server query: its id, sample index and issue time."""


def build_sut(scenario: Scenario, pipeline: Pipeline, link: Link) -> "Sut":
    if scenario is Scenario.SERVER:
        return _ServerSut(pipeline, link)
    if pipeline.serving.workers > 1:
        return _ThreadedSut(pipeline, link)
    sut = Sut(pipeline, link)
    if scenario is Scenario.SINGLE_STREAM and not (
        pipeline.wrap_batches or pipeline.serving.copy_inputs or pipeline.serving.generates
    ):
        sut.callback = sut.executors[0].single_sample_callback()
    return sut


class Sut:
    """Runs each query to its end on LoadGen's own thread, completing batches as they finish."""

    def __init__(self, pipeline: Pipeline, link: Link) -> None:
        self._pipeline = pipeline
        self._link = link
        self.executors = [Executor(pipeline, link, n) for n in range(pipeline.serving.workers)]
        self.callback: Issue = self._guarded_issue

    def on_each_worker(self, task: Task) -> None:
        """Run `task` on every thread that runs batches, and wait: thread pools warm per thread."""
        task(self.executors[0])

    def start(self) -> None:
        """Samples are loaded and queries are about to come."""

    def flush(self) -> None:
        """No more queries will come before the next `start`."""

    def close(self) -> None:
        """End the worker threads."""

    def _guarded_issue(self, ids: list[int], indices: list[int]) -> None:
        try:
            self._issue(ids, indices, perf_counter_ns())
        except BaseException as error:
            self._link.fail(error)

    def _issue(self, ids: list[int], indices: list[int], issued_ns: int) -> None:
        run, issued = self.executors[0].run, (issued_ns,)
        pool, max_batch_size = self._pipeline.pool, self._pipeline.serving.max_batch_size
        for batch_ids, batch_indices in split_query(ids, indices, pool, max_batch_size):
            run(batch_ids, batch_indices, issued)


class _ThreadedSut(Sut):
    """Workers take a query's batches one by one."""

    def __init__(self, pipeline: Pipeline, link: Link) -> None:
        super().__init__(pipeline, link)
        self._taking = threading.Lock()
        self._inboxes: list[Queue[Task | None]] = [Queue() for _ in self.executors]
        for executor, inbox in zip(self.executors, self._inboxes, strict=True):
            threading.Thread(target=self._work, args=(executor, inbox), daemon=True).start()

    def on_each_worker(self, task: Task) -> None:
        self._post(task)
        self._wait()

    def flush(self) -> None:
        self._wait()

    def close(self) -> None:
        self._post(None)

    def _issue(self, ids: list[int], indices: list[int], issued_ns: int) -> None:
        pool, max_batch_size = self._pipeline.pool, self._pipeline.serving.max_batch_size
        batches = split_query(ids, indices, pool, max_batch_size)

        def run_batches(executor: Executor) -> None:
            while True:
                with self._taking:
                    batch = next(batches, None)
                if batch is None:
                    return
                executor.run(*batch, (issued_ns,))

        self._post(run_batches)

    def _post(self, task: Task | None) -> None:
        for inbox in self._inboxes:
            inbox.put(task)

    def _wait(self) -> None:
        for inbox in self._inboxes:
            inbox.join()

    def _work(self, executor: Executor, inbox: "Queue[Task | None]") -> None:
        try:
            while task := inbox.get():
                task(executor)
                inbox.task_done()
        except BaseException as error:
            self._link.fail(error)


class _ServerSut(_ThreadedSut):
    """LoadGen's thread only queues. A free worker takes all that is waiting, up to a full batch."""

    def __init__(self, pipeline: Pipeline, link: Link) -> None:
        super().__init__(pipeline, link)
        self._waiting: SimpleQueue[_Waiting | None] = SimpleQueue()
        self._flushed = False

    def start(self) -> None:
        self._flushed = False
        self._post(self._serve)

    def flush(self) -> None:
        self._waiting.put(None)
        self._wait()

    def _issue(self, ids: list[int], indices: list[int], issued_ns: int) -> None:
        for sample_id, index in zip(ids, indices, strict=False):
            self._waiting.put((sample_id, index, issued_ns))

    def _serve(self, executor: Executor) -> None:
        pool = self._pipeline.pool
        while True:
            # One worker fills its batch at a time, or idle ones would split it between them.
            with self._taking:
                queries = self._collect()
            if not queries:
                return
            by_shape: dict[int, tuple[list[int], list[int], list[int]]] = {}
            for sample_id, index, issued_ns in queries:
                ids, indices, issued = by_shape.setdefault(pool.group_of[index], ([], [], []))
                ids.append(sample_id)
                indices.append(index)
                issued.append(issued_ns)
            for batch in by_shape.values():
                executor.run(*batch)

    def _collect(self) -> list[_Waiting]:
        """Wait for one query, then for more until it has waited the batch delay."""
        serving, waiting = self._pipeline.serving, self._waiting
        queries: list[_Waiting] = []
        while not self._flushed and len(queries) < serving.max_batch_size:
            if not queries or not waiting.empty():
                query = waiting.get()
            else:
                waited_ms = (perf_counter_ns() - queries[0][2]) / 1e6
                if waited_ms >= serving.max_batch_delay_ms:
                    break
                try:
                    query = waiting.get(timeout=(serving.max_batch_delay_ms - waited_ms) / 1e3)
                except Empty:
                    break
            if query is None:
                self._flushed = True
            else:
                queries.append(query)
        return queries
