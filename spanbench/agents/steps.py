"""How an agent that generates text tells of its progress, from inside a plain `predict`."""

import threading
from collections.abc import Callable
from time import perf_counter_ns

from spanbench.datasets.base import Array
from spanbench.tracer.recording import Site
from spanbench.tracer.regions import hooks


class _Awaited(threading.local):
    first_tokens: Callable[[Array], None] | None = None
    """Set by the harness while this thread runs a batch for LoadGen."""


awaited = _Awaited()


class GenerationSteps:
    """Make one as `predict` starts to generate, and call a method as each step ends."""

    def __init__(self) -> None:
        self._count = 0
        self._start_ns = perf_counter_ns()

    def prefilled(self, first_tokens: Array) -> None:
        """The prompts are read, and each sample's first token is in host memory."""
        if awaited.first_tokens:
            awaited.first_tokens(first_tokens)
        self._end("prefill")

    def decoded(self) -> None:
        self._end("decode")

    def _end(self, name: str) -> None:
        if recorder := hooks.recorder:
            site = Site(name, "step", "model", None, (("step.index", self._count),))
            end_ns = perf_counter_ns()
            recorder.local.events.extend((recorder.number(site), self._start_ns, end_ns))
            self._start_ns = perf_counter_ns()
        self._count += 1
