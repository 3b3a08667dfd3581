"""A stand-in for OpenAI and KServe v2 servers, with known delays and faults.

Start it with `mock_server(first_token_ms=50)`, or with
`python -m tests.serving.mock --port 8000 --first-token-ms 50`. `Behaviour` lists the options.
Its KServe model, `/v2/models/mock`, doubles its first input. A token of a prompt is a word.
"""

import argparse
import asyncio
import itertools
import json
import os
import select
import selectors
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, fields
from http import HTTPStatus
from pathlib import Path

import numpy as np
import uvloop

FAULTS = ("429", "500", "stream_error", "cut", "ended_early", "stall", "redirect", "close")
DTYPES = {"FP16": "f2", "FP32": "f4", "FP64": "f8", "INT32": "i4", "INT64": "i8", "UINT8": "u1"}
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
STREAM_END = b"0\r\n\r\n"


@dataclass(frozen=True)
class Behaviour:
    first_token_ms: float = 0.0
    """This is also the time of an answer that is not streamed. The role chunk comes at once."""
    per_token_ms: float = 0.0
    tokens: int = 16
    """The length of an answer, unless the request sets `max_tokens`."""
    tokens_per_chunk: int = 1
    first_chunk_tokens: int = 1
    """A chunk is sent when its last token is due, so more than one delays the first chunk."""
    slots: int = 0
    """Requests beyond this many wait in a queue. Zero means no limit."""
    usage: bool = True
    done: bool = True
    reject_ignore_eos: bool = False
    closes_after_stream: bool = False
    """Like llama-server, close the connection just after each stream, without saying so."""
    prefix_cache: bool = False
    api_key: str = ""
    models: str = "mock"
    """The names that `/v1/models` lists, separated by commas."""
    metadata_inputs: bool = True
    binary: bool = True
    """Without this, binary tensors get a 500, as they do from MLServer."""
    metrics: bool = True
    fault: str = ""
    """One of `FAULTS`, or several with commas, which take turns.

    `cut` drops the connection, and `ended_early` ends the body properly but too soon.
    """
    fault_after: int = 0
    """This many inference requests succeed before the first fault."""
    fault_every: int = 1
    redirect_to: str = ""
    instant: bool = False
    """Give every POST the same `tokens` at once, and neither read nor log it."""


def event(value):
    data = b"data: %b\n\n" % (value if isinstance(value, bytes) else json.dumps(value).encode())
    return b"%x\r\n%b\r\n" % (len(data), data)


def reply(status, body, headers=None):
    kind = "text/plain; version=0.0.4" if isinstance(body, str) else "application/json"
    if not isinstance(body, bytes):
        body = (body if isinstance(body, str) else json.dumps(body)).encode()
    headers = {"Content-Type": kind, "Content-Length": len(body)} | (headers or {})
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{lines}\r\n".encode() + body


def error(status, message):
    return {"error": {"code": status, "message": message, "type": "mock_error"}}


class Chunks:
    """The parts of a streamed answer."""

    def __init__(self, is_chat):
        self.is_chat = is_chat
        kind = "chat.completion.chunk" if is_chat else "text_completion"
        self.common = {"id": "mock-1", "object": kind, "created": 1, "model": "mock"}
        self.opening = STREAM_HEAD + (self.choice("", role="assistant") if is_chat else b"")
        self.known = {}

    def choice(self, text, finish_reason=None, **delta):
        content = {"delta": delta | {"content": text}} if self.is_chat else {"text": text}
        choice = {"index": 0, **content, "finish_reason": finish_reason}
        return event(self.common | {"choices": [choice]})

    def words(self, count):
        if count not in self.known:
            self.known[count] = self.choice(" word" * count)
        return self.known[count]

    def closing(self, usage, done):
        counts = event(self.common | {"choices": [], "usage": usage}) if usage else b""
        return self.choice("", "length") + counts + (event(b"[DONE]") if done else b"") + STREAM_END


CHAT, COMPLETION = Chunks(is_chat=True), Chunks(is_chat=False)


