"""The system under test (SUT) for each scenario, which passes queries to the executors."""

import threading
from array import array
from collections.abc import Callable, Iterable
from queue import Queue
from time import perf_counter_ns

from spanbench.conf.choices import Scenario
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.timings import Timings
from spanbench.harness.sut.batching import query_splitter
from spanbench.harness.sut.executor import Executor, IssueCallback, Pipeline
from spanbench.harness.sut.pool import SamplePool
from spanbench.harness.sut.server_queue import QueryBatch, ServerQueue

WorkerTask = Callable[[Executor], None]


def build_sut(
    scenario: Scenario, pipeline: Pipeline, connection: SupervisorConnection, timings: Timings
) -> "Sut":
    if scenario is Scenario.SERVER:
        return _ServerSut(pipeline, connection, timings)
    if pipeline.serving.concurrency:
        return _ConcurrentSut(pipeline, connection, timings)
    if pipeline.serving.workers > 1:
        return _ThreadedSut(pipeline, connection, timings)
    sut = Sut(pipeline, connection, timings)
    if scenario is Scenario.SINGLE_STREAM and not (
        pipeline.wrap_batches or pipeline.serving.copy_inputs or pipeline.serving.generates
    ):
        sut.callback = sut.executors[0].single_sample_callback()
    return sut


class Sut:
    """Runs each query to its end on LoadGen's own thread, completing batches as they finish."""

    def __init__(
        self, pipeline: Pipeline, connection: SupervisorConnection, timings: Timings
    ) -> None:
        self._pipeline = pipeline
        self._connection = connection
        self._split = query_splitter(pipeline.serving)
        self.executors = [
            Executor(pipeline, connection, timings, n) for n in range(pipeline.serving.workers)
        ]
        self.callback: IssueCallback = self._guarded_issue

    def on_each_worker(self, task: WorkerTask) -> None:
        """Run `task` on every thread that runs batches, and wait for it.

        Warm-up needs this, because a framework starts a thread pool for each calling thread.
        """
        task(self.executors[0])

    def start(self) -> None:
        """Get ready for queries. The samples are loaded by now."""

    def flush(self) -> None:
        """Finish the queries that are waiting. No more will come before the next `start`."""

    def close(self) -> None:
        """End the worker threads."""

    def _guarded_issue(self, ids: list[int], indices: list[int]) -> None:
        try:
            self._issue(ids, indices, perf_counter_ns())
        except BaseException as error:
            self._connection.fail(error)

    def _issue(self, ids: list[int], indices: list[int], issued_ns: int) -> None:
        run, issued = self.executors[0].run, (issued_ns,)
        pool, max_batch_size = self._pipeline.pool, self._pipeline.serving.max_batch_size
        for batch_ids, batch_indices in self._split(ids, indices, pool, max_batch_size):
            run(batch_ids, batch_indices, issued)


class _ThreadedSut(Sut):
    """Shares out each query's batches among worker threads."""

    def __init__(
        self, pipeline: Pipeline, connection: SupervisorConnection, timings: Timings
    ) -> None:
        super().__init__(pipeline, connection, timings)
        self._take_lock = threading.Lock()
        self._task_queues: list[Queue[WorkerTask | None]] = [Queue() for _ in self.executors]
        for executor, task_queue in zip(self.executors, self._task_queues, strict=True):
            threading.Thread(target=self._work, args=(executor, task_queue), daemon=True).start()

    def on_each_worker(self, task: WorkerTask) -> None:
        self._post(task)
        self._wait()

    def flush(self) -> None:
        self._wait()

    def close(self) -> None:
        self._post(None)

    def _issue(self, ids: list[int], indices: list[int], issued_ns: int) -> None:
        pool, max_batch_size = self._pipeline.pool, self._pipeline.serving.max_batch_size
        batches = self._split(ids, indices, pool, max_batch_size)

        def run_batches(executor: Executor) -> None:
            while True:
                with self._take_lock:
                    batch = next(batches, None)
                if batch is None:
                    return
                executor.run(*batch, (issued_ns,))

        self._post(run_batches)

    def _post(self, task: WorkerTask | None) -> None:
        for task_queue in self._task_queues:
            task_queue.put(task)

    def _wait(self) -> None:
        for task_queue in self._task_queues:
            task_queue.join()

    def _work(self, executor: Executor, task_queue: "Queue[WorkerTask | None]") -> None:
        try:
            while task := task_queue.get():
                task(executor)
                task_queue.task_done()
        except BaseException as error:
            self._connection.fail(error)


class _ServerSut(_ThreadedSut):
    """Queues each query on LoadGen's thread. A free worker takes up to a full batch of them."""

    def __init__(
        self, pipeline: Pipeline, connection: SupervisorConnection, timings: Timings
    ) -> None:
        super().__init__(pipeline, connection, timings)
        self._queue = ServerQueue(pipeline.serving)
        self._arrivals_ns = {each: timings.arrivals_ns[n] for n, each in enumerate(self.executors)}
        self.callback = self._queue.callback(connection.fail)
        self._answered: Callable[[int], None] | None = None

    def start(self) -> None:
        self._queue.open()
        self._post(self._serve)

    def flush(self) -> None:
        self._queue.close()
        self._wait()

    def _serve(self, executor: Executor) -> None:
        pool, take, run = self._pipeline.pool, self._queue.take, executor.run
        record_arrivals, answered = self._arrivals_ns[executor].write, self._answered
        while True:
            # One worker fills its batch at a time. Otherwise idle workers would split the batch.
            with self._take_lock:
                queries = take()
            if not queries[0]:
                return
            is_one_batch = len(pool.groups) == 1 or pool.mixes_shapes
            for batch in (queries,) if is_one_batch else _by_shape(queries, pool):
                run(*batch)
                record_arrivals(array("q", batch[2]))
                if answered:
                    answered(len(batch[0]))


class _ConcurrentSut(_ServerSut):
    """Feeds an Offline query's samples into Server's queue. Each answer lets one more in."""

    def __init__(
        self, pipeline: Pipeline, connection: SupervisorConnection, timings: Timings
    ) -> None:
        super().__init__(pipeline, connection, timings)
        self._enqueue, self.callback = self.callback, self._guarded_issue
        self._answered = self._admit
        self._admit_lock = threading.Lock()
        self._waiting: tuple[list[int], list[int]] = [], []
        self._admitted = 0

    def flush(self) -> None:
        self._wait()

    def _issue(self, ids: list[int], indices: list[int], issued_ns: int) -> None:
        self._waiting, self._admitted = (ids, indices), 0
        self._admit(self._pipeline.serving.samples_at_once)

    def _admit(self, count: int) -> None:
        with self._admit_lock:
            (ids, indices), chosen = self._waiting, slice(self._admitted, self._admitted + count)
            self._admitted += count
            if ids[chosen]:
                self._enqueue(ids[chosen], indices[chosen])
            if self._admitted >= len(ids):
                self._queue.close()


def _by_shape(queries: QueryBatch, pool: SamplePool) -> Iterable[QueryBatch]:
    batches: dict[int, QueryBatch] = {}
    for query in zip(*queries, strict=True):
        batch = batches.setdefault(pool.group_of[query[1]], ([], [], []))
        for column, value in zip(batch, query, strict=True):
            column.append(value)
    return batches.values()
