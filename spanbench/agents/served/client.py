"""The HTTP client, which talks to one server only and names the cause of every failure."""

import asyncio
import errno
import os
import resource
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import lru_cache
from time import perf_counter_ns
from types import SimpleNamespace
from typing import Any, TypeVar

import aiohttp
import orjson
import uvloop
from yarl import URL

from spanbench.agents.served.exchange import Exchange, RequestFailedError
from spanbench.errors import InputError, RunError, one_line
from spanbench.models.urls import KEY_VARIABLE, metrics_url

UNTIMED_TRIES = 3
_KEEP_ALIVE_S = 1.5
"""A request fails if the server closes its idle connection just then, and some do so after 2 s."""
_METRICS_TIMEOUT = aiohttp.ClientTimeout(total=2)
_MAX_ERROR_BYTES = 20_000
_CLIENT_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)
_JSON = {"Content-Type": "application/json"}

_Result = TypeVar("_Result")
Reader = Callable[[aiohttp.ClientResponse], Awaitable[_Result]]
_parsed = lru_cache(URL)


class Client:
    """It follows no redirect, uses no proxy, and has no limit on the requests in flight."""

    def __init__(
        self,
        url: str,
        timeout_s: float,
        key_variables: Sequence[str] = (),
        keeps_alive: bool = True,
    ) -> None:
        self._url, self._timeout_s = url, timeout_s
        self._key_variables = (KEY_VARIABLE, *key_variables)
        self._key = _read_key(self._key_variables)
        # Each request in flight needs a file descriptor, and the usual limit is 1,024.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self.loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self._session, self._traced_session = self.wait_for(self._open(keeps_alive))

    def wait_for(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    def close(self) -> None:
        self.wait_for(self._close_sessions())
        self.loop.call_soon_threadsafe(self.loop.stop)

    async def check_keep_alive(self, harmless_url: str) -> bool:
        """Return whether the last answer's connection could be used again, and else stop trying.

        llama-server promises to keep a connection, and then closes it after each stream. A request
        that is sent on it in that instant would fail through no fault of the model's.
        """
        exchange = Exchange()
        with suppress(TimeoutError, aiohttp.ClientError):
            async with self._traced_session.get(
                harmless_url, allow_redirects=False, trace_request_ctx=exchange
            ) as response:
                await response.read()
            if not exchange.connected_ns:
                return True
        await self._close_sessions()
        self._session, self._traced_session = await self._open(keeps_alive=False)
        return False

    async def send(
        self,
        url: str,
        body: bytes | None,
        read: Reader[_Result],
        exchange: Exchange | None = None,
        headers: dict[str, str] = _JSON,
    ) -> _Result:
        """POST a body, or GET if there is none, and return what `read` makes of a 200 response."""
        session = self._session
        if exchange and exchange.traceparent:
            session, headers = self._traced_session, headers | {"traceparent": exchange.traceparent}
        try:
            async with session.request(
                "GET" if body is None else "POST",
                _parsed(url),
                data=body,
                headers=headers,
                allow_redirects=False,
                trace_request_ctx=exchange,
            ) as response:
                if response.status != 200:
                    raise await _failure_of_status(response)
                return await read(response)
        except RequestFailedError as failure:
            failure.args = (self._printable(str(failure)),)
            raise
        except (TimeoutError, aiohttp.ClientError) as error:
            cause, detail = self._explain(error)
            raise RequestFailedError(cause, self._printable(detail)) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            detail = f"the answer does not follow the protocol ({one_line(error, 2000)})"
            raise RequestFailedError("bad_response", self._printable(detail)) from None

    async def get_json(self, url: str) -> dict[str, Any]:
        async def read(response: aiohttp.ClientResponse) -> dict[str, Any]:
            return {**orjson.loads(await response.read())}

        return await self.send(url, None, read)

    async def metrics(self) -> str | None:
        with suppress(TimeoutError, aiohttp.ClientError):
            async with self._session.get(
                metrics_url(self._url), allow_redirects=False, timeout=_METRICS_TIMEOUT
            ) as response:
                if response.status == 200:
                    return self._without_key((await response.read()).decode(errors="replace"))
        return None

    def untimed(
        self, attempt: Callable[[], Coroutine[Any, Any, _Result]], notes: list[str]
    ) -> _Result:
        """Make a request that is part of no figure. If it fails, note that and try again."""
        failures: list[RequestFailedError] = []
        while len(failures) < UNTIMED_TRIES and not (failures and failures[-1].is_refusal):
            try:
                result = self.wait_for(attempt())
            except RequestFailedError as failure:
                failures.append(failure)
            else:
                notes += (f"an untimed request was sent again, as {each}" for each in failures)
                return result
        last = failures[-1]
        if last.status in (401, 403):
            state = "check the key in" if self._key else "put its key in"
            raise InputError(f"{last}; {state} the variable {' or '.join(self._key_variables)}")
        if last.is_refusal:
            raise InputError(f"{last}; check the URL, the options and the inputs") from last
        raise RunError(f"{UNTIMED_TRIES} requests in a row failed ({last.cause}): {last}") from last

    async def _close_sessions(self) -> None:
        await self._traced_session.close()
        await self._session.close()

    async def _open(self, keeps_alive: bool) -> tuple[aiohttp.ClientSession, aiohttp.ClientSession]:
        """Return two sessions with the same connections. Only the second pays for callbacks."""
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_create_end.append(_note_connection)
        shared: dict[str, Any] = {
            "connector": aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
            if keeps_alive
            else aiohttp.TCPConnector(limit=0, force_close=True),
            "timeout": aiohttp.ClientTimeout(total=self._timeout_s),
            "cookie_jar": aiohttp.DummyCookieJar(),
            # A compressor would hold tokens back.
            "headers": {"Accept-Encoding": "identity"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        }
        traced = aiohttp.ClientSession(**shared, connector_owner=False, trace_configs=[tracing])
        return aiohttp.ClientSession(**shared), traced

    def _explain(self, error: Exception) -> tuple[str, str]:
        if isinstance(error, TimeoutError):
            return "stall", f"there was no whole answer within --timeout, {self._timeout_s:g} s"
        if getattr(error, "errno", None) in _CLIENT_LIMITS:
            return "client_limit", f"this machine can open no more connections ({one_line(error)})"
        if isinstance(error, aiohttp.ClientConnectorError):
            place = f"{error.host}:{error.port}"
            if error.errno == errno.ECONNREFUSED:
                return "connection_refused", f"{place} refused the connection; is the server up?"
            return "unreachable", f"{place} cannot be reached ({one_line(error.os_error)})"
        if isinstance(error, aiohttp.ClientResponseError):
            return "bad_response", f"the answer is not HTTP ({error.message})"
        return "cut_short", "the connection was closed before the answer was whole"

    def _printable(self, text: str) -> str:
        """Return a server's words on one short line. They may repeat the key that it was sent."""
        line = "".join(filter(str.isprintable, " ".join(self._without_key(text).split())))
        return line if len(line) <= 300 else f"{line[:300]}..."

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def error_message(error: object) -> str:
    """Return the words in an error's JSON, which each server nests in its own way."""
    if isinstance(error, dict):
        for key in ("error", "message", "detail"):
            if error.get(key):
                return error_message(error[key])
    return str(error)


async def _failure_of_status(response: aiohttp.ClientResponse) -> RequestFailedError:
    status, words = response.status, ""
    with suppress(TimeoutError, aiohttp.ClientError):
        words = (await response.read())[-_MAX_ERROR_BYTES:].decode(errors="replace").strip()
    with suppress(ValueError):
        words = error_message(orjson.loads(words))
    if words.startswith("Traceback"):
        words = words.splitlines()[-1]
    if 300 <= status < 400:
        words = f"it redirects to {response.headers.get('Location')}, and no redirect is followed"
    detail = f"the server answered {status} {response.reason}" + (words and f": {words}")
    return RequestFailedError(f"http_{status}", detail, status)


async def _note_connection(_: object, context: SimpleNamespace, __: object) -> None:
    context.trace_request_ctx.connected_ns = perf_counter_ns()


def _read_key(variables: Sequence[str]) -> str:
    for variable in variables:
        if key := os.environ.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"the variable {variable} holds more than a key; set it again")
            return key
    return ""
