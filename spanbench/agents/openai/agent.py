"""The agent for a server's chat, completions and embeddings APIs."""

import base64
import itertools
import random
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache, partial
from typing import Any

import aiohttp
import numpy as np
import orjson

from spanbench.agents.base import ModelRequest
from spanbench.agents.openai.stream import CountTokens, read_stream, read_usage
from spanbench.agents.served.client import Client
from spanbench.agents.served.exchange import REMOTE_DEVICE, Exchange, RequestFailedError
from spanbench.conf.option_values import switch
from spanbench.datasets.base import Array
from spanbench.datasets.language.text import load_tokenizer
from spanbench.datasets.language.unique_words import unique_words, with_opening
from spanbench.errors import InputError, unknown_name
from spanbench.models.artifact import Artifact
from spanbench.models.urls import API_PATHS, EMBEDDINGS, TEXT_API, split_api
from spanbench.store.cache import fingerprint

_KEY_VARIABLES = ("OPENAI_API_KEY",)
_CACHED_BODIES = 20_000
_OPTIONAL_FIELDS = {
    "min_tokens": "",
    "ignore_eos": "so answers may be shorter than asked for",
    "stream_options": "so it may not count the tokens",
    "temperature": "so it may sample, and answer differently each time",
    "encoding_format": "so embeddings come as JSON numbers",
}
"""The fields that some servers refuse, each with what follows from leaving it out."""


def describe(url: str, request: ModelRequest) -> Artifact:
    """Ask the server which models it has, and choose one."""
    base, _ = split_api(url, request.options.get("api"))
    name, notes = request.options.get("model"), list[str]()
    with closing(Client(url, request.timeout, _KEY_VARIABLES)) as client:
        names = client.untimed(partial(_model_names, client, base, bool(name)), notes)
    if name is None:
        if len(names) != 1:
            listed = f"{len(names)} models ({', '.join(names):.300})" if names else "no model"
            raise InputError(f"the server lists {listed}; choose one with --option model=NAME")
        name = names[0]
    elif names and name not in names:
        notes.append(
            f"the server may answer with another model: {unknown_name('model', name, names)}"
        )
    return Artifact(TEXT_API, url, name, fingerprint=fingerprint(base, name), notes=tuple(notes))


async def _model_names(client: Client, base: str, may_be_absent: bool) -> list[str]:
    try:
        listed = await client.get_json(f"{base}/models")
    except RequestFailedError as failure:
        if may_be_absent and failure.status:
            return []
        if failure.status == 404:
            failure.args = (f"{base}/models was not found, and --option model names none",)
        raise
    return [str(each.get("id")) for each in listed.get("data") or () if isinstance(each, dict)]


