"""spanbench beside GuideLLM and AIPerf, on one server. `make servers peers` installs them.

The peers take long to start. `SERVED_ROUNDS=N` runs fewer than six rounds, which give no interval.
The tools share the machine's cores with the server.
"""

import math
import os
from dataclasses import replace
from functools import partial

from benchmarks.load_generators import Load, aiperf, guidellm, ours
from benchmarks.rounds import Rounds, Row
from spanbench.tracer.overhead import MIN_PAIRS, Ratio
from tests.serving.mock import mock_server
from tests.serving.servers import llama_server

ROUNDS = int(os.environ.get("SERVED_ROUNDS", MIN_PAIRS))
OURS, CONTROL = "spanbench", "spanbench again (A/A)"
PEERS = {"GuideLLM": guidellm, "AIPerf": aiperf}
TOOLS = {OURS: ours, CONTROL: ours} | PEERS
AGREEMENT = {
    "first_token_ms": ("first token", "{:.1f} ms"),
    "per_token_ms": ("per token", "{:.2f} ms"),
    "tokens_per_second": ("tokens", "{:.1f} /s"),
    "input_tokens": ("prompt", "{:.1f} tokens"),
}


def served_agreement() -> list[Row]:
    """SmolLM2-135M on llama-server, one stream, 64 tokens in and 16 out: each tool's figures"""
    with llama_server(slots=1) as address:
        measured = _measure(Load(address, "smol", 1, 64, 16, duration_s=5, keeps_connections=False))
    return [
        replace(row, name=f"{label}: {row.name}")
        for figure, (label, form) in AGREEMENT.items()
        for row in _OneFigure(measured, figure).rows(OURS, form.format, ())
    ]


def served_requests() -> list[Row]:
    """A server that does nothing, 32 streams, 16-token answers: requests a second"""
    return _sustained("requests_per_second", tokens=16)


def served_tokens() -> list[Row]:
    """A server that does nothing, 32 streams, 512-token answers: streamed tokens a second"""
    return _sustained("tokens_per_second", tokens=512)


def _sustained(figure: str, tokens: int) -> list[Row]:
    with mock_server(instant=True, tokens=tokens) as mock:
        measured = _measure(Load(mock.address, "mock", 32, 32, tokens, duration_s=4))
    rounds = _OneFigure(measured, figure)
    faster_peer = max(PEERS, key=rounds.median)
    rows = rounds.rows(faster_peer, "{:,.0f} /s".format, [OURS], at_least=3)
    return [
        replace(row, ratio=rounds.ratio(CONTROL, OURS)) if row.name == CONTROL else row
        for row in rows
    ]


def _measure(load: Load) -> Rounds:
    return Rounds({name: partial(tool, load) for name, tool in TOOLS.items()}, ROUNDS)


class _OneFigure(Rounds):
    """The rounds in which each reading was a `Figures`, with just one of those."""

    def __init__(self, measured: Rounds, figure: str) -> None:
        self.readings = {
            name: [getattr(reading, figure) for reading in readings]
            for name, readings in measured.readings.items()
        }

    def ratio(self, name: str, baseline: str) -> Ratio:
        if ROUNDS < MIN_PAIRS:
            return Ratio(self.median(name) / self.median(baseline), math.nan, math.nan, ROUNDS)
        return super().ratio(name, baseline)
