"""The timed path, which takes loaded samples through the model and sends the responses."""

import struct
import sys
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter_ns

import mlperf_loadgen as lg
import numpy as np

from spanbench.agents.base import Predict
from spanbench.agents.served.exchange import Served
from spanbench.agents.steps import awaited
from spanbench.datasets.base import Array
from spanbench.datasets.language.text import MASK
from spanbench.errors import RunError
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.progress import busy_slot, completed_slot
from spanbench.harness.protocol.requests import Requests
from spanbench.harness.protocol.system import Serving
from spanbench.harness.protocol.timings import Timings
from spanbench.harness.sut.os_counters import CounterReaders, ReadCounters
from spanbench.harness.sut.pool import Sample, SamplePool
from spanbench.harness.sut.responder import (
    COPY_LIMIT_BYTES,
    Respond,
    Responder,
    ResponseRows,
    complete_with_tokens,
    responses_for,
)
from spanbench.tracer.recorder import RunBatch

IssueCallback = Callable[[list[int], list[int]], None]
"""What LoadGen calls with each query's response ids and sample indices."""


@dataclass(frozen=True)
class Pipeline:
    """The stages that a batch goes through. A traced pass has the same ones, wrapped."""

    pool: SamplePool
    predict: Predict
    respond: Respond
    serving: Serving
    wrap_batches: Callable[[RunBatch], RunBatch] | None = None
    served: Served | None = None
    """If the model is behind a server, LoadGen's tests use this agent in place of `predict`."""

    def answer(self, batch: Sample, indices: list[int]) -> tuple[Sequence[Array], ResponseRows]:
        """Return the model's outputs for a batch, and the responses that are made from them.

        `Executor`'s two timed loops inline this, because a call would add to every latency.
        """
        outputs = self.predict(batch)
        return outputs, self.respond(outputs, indices)

    def wrapped(self, run: RunBatch) -> RunBatch:
        """Return `run`, made to record each batch if this pipeline is traced."""
        return self.wrap_batches(run) if self.wrap_batches else run


