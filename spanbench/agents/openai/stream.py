"""Reads a streamed answer, times each chunk that has content, and counts the tokens."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter_ns
from typing import Any

import aiohttp
import orjson

from spanbench.agents.served.client import error_message
from spanbench.agents.served.exchange import UNKNOWN, Exchange, RequestFailedError

_CLOSING_S = 0.2
"""How long to wait for a response's end after `[DONE]`, so that its connection can be reused."""
_FAILED_ENDINGS = ("error", "abort")

CountTokens = Callable[[str], int]


async def read_stream(
    exchange: Exchange, count_tokens: CountTokens | None, response: aiohttp.ClientResponse
) -> str:
    """Return the answer's text. Some servers send no `[DONE]`, so a finish reason also ends it."""
    if response.content_type == "application/json":
        _refuse_whole_answer(orjson.loads(await response.read()))
    answer, unread, content = _Answer(exchange), b"", response.content
    while not answer.is_done and (data := await content.readany()):
        *lines, unread = (unread + data).split(b"\n")
        answer.add(lines)
    if unread:
        # The last event may lack its line break, or the stream may have been cut in a line.
        with suppress(ValueError):
            answer.add([unread])
    if not (answer.finish_reason or (answer.is_done and exchange.chunks_ns)):
        count = len(exchange.chunks_ns)
        raise RequestFailedError("cut_short", f"the stream ended unfinished after {count} chunks")
    if not content.is_eof():
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_CLOSING_S):
                await content.read()
    answer.count(count_tokens)
    return "".join(answer.texts)


class _Answer:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self.texts: list[str] = []
        self._reasoning: list[str] = []
        self.finish_reason = self._first_text = ""
        self.is_done = self._is_error = False
        self._first_tokens = self._reasoning_tokens = 0

    def add(self, lines: list[bytes]) -> None:
        """Take the lines of server-sent events that have just arrived together."""
        exchange, now_ns = self._exchange, perf_counter_ns()
        chunks_ns = exchange.chunks_ns
        before = len(chunks_ns)
        for line in lines:
            if line.startswith(b"data:"):
                if (data := line[5:].strip()) == b"[DONE]":
                    self.is_done = True
                elif self._is_error:
                    raise _stream_error(data.decode(errors="replace"))
                elif data and self._add_chunk(orjson.loads(data)):
                    chunks_ns.append(now_ns)
            elif line.startswith(b"error:"):
                raise _stream_error(line[6:].decode(errors="replace"))
            elif line.startswith(b"event:"):
                self._is_error = line[6:].strip() == b"error"
        if len(chunks_ns) > before:
            exchange.reads += 1
            if not before:
                if exchange.on_first_token:
                    exchange.on_first_token()
                self._first_text = self._generated()
                # Some servers send their count so far with each chunk.
                self._first_tokens = max(len(chunks_ns), exchange.output_tokens)

    def count(self, count_tokens: CountTokens | None) -> None:
        """Count the answer's tokens if the server did not, and those that came after the first."""
        exchange, chunks = self._exchange, len(self._exchange.chunks_ns)
        if not chunks:
            exchange.output_tokens = max(0, exchange.output_tokens)
            return
        if exchange.output_tokens != UNKNOWN:
            streamed = exchange.output_tokens
            # Hidden reasoning is counted, and is over before the first chunk.
            streamed -= 0 if self._reasoning else self._reasoning_tokens
            # The end token is counted too, and comes after the last chunk with content.
            streamed -= self.finish_reason == "stop" and streamed == chunks + 1
        elif count_tokens:
            streamed = exchange.output_tokens = count_tokens(self._generated())
            exchange.counted_by = "tokenizer"
        else:
            streamed = exchange.output_tokens = chunks
            exchange.counted_by = "chunks"
        first = self._first_tokens
        if count_tokens and streamed > chunks:
            first = max(first, count_tokens(self._first_text))
        exchange.later_tokens = max(0, streamed - first)

    def _generated(self) -> str:
        return "".join(self._reasoning + self.texts)

    def _add_chunk(self, chunk: dict[str, Any]) -> bool:
        """Return whether the chunk has content, which one that only names the role has not."""
        if usage := chunk.get("usage"):
            read_usage(usage, self._exchange)
            details = usage.get("completion_tokens_details") or {}
            self._reasoning_tokens = int(details.get("reasoning_tokens") or 0)
        if chunk.get("error") or chunk.get("object") == "error":
            raise _stream_error(chunk)
        if not (choices := chunk.get("choices")):
            return False
        choice = choices[0]
        if reason := choice.get("finish_reason"):
            if reason in _FAILED_ENDINGS:
                raise _stream_error(f"the finish reason is '{reason}'")
            self.finish_reason = reason
        delta = choice.get("delta") or {}
        if text := delta.get("content") or choice.get("text"):
            self.texts.append(text)
        # A model's reasoning and its calls of tools are generated tokens, but are not its answer.
        elif text := delta.get("reasoning_content") or delta.get("reasoning"):
            self._reasoning.append(text)
        return bool(text or delta.get("tool_calls"))


def read_usage(usage: dict[str, Any], exchange: Exchange) -> None:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    exchange.cached_tokens = UNKNOWN if cached is None else int(cached)
    # Some servers fill in zeros and count nothing.
    exchange.input_tokens = int(usage.get("prompt_tokens") or UNKNOWN)
    exchange.output_tokens = int(usage.get("completion_tokens") or UNKNOWN)


def _refuse_whole_answer(answer: dict[str, Any]) -> None:
    if answer.get("error"):
        raise _stream_error(answer)
    raise RequestFailedError("bad_response", "the server does not stream, so no token can be timed")


def _stream_error(error: object) -> RequestFailedError:
    return RequestFailedError("stream_error", f"the stream held an error: {error_message(error)}")
