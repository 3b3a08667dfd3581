"""The SUT for a served model, which never waits for one answer before it sends what is due."""

import asyncio
import itertools
import random
import sys
from array import array
from collections.abc import Coroutine
from dataclasses import replace
from functools import partial
from time import perf_counter_ns
from typing import Any

import mlperf_loadgen as lg

from spanbench.agents.served.exchange import Exchange, RequestFailedError
from spanbench.conf.choices import Scenario
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.loadgen_test import LoadGenTest
from spanbench.harness.protocol.progress import completed_slot
from spanbench.harness.protocol.requests import COUNTERS, NOT_SENT, STALL, ClientLog, Failure
from spanbench.harness.protocol.timings import Timings
from spanbench.harness.rules.distribution import distribution
from spanbench.harness.sut.batching import Batches, query_splitter
from spanbench.harness.sut.call_layout import CallHalves
from spanbench.harness.sut.client_watch import ClientWatch
from spanbench.harness.sut.executor import Pipeline
from spanbench.harness.sut.responder import Responder, complete_with_tokens
from spanbench.harness.sut.scenarios import Sut

_STALLS_TO_GIVE_UP = 3
_START_GAP_S, _MAX_RAMP_S = 0.001, 0.25
"""Concurrent's first requests are spread out, or each would wait for the others to connect."""
_SWITCH_INTERVAL_S = 0.0005
"""LoadGen's thread waits at most this long for the interpreter lock when the client is busy."""
_FEWEST_TOKENS = 2
"""LoadGen logs an error for an answer with fewer tokens."""
_NO_IDS = (0, 0, 0)


