"""The protocols of served models, on bytes that are written out here."""

import asyncio
import json
import struct

import numpy as np
import pytest

from spanbench.agents.kserve import tensors
from spanbench.agents.openai.stream import read_stream
from spanbench.agents.served.exchange import Exchange, RequestFailedError
from spanbench.errors import InputError
from spanbench.models import urls


class Response:
    content_type = "text/event-stream"

    def __init__(self, pieces):
        self.content, self._pieces = self, list(pieces)

    async def readany(self):
        return self._pieces.pop(0) if self._pieces else b""

    def is_eof(self):
        return True


def chunk(finish_reason=None, **delta):
    choices = [{"delta": delta, "finish_reason": finish_reason}]
    return b"data: " + json.dumps({"choices": choices}, ensure_ascii=False).encode() + b"\n\n"


def read(*pieces, count_tokens=None):
    exchange = Exchange()
    return asyncio.run(read_stream(exchange, count_tokens, Response(pieces))), exchange


ROLE, STOP, DONE = chunk(role="assistant", content=""), chunk("stop"), b"data: [DONE]\n\n"
USAGE = (
    b'data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5,'
    b' "prompt_tokens_details": {"cached_tokens": 0}}}\n\n'
)
WHOLE = ROLE + b": keep-alive\n\n" + chunk(content="é") + chunk(content="🙂") + STOP + USAGE + DONE


@pytest.mark.parametrize(
    "stream",
    [
        WHOLE,
        WHOLE.replace(b"\n", b"\r\n"),
        WHOLE.replace(b"data: ", b"data:"),
        WHOLE[: -len(DONE) - 2],
    ],
)
@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_a_stream_reads_alike_however_it_is_split_and_ended(stream, size):
    text, exchange = read(*(stream[at : at + size] for at in range(0, len(stream), size)))
    assert text == "é🙂"
    assert len(exchange.chunks_ns) == 2
    assert (exchange.input_tokens, exchange.output_tokens, exchange.cached_tokens) == (9, 5, 0)


def test_reasoning_is_timed_but_is_not_the_answer():
    text, exchange = read(ROLE, chunk(reasoning_content="hm"), chunk(content="yes"), STOP)
    assert (text, exchange.output_tokens, len(exchange.chunks_ns)) == ("yes", 2, 2)


def usage(tokens, reasoning=0):
    counts = {"completion_tokens": tokens}
    counts["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    return b"data: " + json.dumps({"usage": counts}).encode() + b"\n\n"


ONE, THREE, FULL = chunk(content=" a"), chunk(content=" a b c"), chunk("length")


@pytest.mark.parametrize(
    ("first", "ending", "has_tokenizer", "total"),
    [
        pytest.param(ONE, FULL + usage(3), False, 3, id="one token"),
        pytest.param(ONE * 3, FULL + usage(5), False, 5, id="chunks that arrive together"),
        pytest.param(THREE, FULL + usage(5), True, 5, id="a chunk that the tokenizer counts"),
        pytest.param(THREE, STOP, True, 5, id="no usage"),
        pytest.param(THREE + usage(3), FULL + usage(5), False, 5, id="a running count"),
        pytest.param(ONE, STOP + usage(4), False, 4, id="an end token"),
        pytest.param(ONE, STOP + usage(93, reasoning=90), False, 93, id="hidden reasoning"),
        pytest.param(chunk(reasoning="hm"), STOP + usage(3, 1), False, 3, id="shown reasoning"),
    ],
)
def test_the_time_per_token_is_shared_among_the_tokens_that_came_later(
    first, ending, has_tokenizer, total
):
    count_words = (lambda text: len(text.split())) if has_tokenizer else None
    _, exchange = read(ROLE, first, ONE, ONE, ending, count_tokens=count_words)
    assert (exchange.output_tokens, exchange.later_tokens) == (total, 2)


def test_an_empty_answer_does_not_hide_that_the_server_counts_tokens():
    _, exchange = read(ROLE, STOP + usage(0))
    assert (exchange.output_tokens, exchange.counted_by) == (0, "server")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (b"", "cut_short"),
        (b'data: {"choices": [{"del', "cut_short"),
        (b'data: {"error": {"message": "no memory"}}\n\n' + DONE, "stream_error"),
        (b'data: {"object": "error", "message": "no memory"}\n\n' + DONE, "stream_error"),
        (b'event: error\ndata: {"message": "no memory"}\n\n' + DONE, "stream_error"),
        (b'error: {"message": "no memory"}\n\n' + DONE, "stream_error"),
        (chunk("abort") + DONE, "stream_error"),
    ],
)
def test_a_stream_that_goes_wrong_after_some_content_is_a_failure(ending, cause):
    with pytest.raises(RequestFailedError) as failure:
        read(ROLE + chunk(content="a"), ending)
    assert failure.value.cause == cause


