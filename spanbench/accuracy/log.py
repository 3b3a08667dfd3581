"""LoadGen's accuracy log, read a line at a time so that its size does not matter."""

import json
from collections.abc import Iterator
from pathlib import Path

from spanbench.errors import InputError


def read_responses(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each entry's sample index and response bytes, in the order logged."""
    closed = False
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not (text := line.strip()):
                continue
            closed = text.endswith(b"]")
            if not (text := text.strip(b"[],")):
                continue
            try:
                entry = json.loads(text)
                response = int(entry["qsl_idx"]), bytes.fromhex(entry["data"])
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{path}, line {number} is not a whole log entry") from None
            yield response
    if not closed:
        raise InputError(f"{path} is cut off: it does not end with ']'")
