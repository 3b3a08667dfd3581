"""The figures that come from our own record of each request, where LoadGen's log has none.

LoadGen knows nothing of failures, of Concurrent, or of when a stream's last content came.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from spanbench.datasets.base import Array
from spanbench.harness.protocol.requests import COUNTERS, ClientLog
from spanbench.harness.rules.distribution import distribution
from spanbench.harness.rules.verdict import InvalidReason
from spanbench.store.result import Client, Tokens, ValidityRule

_SATURATED = 0.9
_MOST_OF_A_LATENCY = 0.5
_HARMLESS_LAG_NS, _HARMLESS_LAG_SHARE = 2_000_000, 0.1
_FULL_LOAD = 0.85
_BUFFERED_SHARE = 0.5
"""If fewer answers than this arrive in one piece, those were just quick, and nothing buffers."""


@dataclass(frozen=True)
class Bounds:
    """The limits on one request, of which 0 means none."""

    latency_ns: float = 0
    first_token_ns: float = 0
    per_token_ns: float = 0


class Successes:
    """The times of the requests that got a whole answer."""

    def __init__(self, requests: dict[str, Array]) -> None:
        """Take the request table, or just `issued_ns` and `end_ns` if the pass has none."""
        succeeded = requests["failure"] == 0 if "failure" in requests else slice(None)
        self._columns = columns = {name: column[succeeded] for name, column in requests.items()}
        self.latency_ns = columns["end_ns"] - columns["issued_ns"]
        self.duration_s = float(requests["end_ns"].max() - requests["issued_ns"].min()) / 1e9
        """The pass's duration, which includes the time of the requests that failed."""
        self.has_tokens = "output_tokens" in columns and bool(columns["output_tokens"].max() >= 0)
        self._has_content = self._has_gap = np.zeros(len(self.latency_ns), bool)
        self._first_token_ns, self._per_token_ns = self.latency_ns, np.zeros(len(self.latency_ns))
        if self.has_tokens:
            first_ns, later_tokens = columns["first_token_ns"], columns["later_tokens"]
            self._has_content = first_ns > 0
            self._has_gap = (columns["last_token_ns"] > first_ns) & (later_tokens > 0)
            # An empty answer has no first token, so the bound applies to its end.
            waited_ns = first_ns - columns["issued_ns"]
            self._first_token_ns = np.where(self._has_content, waited_ns, self.latency_ns)
            self._per_token_ns = (columns["last_token_ns"] - first_ns) / np.maximum(later_tokens, 1)
            counts = columns["output_tokens"]
            if (is_whole := (counts > 1) & ~self._has_gap).mean() > _BUFFERED_SHARE:
                # A buffered stream's tokens may have taken the whole latency between them.
                self._per_token_ns[is_whole] = self.latency_ns[is_whole] / counts[is_whole]

    @property
    def empty_count(self) -> int:
        return int(np.sum(~self._has_content))

    def share_within(self, bounds: Bounds) -> float:
        within = np.ones(len(self.latency_ns), bool)
        for times_ns, bound_ns, *_ in self._bounded(bounds):
            within &= times_ns <= bound_ns
        return float(within.mean())

    def broken_bounds(self, bounds: Bounds, load_flag: str) -> Iterator[InvalidReason]:
        """Judge the pass by bounds on the 99th percentile."""
        for times_ns, bound_ns, rule, name in self._bounded(bounds):
            if (found := distribution(times_ns)) and found["p99"] > bound_ns:
                yield InvalidReason(
                    rule,
                    f"{np.sum(times_ns > bound_ns):,} of {len(times_ns):,} requests exceeded the "
                    f"{bound_ns / 1e6:,g} ms bound on the {name}. Try a lower {load_flag}",
                )

    def tokens(self, requests_per_second: float, client: ClientLog | None, timed: bool) -> Tokens:
        """Return the token figures. `timed` is false in Offline, where all is issued at once."""
        columns = self._columns
        tokens = Tokens(
            per_second=float(columns["output_tokens"].mean()) * requests_per_second,
            counted_by=COUNTERS[int(columns["counter"].max())],
            mean_input=_mean_of_known(columns["input_tokens"]),
            mean_output=_mean_of_known(columns["output_tokens"]),
            mean_cached=_mean_of_known(columns["cached_tokens"]),
        )
        if timed:
            tokens.first_token_ns = distribution(self._first_token_ns[self._has_content])
            tokens.per_output_token_ns = distribution(self._per_token_ns[self._has_gap])
            tokens.chunk_gap_ns = client.chunk_gap_ns if client else None
        return tokens

    def client(self, log: ClientLog, duration_s: float, is_serial: bool, late_ns: float) -> Client:
        """Judge our own client. `late_ns` is by how much LoadGen's thread issued queries late."""
        lag_ns, busy_share = log.lag_ns or {}, min(1, log.cpu_ns / 1e9 / duration_s)
        typical_lag_ns = max(lag_ns.get("p90", 0), late_ns)
        harmless_ns = _HARMLESS_LAG_SHARE * np.quantile(self._first_token_ns, 0.9)
        is_limit = busy_share > (_MOST_OF_A_LATENCY if is_serial else _SATURATED) or (
            typical_lag_ns > max(_HARMLESS_LAG_NS, harmless_ns)
        )
        return Client(lag_ns=lag_ns, busy_share=busy_share, was_the_limit=bool(is_limit))

    def notes_on_streams(self, asked_tokens: int, is_cache_wanted: bool) -> Iterator[str]:
        """Say what a server did that changes the meaning of the token figures."""
        columns, total = self._columns, len(self.latency_ns)
        counts = columns["output_tokens"]
        if empty := self.empty_count:
            yield f"{empty:,} of {total:,} answers were empty, and have no token times"
        if (whole := np.sum((columns["reads"] == 1) & (counts > 1))) > total / 10:
            yield (
                f"{whole:,} of {total:,} answers arrived in one piece, so their first token's "
                "time is the whole answer's, and they have no time per token; check for a proxy "
                "that buffers streams"
            )
        if COUNTERS[columns["counter"].max()] == "chunks":
            yield (
                "the server does not count tokens, so each chunk counts as one, although it may "
                "hold several; give --tokenizer"
            )
        elif np.mean(counts) < 0.95 * asked_tokens:
            yield f"answers had {np.mean(counts):,.1f} tokens on average, not {asked_tokens:,}"
        cached, given = (_mean_of_known(columns[n]) for n in ("cached_tokens", "input_tokens"))
        if cached and given and cached > given / 2 and not is_cache_wanted:
            yield (
                f"the server took {cached:,.0f} of a prompt's {given:,.0f} tokens from its cache, "
                "probably its chat template; use longer prompts to time the prefill"
            )

    def notes_on_load(self, concurrency: int, duration_s: float) -> Iterator[str]:
        """By Little's law, the latencies give the mean number of requests in flight."""
        if (in_flight := self.latency_ns.sum() / 1e9 / duration_s) < _FULL_LOAD * concurrency:
            yield (
                f"only {in_flight:,.1f} of {concurrency:,} requests were in flight on average, as "
                "the pass's start and end are a large part of it; use a longer --duration"
            )

    def _bounded(self, bounds: Bounds) -> list[tuple[Array, float, ValidityRule, str]]:
        every: list[tuple[Array, float, ValidityRule, str]] = [
            (self.latency_ns, bounds.latency_ns, "latency_bound", "latency"),
            (self._first_token_ns, bounds.first_token_ns, "token_bound", "time to first token"),
            (self._per_token_ns, bounds.per_token_ns, "token_bound", "time per output token"),
        ]
        return [each for each in every if each[1]]


def _mean_of_known(counts: Array) -> float | None:
    return float(counts[counts >= 0].mean()) if (counts >= 0).any() else None