class Executor:
    """Runs batches on one thread, and records their times and the worker's progress."""

    def __init__(
        self, pipeline: Pipeline, connection: SupervisorConnection, timings: Timings, worker: int
    ) -> None:
        self._pipeline = pipeline
        self._connection = connection
        self._worker = worker
        self._responder = Responder()
        self._timings = timings
        self._read_counters: ReadCounters = lambda _: sys.maxsize
        self.run = pipeline.wrapped(self._batch_runner())

    def read_counters_with(self, readers: CounterReaders) -> None:
        """Record the operating system's counters. Call this on the thread that runs the batches."""
        self._read_counters = readers.reader(self._worker)

    def warm_up(self, indices: list[int]) -> None:
        with self._connection.model_call(self._worker):
            self._pipeline.answer(self._pipeline.pool.gather(indices), indices)

    def _batch_runner(self) -> RunBatch:
        pipeline, slots = self._pipeline, self._connection.counters.slots
        gather, predict, respond = pipeline.pool.gather, pipeline.predict, pipeline.respond
        complete, record, row = self._responder.complete, self._timings.add, self._timings.row
        generates, worker = pipeline.serving.generates, self._worker
        busy, completed = busy_slot(self._worker), completed_slot(self._worker)
        record_samples, reading_due_ns = self._timings.samples[worker].write, 0

        def run(ids: list[int], indices: list[int], issued_ns: Sequence[int]) -> None:
            nonlocal reading_due_ns
            if not reading_due_ns:
                # An earlier first reading would count LoadGen's own preparations.
                reading_due_ns = self._read_counters(perf_counter_ns())
            slots[busy] = start_ns = perf_counter_ns()
            if generates:
                _answer_with_tokens(pipeline, ids, indices, issued_ns, self._timings.requests)
            else:
                complete(ids, respond(predict(gather(indices)), indices))
            record(row(issued_ns[0], start_ns, end_ns := perf_counter_ns(), len(ids), worker))
            if end_ns > reading_due_ns:
                reading_due_ns = self._read_counters(end_ns)
            record_samples(array("q", indices))
            slots[busy] = 0
            slots[completed] += len(ids)

        return run

    def single_sample_callback(self) -> IssueCallback:
        """Return the callback that LoadGen calls in SingleStream, in place of `run`.

        Every line before `send` counts in the score, so the usual case uses no helper function.
        """
        pipeline, slots, fail = (
            self._pipeline,
            self._connection.counters.slots,
            self._connection.fail,
        )
        batch_of_one, predict, respond = (
            pipeline.pool.batch_of_one,
            pipeline.predict,
            pipeline.respond,
        )
        responder, record, row = self._responder, self._timings.add, self._timings.row
        busy, completed = busy_slot(self._worker), completed_slot(self._worker)
        now, send, ndarray = perf_counter_ns, lg.QuerySamplesComplete, np.ndarray
        record_sample, packed = self._timings.samples[0].write, struct.Struct("q").pack
        size_bytes, reading_due_ns = 1, 0
        buffer, responses = responder.layout(1, size_bytes)
        (response,) = responses

        def issue(ids: list[int], indices: list[int]) -> None:
            nonlocal size_bytes, buffer, responses, response, reading_due_ns
            try:
                if not reading_due_ns:
                    reading_due_ns = self._read_counters(now())
                slots[busy] = start_ns = now()
                rows = respond(predict(batch_of_one[indices[0]]), indices)
                if type(rows) is ndarray and rows.nbytes == size_bytes:
                    buffer[:] = rows.tobytes()
                    response.id = ids[0]
                    send(responses)
                else:
                    responder.complete(ids, rows)
                    if type(rows) is ndarray and 0 < rows.nbytes <= COPY_LIMIT_BYTES:
                        size_bytes = rows.nbytes
                        buffer, responses = responder.layout(1, size_bytes)
                        (response,) = responses
                record(row(start_ns, start_ns, end_ns := now(), 1, 0))
                if end_ns > reading_due_ns:
                    reading_due_ns = self._read_counters(end_ns)
                record_sample(packed(indices[0]))
                slots[busy] = 0
                slots[completed] += 1
            except BaseException as error:
                fail(error)

        return issue


def _answer_with_tokens(
    pipeline: Pipeline,
    ids: list[int],
    indices: list[int],
    issued_ns: Sequence[int],
    requests: Requests,
) -> None:
    """Generate text for a batch, and send LoadGen each sample's first token, then all of them."""
    start_ns, first_token_ns = perf_counter_ns(), 0

    def send_first(tokens: Array) -> None:
        nonlocal first_token_ns
        awaited.first_tokens, first_token_ns = None, perf_counter_ns()
        # A padded batch has more rows than samples.
        first_tokens = tokens[: len(ids)].astype(pipeline.serving.token_dtype)
        responses, _keep_alive = responses_for(ids, first_tokens)
        lg.FirstTokenComplete(responses)

    awaited.first_tokens = send_first
    outputs, rows = pipeline.answer(batch := pipeline.pool.gather(indices), indices)
    if awaited.first_tokens is not None:
        # LoadGen would crash on a response that had no first token.
        raise RunError("the backend generated without calling GenerationSteps.prefilled")
    token_counts = outputs[1].tolist()
    complete_with_tokens(ids, rows, token_counts)
    end_ns, prompt_lengths = perf_counter_ns(), _prompt_lengths(batch)
    for row, index in enumerate(indices):
        requests.add(
            # The samples of one query share its issue time.
            issued_ns=issued_ns[row % len(issued_ns)],
            sent_ns=start_ns,
            first_token_ns=first_token_ns,
            last_token_ns=end_ns,
            answered_ns=end_ns,
            end_ns=end_ns,
            sample=index,
            input_tokens=prompt_lengths[row],
            output_tokens=token_counts[row],
            later_tokens=token_counts[row] - 1,
        )


def _prompt_lengths(batch: Sample) -> list[int]:
    if len(batch) > MASK:
        return list(np.count_nonzero(batch[MASK], axis=1))
    return [batch[0].shape[1]] * len(batch[0])
