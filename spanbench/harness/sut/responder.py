"""The sending of response bytes to LoadGen."""

import ctypes
from collections.abc import Callable, Sequence

import mlperf_loadgen as lg
import numpy as np

from spanbench.datasets.base import Array
from spanbench.errors import InputError

COPY_LIMIT_BYTES = 16_384
"""Up to this size, copying a response is quicker than pointing LoadGen at it."""
_MAX_LAYOUTS = 1024

ResponseRows = Array | Sequence[Array]
"""A batch's responses, as one array with a row for each sample or as an array for each."""
Respond = Callable[[Sequence[Array], list[int]], ResponseRows]


class Responder:
    """Sends the responses of one thread.

    Making a `QuerySampleResponse` costs more than all else that the harness does for a sample, so
    they are reused, and each points at its part of a fixed buffer.
    """

    def __init__(self) -> None:
        self._layouts: dict[tuple[int, int], tuple[memoryview, list[lg.QuerySampleResponse]]] = {}

    def complete(self, ids: list[int], rows: ResponseRows) -> None:
        count = len(ids)
        if not isinstance(rows, np.ndarray):
            self._complete_in_place(ids, rows)
        elif rows.nbytes > COPY_LIMIT_BYTES * count or not rows.nbytes:
            self._complete_in_place(ids, rows if count > 1 else [rows])
        else:
            if count > 1:
                check_row_count(rows, count)
            buffer, responses = self.layout(count, rows.nbytes)
            buffer[:] = rows.tobytes()
            for response, sample_id in zip(responses, ids, strict=False):
                response.id = sample_id
            lg.QuerySamplesComplete(responses)

    def layout(
        self, count: int, size_bytes: int
    ) -> tuple[memoryview, list[lg.QuerySampleResponse]]:
        """Return a buffer of `size_bytes`, and `count` responses that share it equally."""
        if (layout := self._layouts.get((count, size_bytes))) is None:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            # A view takes bytes in half the time that the array itself does.
            buffer, row_bytes = memoryview(bytearray(size_bytes)), size_bytes // count
            start = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
            responses = [
                lg.QuerySampleResponse(0, start + row * row_bytes, row_bytes)
                for row in range(count)
            ]
            self._layouts[count, size_bytes] = layout = buffer, responses
        return layout

    def _complete_in_place(self, ids: list[int], rows: ResponseRows) -> None:
        responses, _keep_alive = responses_for(ids, rows)
        lg.QuerySamplesComplete(responses)


def complete_with_tokens(ids: list[int], rows: ResponseRows, token_counts: Sequence[int]) -> None:
    responses, _keep_alive = responses_for(ids, rows)
    for response, count in zip(responses, token_counts, strict=True):
        response.n_tokens = count
    lg.QuerySamplesComplete(responses)


def responses_for(
    ids: list[int], rows: ResponseRows
) -> tuple[list[lg.QuerySampleResponse], list[Array]]:
    """Return responses, and the arrays that they point into.

    The caller must keep the arrays until LoadGen has copied them.
    """
    check_row_count(rows, len(ids))
    arrays = [np.ascontiguousarray(row) for row in rows]
    return [
        lg.QuerySampleResponse(sample_id, array.ctypes.data, array.nbytes)
        for sample_id, array in zip(ids, arrays, strict=True)
    ], arrays


def check_row_count(rows: ResponseRows, batch_size: int) -> None:
    found = rows.shape[:1] if isinstance(rows, np.ndarray) else (len(rows),)
    if found != (batch_size,):
        raise InputError(
            f"the model gave {found[0] if found else 'no'} rows for a batch of {batch_size}; its "
            "first output must have the batch as its first axis, or use --max-batch-size 1"
        )