def usage_of(prompt_tokens, tokens):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
    return counts | {"total_tokens": prompt_tokens + tokens}


def prompt_words(body):
    parts = [message["content"] for message in body.get("messages", [])] or [body["prompt"]]
    texts = [p if isinstance(p, str) else " ".join(x["text"] for x in p) for p in parts]
    return " ".join(texts).split()


def embeddings(body):
    texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
    vectors = [np.random.default_rng(zlib.crc32(text.encode())).random(8) for text in texts]
    data = [{"index": i, "embedding": vector.tolist()} for i, vector in enumerate(vectors)]
    count = sum(len(text.split()) for text in texts)
    return reply(200, {"data": data, "usage": {"prompt_tokens": count, "total_tokens": count}})


def doubled(body, binary_data):
    tensor = body["inputs"][0]
    size = tensor.get("parameters", {}).get("binary_data_size")
    dtype = DTYPES[tensor["datatype"]]
    x = np.frombuffer(binary_data[:size], dtype) if size else np.array(tensor["data"], dtype)
    y = 2 * x.reshape(tensor["shape"])
    output = {"name": "y", "shape": list(y.shape), "datatype": tensor["datatype"]}
    wishes = [part.get("parameters", {}) for part in (body, *body.get("outputs", []))]
    if not any(wish.get("binary_data_output") or wish.get("binary_data") for wish in wishes):
        output["data"] = y.ravel().tolist()
        return reply(200, {"model_name": "mock", "outputs": [output]})
    output["parameters"] = {"binary_data_size": y.nbytes}
    head = json.dumps({"model_name": "mock", "outputs": [output]}).encode()
    kind = {"Content-Type": "application/octet-stream"}
    return reply(200, head + y.tobytes(), kind | {"Inference-Header-Content-Length": len(head)})


async def sleep_until(deadline):
    if (left := deadline - time.monotonic()) > 0:
        await asyncio.sleep(left)


