"""Watches our own HTTP client during a pass, and samples the server's metrics."""

import asyncio
import re
import threading
from array import array
from time import perf_counter_ns, thread_time_ns, time_ns

from spanbench.agents.served.exchange import Connections

_BEAT_S = 0.02
_METRICS_EVERY_S = 1.0
_WANTED_LINE = re.compile(
    r"^(# TYPE )?[\w:]*(queue|waiting|deferred|pending|running|processing|cache|usage).*", re.M
)


class ClientWatch:
    """A thread asks the client's loop for nothing at known times, and notes how late it comes."""

    def __init__(self, client: Connections, samples_metrics: bool) -> None:
        self._client = client
        self.lags_ns = array("q")
        self.metrics: list[tuple[int, str]] = []
        """Each Unix time at which the metrics were read, with the lines on queues and caches."""
        self._stopped = threading.Event()
        self._sampling = None
        if samples_metrics and client.wait_for(self._sample()):
            self._sampling = asyncio.run_coroutine_threadsafe(self._keep_sampling(), client.loop)
        self._start_cpu_ns = client.wait_for(_loop_cpu_ns())
        threading.Thread(target=self._beat, daemon=True).start()

    def stop(self) -> int:
        """Return the CPU time that the client's thread has used."""
        self._stopped.set()
        if self._sampling:
            self._sampling.cancel()
        return self._client.wait_for(_loop_cpu_ns()) - self._start_cpu_ns

    def _beat(self) -> None:
        while True:
            due_ns = perf_counter_ns() + round(_BEAT_S * 1e9)
            if self._stopped.wait(_BEAT_S):
                return
            self._client.loop.call_soon_threadsafe(self._note_lag, due_ns)

    def _note_lag(self, due_ns: int) -> None:
        self.lags_ns.append(max(0, perf_counter_ns() - due_ns))

    async def _keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(_METRICS_EVERY_S)
            await self._sample()

    async def _sample(self) -> bool:
        text = await self._client.metrics() or ""
        if lines := [line[0] for line in _WANTED_LINE.finditer(text)]:
            self.metrics.append((time_ns(), "\n".join(lines)))
        return bool(lines)


async def _loop_cpu_ns() -> int:
    return thread_time_ns()