def test_a_stream_with_nothing_but_its_end_is_no_fast_success():
    with pytest.raises(RequestFailedError, match="unfinished"):
        read(ROLE, DONE)


def test_binary_tensors_follow_the_json_in_order_with_a_length_before_each_string():
    arrays = [np.array([[1, 2], [3, 4]], np.int16).T, np.array(["é", ""], object)]
    body, headers = tensors.binary_request([("a", "INT16"), ("b", "BYTES")], arrays)
    length = int(headers["Inference-Header-Content-Length"])
    assert body[length:] == struct.pack("<4h", 1, 3, 2, 4) + b"\2\0\0\0\xc3\xa9\0\0\0\0"
    sizes = [each["parameters"]["binary_data_size"] for each in json.loads(body[:length])["inputs"]]
    assert sizes == [8, 10]


def test_json_tensors_are_flat_and_in_row_order():
    body, _ = tensors.json_request([("a", "FP16")], [np.array([[1, 2], [3, 4]], np.float16).T])
    (tensor,) = json.loads(body)["inputs"]
    assert tensor == {"name": "a", "shape": [2, 2], "datatype": "FP16", "data": [1, 3, 2, 4]}


def test_a_response_may_mix_binary_and_json_tensors_and_hold_nan():
    header = (
        b'{"outputs": [{"name": "s", "shape": [1], "datatype": "BYTES", "parameters": '
        b'{"binary_data_size": 6}}, {"name": "j", "shape": [1, 2], "datatype": "FP32", "data": '
        b'[NaN, null]}, {"name": "n", "shape": [2], "datatype": "UINT8", "parameters": '
        b'{"binary_data_size": 2}}]}'
    )
    outputs = tensors.read_outputs(header + b"\2\0\0\0hi\7\x09", len(header))
    assert (outputs["s"].tolist(), outputs["n"].tolist()) == ([b"hi"], [7, 9])
    assert np.isnan(outputs["j"]).all()
    with pytest.raises(ValueError, match="reshape"):
        tensors.read_outputs(header + b"\2\0\0\0hi\7", len(header))


@pytest.mark.parametrize(
    ("url", "base", "api", "metrics"),
    [
        ("http://h:1/v1/", "http://h:1/v1", "chat", "http://h:1/metrics"),
        ("https://h/a/v1/chat/completions", "https://h/a/v1", "chat", "https://h/a/metrics"),
        (
            "http://[::1]:1/v1/completions",
            "http://[::1]:1/v1",
            "completions",
            "http://[::1]:1/metrics",
        ),
    ],
)
def test_a_url_may_end_in_its_api(url, base, api, metrics):
    assert (urls.split_api(url, None), urls.metrics_url(url)) == ((base, api), metrics)


@pytest.mark.parametrize(
    "url",
    [
        "http://me:secret@h/v1",
        "http://h/v1?key=secret",
        "http://h:80",
        "http://h:x/v1",
        "http://h/v2",
    ],
)
def test_a_url_that_names_no_model_is_refused_without_its_secret(url):
    with pytest.raises(InputError) as refusal:
        urls.url_format(url)
    assert "secret" not in str(refusal.value)
