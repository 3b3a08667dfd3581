"""The record of one request to a server, and the protocol of the agents that fill it in."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from spanbench.datasets.base import Array

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

REMOTE_DEVICE = "remote"
UNKNOWN = -1
_Result = TypeVar("_Result")


class RequestFailedError(Exception):
    """A request got no whole answer. `cause` is its key in `performance.errors`."""

    def __init__(self, cause: str, detail: str, status: int = 0) -> None:
        super().__init__(detail)
        self.cause, self.status = cause, status

    @property
    def is_refusal(self) -> bool:
        """Whether the server objects to the request itself, so that it would fail again."""
        return 300 <= self.status < 500 and self.status not in (408, 429)


@dataclass(slots=True)
class Exchange:
    """The harness sets the first three fields, and the agent those of the rest that apply."""

    is_unique: bool = False
    """The prompt must differ from every other, so that the server cannot have cached it."""
    traceparent: str | None = None
    on_first_token: Callable[[], None] | None = None

    connected_ns: int = 0
    """When a new connection was ready. Only traced requests record this."""
    chunks_ns: list[int] = field(default_factory=list)
    """When each chunk with content arrived."""
    reads: int = 0
    """In how many pieces the network delivered those chunks."""
    input_tokens: int = UNKNOWN
    output_tokens: int = UNKNOWN
    cached_tokens: int = UNKNOWN
    counted_by: str = "server"
    later_tokens: int = 0
    """How many tokens arrived between the first and the last of `chunks_ns`."""


class Connections(Protocol):
    """The HTTP client of an agent, whose event loop runs on a thread of its own."""

    loop: "AbstractEventLoop"

    def wait_for(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Do `work` on the loop, from another thread, and return its result."""

    async def metrics(self) -> str | None:
        """Return the server's Prometheus metrics, or None if it gave none."""


@runtime_checkable
class Served(Protocol):
    """An agent whose model is behind a server. Its `predict` is only for untimed calls."""

    @property
    def client(self) -> Connections: ...

    notes: list[str]
    negotiated: dict[str, str]
    """The options that the first call showed the server to need, for the later passes."""

    async def submit(self, inputs: Sequence[Array], exchange: Exchange) -> Sequence[Array]:
        """Send one request, once, and return its outputs or raise `RequestFailedError`."""
