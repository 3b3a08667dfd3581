"""The table with a row for each request to a server, or for each text generated in process."""

import io
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import numpy as np

from spanbench.datasets.base import Array

STALL, NOT_SENT = "stall", "not_sent"
COUNTERS: Final = ("model", "server", "tokenizer", "chunks")
"""What can count an answer's tokens, with the most exact first."""
ID_COLUMNS = ("trace_high", "trace_low", "span_id")
_COLUMNS = (
    *("issued_ns", "sent_ns", "connected_ns", "first_token_ns", "last_token_ns", "answered_ns"),
    *("end_ns", "size", "sample", "input_tokens", "output_tokens", "cached_tokens", "counter"),
    *("reads", "later_tokens", "failure", *ID_COLUMNS),
)
_ROW = struct.Struct(f"{len(_COLUMNS)}q")
_SUFFIX = ".requests"


@dataclass
class Failure:
    """The requests that failed for one cause."""

    cause: str
    example: str
    count: int = 0


@dataclass(frozen=True)
class ClientLog:
    """What the HTTP client saw in a pass, apart from the table."""

    failures: tuple[Failure, ...]
    cpu_ns: int
    lag_ns: dict[str, int] | None
    chunk_gap_ns: dict[str, int] | None
    metrics: tuple[tuple[int, str], ...]
    """The server's Prometheus text, with the Unix time of each reading."""

    def describe_failures(self) -> str:
        by_count = sorted(self.failures, key=lambda each: -each.count)
        return "; ".join(f"{each.count:,} {each.cause} ({each.example})" for each in by_count)


class Requests:
    """Collects the table during a test. A time of 0, or a count of -1, was not measured."""

    def __init__(self) -> None:
        self._rows = io.BytesIO()

    def add(
        self,
        *,
        issued_ns: int,
        sent_ns: int,
        first_token_ns: int,
        last_token_ns: int,
        answered_ns: int,
        end_ns: int,
        sample: int,
        input_tokens: int,
        output_tokens: int,
        later_tokens: int,
        connected_ns: int = 0,
        size: int = 1,
        cached_tokens: int = -1,
        counter: int = 0,
        reads: int = -1,
        failure: int = 0,
        span_ids: tuple[int, int, int] = (0, 0, 0),
    ) -> None:
        """Add a row. `failure` is 0 for a success, and else counts from 1 in the `ClientLog`.

        `later_tokens` are those that came after `first_token_ns`, up to `last_token_ns`.
        """
        times_ns = issued_ns, sent_ns, connected_ns, first_token_ns, last_token_ns, answered_ns
        tokens = input_tokens, output_tokens, cached_tokens, counter, reads, later_tokens
        self._rows.write(_ROW.pack(*times_ns, end_ns, size, sample, *tokens, failure, *span_ids))

    def write(self, timings_path: Path) -> None:
        timings_path.with_suffix(_SUFFIX).write_bytes(self._rows.getbuffer())


def read_requests(timings_path: Path, wall_clock_offset_ns: int) -> dict[str, Array]:
    """Return the table in Unix time. It has no rows if the model is local and generates nothing."""
    table = np.fromfile(timings_path.with_suffix(_SUFFIX), np.int64).reshape(-1, len(_COLUMNS))
    return {
        name: np.where(column, column + wall_clock_offset_ns, 0) if name.endswith("_ns") else column
        for name, column in zip(_COLUMNS, table.T, strict=True)
    }
