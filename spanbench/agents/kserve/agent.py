"""The agent for a model that is served with the v2 inference protocol."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp

from spanbench.agents.base import ModelRequest
from spanbench.agents.kserve import tensors
from spanbench.agents.served.client import Client
from spanbench.agents.served.exchange import REMOTE_DEVICE, Exchange, RequestFailedError
from spanbench.datasets.base import Array
from spanbench.errors import InputError, one_line
from spanbench.models.artifact import Artifact
from spanbench.models.signature import BatchedInput, with_signature
from spanbench.models.urls import TENSOR_API, model_url, url_name
from spanbench.store.cache import fingerprint

_ENCODERS = {"binary": tensors.binary_request, "json": tensors.json_request}
_BINARY_TRIES = 2
"""One failure may be chance, and would otherwise slow every request of the run."""


def describe(url: str, request: ModelRequest) -> Artifact:
    """Read the model's inputs from the server's metadata, if it has them."""
    url, notes = model_url(url), list[str]()
    with closing(Client(url, request.timeout)) as client:
        metadata = client.untimed(partial(client.get_json, url), notes)
        largest = client.wait_for(_largest_batch(client, url, metadata))
    artifact = Artifact(
        TENSOR_API,
        url,
        url_name(url),
        max_batch_size=largest,
        fingerprint=fingerprint(url, metadata),
    )
    try:
        inputs = [_declared_input(each) for each in metadata.get("inputs") or ()]
        names = tuple(str(each["name"]) for each in metadata.get("outputs") or ())
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{url} gives no v2 model metadata ({one_line(error)})") from None
    artifact = replace(artifact, notes=tuple(notes), output_names=names)
    # The inputs' type says nothing of the one that the server computes in.
    return replace(with_signature(artifact, inputs, None), dtype=None) if inputs else artifact


def _declared_input(tensor: dict[str, Any]) -> BatchedInput:
    name, datatype = tensor["name"], tensor["datatype"]
    shape = tuple(
        int(length) if int(length) >= 0 else f"{name}[{axis}]" if axis else "batch"
        for axis, length in enumerate(tensor["shape"])
    )
    return BatchedInput(name, shape, tensors.DTYPES.get(datatype, datatype))


async def _largest_batch(client: Client, url: str, metadata: dict[str, Any]) -> int | None:
    """Return the limit in Triton's configuration, which the protocol's own metadata lacks."""
    if metadata.get("platform") and metadata.get("inputs"):
        with suppress(RequestFailedError):
            size = (await client.get_json(f"{url}/config")).get("max_batch_size")
            return size if isinstance(size, int) and size > 0 else None
    return None


class KServeAgent:
    device, dtype = REMOTE_DEVICE, None

    def __init__(self, request: ModelRequest) -> None:
        model = request.model
        self._format = request.options.get("tensors")
        if self._format not in (None, *_ENCODERS):
            raise InputError(f"--option tensors takes binary or json, not '{self._format}'")
        self._url = f"{model.path}/infer"
        self._inputs = [(spec.name, tensors.DATATYPES[spec.dtype]) for spec in model.inputs]
        self.client = Client(model.path, request.timeout)
        self.notes: list[str] = []
        self.negotiated: dict[str, str] = {}
        self.output_names = list(model.output_names)

    def predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self.client.untimed(partial(self._negotiate, inputs), self.notes)

    async def submit(self, inputs: Sequence[Array], exchange: Exchange) -> Sequence[Array]:
        return await self._send(self._format or "binary", inputs, exchange)

    async def _negotiate(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Send a request. The first one finds out whether the server takes binary tensors."""
        if self._format:
            return await self.submit(inputs, Exchange())
        for chosen in (*["binary"] * _BINARY_TRIES, "json"):
            try:
                outputs = await self._send(chosen, inputs, Exchange())
            except RequestFailedError as failure:
                if chosen == "json" or not failure.status:
                    raise
            else:
                break
        self._format = self.negotiated["tensors"] = chosen
        if chosen == "json":
            self.notes.append("the server refuses binary tensors, so the times include JSON's cost")
        return outputs

    async def _send(self, chosen: str, inputs: Sequence[Array], exchange: Exchange) -> list[Array]:
        body, headers = _ENCODERS[chosen](self._inputs, inputs)
        return await self.client.send(self._url, body, self._read, exchange, headers)

    async def _read(self, response: aiohttp.ClientResponse) -> list[Array]:
        length = response.headers.get(tensors.HEADER_LENGTH)
        outputs = tensors.read_outputs(await response.read(), int(length) if length else None)
        # The protocol does not fix the order of outputs, and answers are made from the first.
        self.output_names = self.output_names or list(outputs)
        return [outputs[name] for name in self.output_names]