class ServedSut(Sut):
    """Hands each query to the client's event loop, on which everything else here runs."""

    def __init__(
        self,
        test: LoadGenTest,
        pipeline: Pipeline,
        connection: SupervisorConnection,
        timings: Timings,
    ) -> None:
        # The one executor serves only for warming up.
        super().__init__(
            replace(pipeline, serving=replace(pipeline.serving, workers=1)), connection, timings
        )
        self._pipeline = pipeline
        assert pipeline.served
        self._agent, self._client = pipeline.served, pipeline.served.client
        self._test, self._timings = test, timings
        self._call, self._responder = CallHalves(pipeline.serving), Responder()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failures: dict[str, Failure] = {}
        self._stalls_in_a_row = self._last_success_ns = 0
        self._gaps_ns = array("q")
        self._watch: ClientWatch | None = None
        sys.setswitchinterval(_SWITCH_INTERVAL_S)

    def start(self) -> None:
        if not self._test.accuracy:
            self._watch = ClientWatch(self._client, self._test.samples_server_metrics)

    def close(self) -> None:
        self._client.wait_for(self._finish_tasks())
        watch = self._watch
        self._timings.client = ClientLog(
            tuple(self._failures.values()),
            watch.stop() if watch else 0,
            distribution(watch.lags_ns) if watch else None,
            distribution(self._gaps_ns),
            tuple(watch.metrics) if watch else (),
        )

    def _issue(self, ids: list[int], indices: list[int], issued_ns: int) -> None:
        self._client.loop.call_soon_threadsafe(self._begin, ids, indices, issued_ns)

    def _begin(self, ids: list[int], indices: list[int], issued_ns: int) -> None:
        serving, pool = self._pipeline.serving, self._pipeline.pool
        if self._test.scenario in (Scenario.SERVER, Scenario.SINGLE_STREAM):
            for sample_id, index in zip(ids, indices, strict=True):
                self._spawn(self._request([sample_id], [index], issued_ns))
            return
        size = 1 if serving.concurrency else serving.max_batch_size
        batches = query_splitter(serving)(ids, indices, pool, size)
        senders = min(len(ids), serving.concurrency or serving.workers)
        gap_s = min(_START_GAP_S, _MAX_RAMP_S / senders) if serving.concurrency else 0
        for number in range(senders):
            self._spawn(self._send_in_turn(batches, issued_ns, number * gap_s))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._client.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if error := task.exception():
            self._connection.fail(error)

    async def _finish_tasks(self) -> None:
        await asyncio.gather(*self._tasks)

    async def _send_in_turn(self, batches: Batches, issued_ns: int, delay_s: float) -> None:
        if delay_s:
            await asyncio.sleep(delay_s)
        is_user = bool(self._pipeline.serving.concurrency)
        for ids, indices in batches:
            await self._request(ids, indices, perf_counter_ns() if is_user else issued_ns)

    async def _request(self, ids: list[int], indices: list[int], issued_ns: int) -> None:
        pipeline, sent_ns = self._pipeline, perf_counter_ns()
        generates, size, cause = pipeline.serving.generates, len(ids), 0
        exchange, span_ids = Exchange(is_unique=not self._test.accuracy), _NO_IDS
        if self._test.sends_traceparent:
            span_ids = _new_ids()
            exchange.traceparent = "00-{:016x}{:016x}-{:016x}-01".format(*span_ids)
        if generates:
            exchange.on_first_token = partial(_send_first_token, ids[0])
        try:
            if self._stalls_in_a_row >= _STALLS_TO_GIVE_UP:
                raise RequestFailedError(NOT_SENT, "the server had stopped answering")
            inputs = self._call.to_model(pipeline.pool.gather(indices))
            outputs = await self._agent.submit(inputs, exchange)
        except RequestFailedError as failure:
            answered_ns, cause = perf_counter_ns(), self._count(failure)
            if failure.cause == STALL and sent_ns > self._last_success_ns:
                self._stalls_in_a_row += 1
            self._release(ids, exchange)
        else:
            self._last_success_ns = answered_ns = perf_counter_ns()
            self._stalls_in_a_row = 0
            rows = pipeline.respond(self._call.from_model(outputs, size), indices)
            if generates:
                if not exchange.chunks_ns:
                    _send_first_token(ids[0])
                complete_with_tokens(ids, rows, [max(_FEWEST_TOKENS, exchange.output_tokens)])
            else:
                self._responder.complete(ids, rows)
        end_ns, timings, chunks_ns = perf_counter_ns(), self._timings, exchange.chunks_ns
        if not cause:
            timings.add(timings.row(issued_ns, sent_ns, end_ns, size, 0))
            self._gaps_ns.extend(b - a for a, b in itertools.pairwise(chunks_ns))
        timings.requests.add(
            issued_ns=issued_ns,
            sent_ns=sent_ns,
            connected_ns=exchange.connected_ns,
            first_token_ns=chunks_ns[0] if chunks_ns else 0,
            last_token_ns=chunks_ns[-1] if chunks_ns else 0,
            answered_ns=answered_ns,
            end_ns=end_ns,
            size=size,
            sample=indices[0],
            input_tokens=exchange.input_tokens,
            output_tokens=exchange.output_tokens,
            later_tokens=exchange.later_tokens,
            cached_tokens=exchange.cached_tokens,
            counter=COUNTERS.index(exchange.counted_by),
            reads=exchange.reads,
            failure=cause,
            span_ids=span_ids,
        )
        self._connection.counters.slots[completed_slot(0)] += size

    def _count(self, error: RequestFailedError) -> int:
        """Count a failure, and return its cause's number, which is from 1."""
        failure = self._failures.setdefault(error.cause, Failure(error.cause, str(error)))
        failure.count += 1
        return 1 + list(self._failures).index(error.cause)

    def _release(self, ids: list[int], exchange: Exchange) -> None:
        """Give LoadGen empty responses, because it has no way to be told of a failure."""
        responses = [lg.QuerySampleResponse(each, 0, 0, _FEWEST_TOKENS) for each in ids]
        if exchange.on_first_token and not exchange.chunks_ns:
            exchange.on_first_token()
        lg.QuerySamplesComplete(responses)


def _send_first_token(sample_id: int) -> None:
    lg.FirstTokenComplete([lg.QuerySampleResponse(sample_id, 0, 0)])


def _new_ids() -> tuple[int, int, int]:
    """Return the two halves of a trace id and a span id, each of which fits a signed column."""
    return random.getrandbits(63), random.getrandbits(63), random.getrandbits(63) | 1