class Server:
    def __init__(self, behaviour, log):
        self.behaviour, self.log = behaviour, log
        self.slots = asyncio.Semaphore(behaviour.slots) if behaviour.slots else nullcontext()
        self.inferences = self.in_flight = 0
        self.prefixes, self.transports = set(), set()
        self.faults, self.listener = itertools.cycle(behaviour.fault.split(",")), None
        closing = CHAT.closing(usage_of(1, behaviour.tokens), done=True)
        self.instant_answer = CHAT.opening + CHAT.words(1) * behaviour.tokens + closing

    async def answer(self, transport, head, content, received):
        first_line, *lines = head.decode("latin-1").split("\r\n")
        method, path, _ = first_line.split()
        headers = {k.lower(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
        entry = {"method": method, "path": path, "headers": headers, "received": received}
        key = self.behaviour.api_key
        try:
            if key and headers.get("authorization") != f"Bearer {key}":
                # OpenAI too repeats a wrong key, or part of it, in its refusal.
                refusal = f"Incorrect API key provided: {headers.get('authorization')}"
                transport.write(reply(401, error(401, refusal)))
            elif method == "GET":
                transport.write(self.page(path))
            else:
                await self.infer(transport, entry, content)
        except (KeyError, TypeError, ValueError) as problem:
            transport.write(reply(400, error(400, repr(problem))))
        finally:
            self.log.write(json.dumps(entry) + "\n")

    def page(self, path):
        behaviour = self.behaviour
        if path == "/v1/models":
            models = [{"id": name, "object": "model"} for name in behaviour.models.split(",")]
            return reply(200, {"object": "list", "data": models})
        if path == "/v2/models/mock":
            x, y = ({"name": name, "datatype": "FP32", "shape": [-1, 4]} for name in "xy")
            x, y = ([x], [y]) if behaviour.metadata_inputs else ([], [])
            return reply(200, {"name": "mock", "platform": "mock", "inputs": x, "outputs": y})
        if path in ("/health", "/v2", "/v2/health/ready", "/v2/models/mock/ready"):
            return reply(200, {"name": "mock"})
        if path == "/metrics" and behaviour.metrics:
            running = min(self.in_flight, behaviour.slots or self.in_flight)
            gauges = {
                "vllm:num_requests_running": running,
                "vllm:num_requests_waiting": self.in_flight - running,
                "vllm:kv_cache_usage_perc": running / (behaviour.slots or 1000),
            }
            lines = (f'# TYPE {k} gauge\n{k}{{model_name="mock"}} {v}\n' for k, v in gauges.items())
            return reply(200, "".join(lines))
        return reply(404, error(404, f"There is no {path}."))

    async def infer(self, transport, entry, content):
        behaviour, path = self.behaviour, entry["path"]
        json_size = int(entry["headers"].get("inference-header-content-length", len(content)))
        entry["body"] = body = json.loads(content[:json_size])
        if behaviour.reject_ignore_eos and "ignore_eos" in body:
            detail = "Unexpected keys in the request: {'ignore_eos'}"
            return transport.write(reply(422, {"detail": detail}))
        if json_size < len(content) and not behaviour.binary:
            return transport.write(reply(500, "Internal Server Error"))

        self.inferences += 1
        past = self.inferences - behaviour.fault_after
        is_due = past > 0 and past % behaviour.fault_every == 0
        entry["fault"] = fault = next(self.faults) if is_due else ""
        if fault in ("429", "500"):
            return transport.write(reply(int(fault), error(int(fault), "The mock failed.")))
        if fault == "redirect":
            return transport.write(reply(307, {}, {"Location": behaviour.redirect_to + path}))
        if fault == "close":
            self.listener.close()
            for other in list(self.transports):
                other.abort()
            return None

        self.in_flight += 1
        entry["in_flight"] = self.in_flight
        try:
            if path in ("/v1/chat/completions", "/v1/completions"):
                return await self.stream(transport, entry)
            if path == "/v1/embeddings":
                return await self.send_whole(transport, entry, embeddings(body))
            if path == "/v2/models/mock/infer":
                return await self.send_whole(transport, entry, doubled(body, content[json_size:]))
            return transport.write(reply(404, error(404, f"There is no {path}.")))
        finally:
            self.in_flight -= 1

    def start_time(self, entry):
        entry["started"] = time.monotonic() if self.behaviour.slots else entry["received"]
        return entry["started"]

    async def send_whole(self, transport, entry, answer):
        async with self.slots:
            await sleep_until(self.start_time(entry) + self.behaviour.first_token_ms / 1000)
            if entry["fault"] == "stall":
                await asyncio.Future()
            elif entry["fault"] == "stream_error":
                transport.write(reply(200, {"error": "The mock failed."}))
            elif entry["fault"]:
                transport.write(answer[:-10])
                transport.close()
            else:
                entry["sent"] = [time.monotonic()]
                transport.write(answer)

    async def stream(self, transport, entry):
        behaviour, body = self.behaviour, entry["body"]
        if not body["stream"]:
            raise ValueError("The mock only streams.")
        chunks = CHAT if "messages" in body else COMPLETION
        count = body.get("max_completion_tokens") or body.get("max_tokens") or behaviour.tokens
        words = prompt_words(body)
        entry["usage"] = usage = usage_of(len(words), count)
        if behaviour.prefix_cache:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_count(words)}
        transport.write(chunks.opening)
        entry["sent"] = []
        async with self.slots:
            first, sent = self.start_time(entry) + behaviour.first_token_ms / 1000, 0
            while sent < count:
                size = behaviour.tokens_per_chunk if sent else behaviour.first_chunk_tokens
                size = min(size, count - sent)
                sent += size
                await sleep_until(first + (sent - 1) * behaviour.per_token_ms / 1000)
                if transport.is_closing():
                    return None
                entry["sent"].append(time.monotonic())
                transport.write(chunks.words(size))
                if entry["fault"]:
                    return await self.break_stream(transport, entry["fault"])
        wants_usage = behaviour.usage and body.get("stream_options", {}).get("include_usage")
        transport.write(chunks.closing(usage if wants_usage else None, behaviour.done))
        if behaviour.closes_after_stream:
            transport.pause_reading()
            asyncio.get_running_loop().call_later(0.01, transport.close)
        return None

    async def break_stream(self, transport, fault):
        if fault == "stream_error":
            transport.write(event(error(500, "The mock failed.")) + event(b"[DONE]") + STREAM_END)
        elif fault == "ended_early":
            transport.write(STREAM_END)
        elif fault == "cut":
            transport.close()
        else:
            await asyncio.Future()

    def cached_count(self, words):
        prefix, cached = 0, 0
        for word in words:
            prefix = hash((prefix, word))
            cached += prefix in self.prefixes
            self.prefixes.add(prefix)
        return cached


class Connection(asyncio.Protocol):
    def __init__(self, server):
        self.server, self.buffer, self.task = server, b"", None

    def connection_made(self, transport):
        self.transport = transport
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.server.transports.add(transport)

    def connection_lost(self, _):
        self.server.transports.discard(self.transport)
        if self.task:
            self.task.cancel()

    def data_received(self, data):
        self.buffer += data
        head, is_whole, content = self.buffer.partition(b"\r\n\r\n")
        length = head.lower().partition(b"\r\ncontent-length:")[2].partition(b"\r\n")[0]
        if not is_whole or len(content) < int(length or 0):
            return
        self.buffer = b""
        if self.server.behaviour.instant and head.startswith(b"POST"):
            self.transport.write(self.server.instant_answer)
        else:
            answer = self.server.answer(self.transport, head, content, time.monotonic())
            self.task = asyncio.create_task(answer)


class ExactSelector(selectors.DefaultSelector):
    """Waits with `select`, because epoll and uvloop round a timeout to whole milliseconds."""

    def select(self, timeout=None):
        if timeout:
            select.select([self.fileno()], [], [], timeout)
        return super().select(None if timeout is None else 0)


async def serve(behaviour, port, log):
    server = Server(behaviour, log)
    server.listener = await asyncio.get_running_loop().create_server(
        lambda: Connection(server), "127.0.0.1", port, backlog=4096
    )
    print(f"http://127.0.0.1:{server.listener.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.Future()


@dataclass(frozen=True)
class Mock:
    address: str
    pid: int
    log: Path

    @property
    def openai(self):
        return f"{self.address}/v1"

    @property
    def kserve(self):
        return f"{self.address}/v2/models/mock"

    def requests(self):
        """The requests that have ended. `received`, `started` and `sent` are monotonic seconds."""
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]

    def inferences(self):
        return [request for request in self.requests() if "fault" in request]


@contextmanager
def mock_server(port=0, **options):
    """Run a mock with the fields of `Behaviour`, by default on a free port."""
    flags = [
        f"--{name.replace('_', '-')}={int(value) if isinstance(value, bool) else value}"
        for name, value in asdict(Behaviour(**options)).items()
    ]
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as log:
        command = [sys.executable, "-P", __file__, f"--port={port}", f"--log={log.name}", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                address = process.stdout.readline().strip()
                assert address, "The mock server did not start."
                yield Mock(address, process.pid, Path(log.name))
            finally:
                process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--log", type=Path, default=os.devnull)
    for field in fields(Behaviour):
        kind = (
            {"type": int, "nargs": "?", "const": 1} if field.type is bool else {"type": field.type}
        )
        flag = f"--{field.name.replace('_', '-')}"
        parser.add_argument(flag, default=field.default, **kind)
    options = vars(parser.parse_args())
    port, log = options.pop("port"), options.pop("log")
    behaviour = Behaviour(**options)
    if not set(behaviour.fault.split(",")) <= {"", *FAULTS}:
        parser.error(f"the faults are {', '.join(FAULTS)}")
    loop = (
        uvloop.new_event_loop() if behaviour.instant else asyncio.SelectorEventLoop(ExactSelector())
    )
    with log.open("a", buffering=1) as file:
        loop.run_until_complete(serve(behaviour, port, file))


if __name__ == "__main__":
    main()