class OpenAiAgent:
    device, dtype = REMOTE_DEVICE, None

    def __init__(self, request: ModelRequest) -> None:
        model, options = request.model, request.options
        base, self._api = split_api(model.path, options.get("api"))
        self._url = base + API_PATHS[self._api]
        self._models_url, self._knows_keep_alive = f"{base}/models", "keep_alive" in options
        keeps_alive = not self._knows_keep_alive or switch(options, "keep_alive")
        self.client = Client(model.path, request.timeout, _KEY_VARIABLES, keeps_alive)
        self.notes: list[str] = []
        self.negotiated: dict[str, str] = {}
        self.output_names = ["embedding"] if self._api == EMBEDDINGS else ["text", "text_bytes"]
        self._own_fields, self._extra = _fields(model, self._api), _extra_fields(options)
        self._count_tokens = _token_counter(model.tokenizer) if model.tokenizer else None
        self._reuses_prompts = switch(options, "reuse_prompts")
        # Each pass starts somewhere else, because the server's cache outlives a pass.
        self._serials = itertools.count(random.SystemRandom().getrandbits(32))
        self._body_of = lru_cache(_CACHED_BODIES)(self._encode)

    def predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        client = self.client
        outputs = client.untimed(partial(self._negotiate, inputs), self.notes)
        if not self._knows_keep_alive:
            self._knows_keep_alive = True
            is_kept = client.wait_for(client.check_keep_alive(self._models_url))
            self.negotiated["keep_alive"] = str(is_kept)
            if not is_kept:
                self.notes.append("the server closes each connection, so every request opens one")
        return outputs

    async def submit(self, inputs: Sequence[Array], exchange: Exchange) -> Sequence[Array]:
        samples = inputs[0].tolist()
        if self._api == EMBEDDINGS:
            texts = [self._text(sample, exchange) for sample in samples]
            body = self._with_fields(input=texts).encode()
            read = partial(_read_embeddings, len(texts), exchange)
            return [await self.client.send(self._url, body, read, exchange)]
        (sample,) = samples
        body = with_opening(self._body_of(sample), self._opening(exchange)).encode()
        read_text = partial(read_stream, exchange, self._count_tokens)
        text = await self.client.send(self._url, body, read_text, exchange)
        answer = np.frombuffer(text.encode(), np.uint8)
        return answer[None], np.array([len(answer)])

    async def _negotiate(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Send a request, and leave out for good each optional field that the server objects to."""
        while True:
            try:
                return await self.submit(inputs, Exchange())
            except RequestFailedError as failure:
                sent = [n for n in _OPTIONAL_FIELDS if n in self._own_fields.keys() - self._extra]
                refused = [name for name in sent if name in str(failure)]
                if failure.status not in (400, 422):
                    raise
                if "max_completion_tokens" in str(failure) and "max_tokens" not in self._extra:
                    limit = self._own_fields.get("max_tokens")
                    self._extra |= {"max_tokens": None, "max_completion_tokens": limit}
                elif not refused:
                    raise
            for name in refused:
                self._extra[name] = None
                if consequence := _OPTIONAL_FIELDS[name]:
                    self.notes.append(f"the server refuses {name}, {consequence}")
            self.negotiated["extra"] = orjson.dumps(self._extra).decode()
            self._body_of.cache_clear()

    def _opening(self, exchange: Exchange) -> str | None:
        is_unique = exchange.is_unique and not self._reuses_prompts
        return unique_words(next(self._serials)) if is_unique else None

    def _text(self, sample: str, exchange: Exchange) -> str:
        return with_opening(self._plain(orjson.loads(sample)), self._opening(exchange))

    def _encode(self, sample: str) -> str:
        prompt = orjson.loads(sample)
        if self._api != "chat":
            return self._with_fields(prompt=self._plain(prompt))
        is_text = isinstance(prompt, str)
        return self._with_fields(
            messages=[{"role": "user", "content": prompt}] if is_text else prompt
        )

    def _plain(self, prompt: object) -> str:
        if not isinstance(prompt, str):
            raise InputError(f"the {self._api} API takes no chat messages; use --option api=chat")
        return prompt

    def _with_fields(self, **prompt: object) -> str:
        fields = prompt | self._own_fields | self._extra
        sent = {name: value for name, value in fields.items() if value is not None}
        return orjson.dumps(sent).decode()


def _token_counter(path: str) -> CountTokens:
    tokenizer = load_tokenizer(path, "counting tokens")
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))


def _fields(model: Artifact, api: str) -> dict[str, Any]:
    if api == EMBEDDINGS:
        return {"model": model.entry, "encoding_format": "base64"}
    generation = model.generation
    assert generation
    if generation.num_beams > 1:
        raise InputError("the OpenAI API has no beam search; use --option num_beams=1")
    fields = {
        "model": model.entry,
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": 0,
        "max_tokens": generation.max_new_tokens,
    }
    if generation.min_new_tokens:
        fields["min_tokens"] = generation.min_new_tokens
    if generation.min_new_tokens == generation.max_new_tokens:
        fields["ignore_eos"] = True
    return fields


def _extra_fields(options: dict[str, str]) -> dict[str, Any]:
    try:
        extra: dict[str, Any] = {**orjson.loads(options.get("extra", "{}"))}
    except (ValueError, TypeError):
        raise InputError(
            """--option extra takes a JSON object, as in extra='{"top_k": 1}'"""
        ) from None
    if extra.get("n", 1) != 1 or not extra.get("stream", True):
        raise InputError("--option extra: each request streams one answer; remove n and stream")
    return extra


async def _read_embeddings(
    count: int, exchange: Exchange, response: aiohttp.ClientResponse
) -> Array:
    answer = orjson.loads(await response.read())
    read_usage(answer.get("usage") or {}, exchange)
    rows = [each["embedding"] for each in sorted(answer["data"], key=lambda e: e.get("index", 0))]
    if len(rows) != count:
        raise ValueError(f"it has {len(rows)} embeddings for {count} texts")
    if isinstance(rows[0], str):
        rows = [np.frombuffer(base64.b64decode(row), "<f4") for row in rows]
    return np.array(rows, np.float32)
