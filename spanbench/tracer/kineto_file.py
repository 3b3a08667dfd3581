"""Reading a PyTorch profiler trace: Chrome's JSON, as Kineto writes it. It is streamed."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import ijson

from spanbench.errors import InputError

MAX_JSON_BYTES = 2_000_000_000
MAX_VALUE_BYTES = 8_000_000
"""For one event, or one entry of the header."""
MAX_DEPTH = 64
MAX_PACKING = 200
"""How many times larger a .gz may unpack. Real traces are near 15."""
MAX_DIGITS = 300
"""Python refuses a far longer integer, and ijson's C parser can crash when it does."""
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_CHUNK_BYTES = 65_536
_EVENTS = "traceEvents"
_FIX = "save one with torch.profiler's export_chrome_trace"


@dataclass
class KinetoFile:
    path: Path
    header: dict[str, Any] = field(default_factory=dict)
    """All but the events. Whole only once those have been read: parts of it can follow them."""

    def events(self) -> Iterator[Any]:
        try:
            with self.path.open("rb") as file:
                is_packed = file.peek(2)[:2] == b"\x1f\x8b"
                if file.seekable():
                    self._refuse_early(file, is_packed)
                yield from self._parse(gzip.GzipFile(fileobj=file) if is_packed else file)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise InputError(
                f"{self.path} is cut off or damaged: its gzip data is not whole"
            ) from None
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            cause = (
                error.args[0].decode(errors="replace")
                if isinstance(error.args[0], bytes)
                else str(error)
            )
            if "EOF" in cause or "Incomplete" in cause:
                raise InputError(
                    f"{self.path} is cut off: its JSON ends early; save it again"
                ) from None
            cause = cause.partition("\n")[0].rstrip(".")
            raise InputError(f"{self.path} is not valid JSON ({cause}); {_FIX}") from None

    def foreign(self, why: str) -> InputError:
        return InputError(f"{self.path} is not a PyTorch profiler trace: {why}; {_FIX}")

    def _refuse_early(self, file: io.BufferedReader, is_packed: bool) -> None:
        """Unpacking is far quicker than parsing up to the limit would be."""
        json_bytes = file_bytes = os.fstat(file.fileno()).st_size
        if is_packed:
            json_bytes, unpacked = 0, gzip.GzipFile(fileobj=file)
            while json_bytes <= MAX_JSON_BYTES and (chunk := unpacked.read(_CHUNK_BYTES)):
                json_bytes += len(chunk)
                if json_bytes > max(MAX_VALUE_BYTES, MAX_PACKING * file_bytes):
                    raise self.foreign(f"it unpacks to over {MAX_PACKING} times its size")
            file.seek(0)
        _require_small_enough(self.path, json_bytes)

    def _parse(self, file: io.BufferedIOBase) -> Iterator[Any]:
        reader = _BoundedReader(file, self.path)
        tokens = ijson.basic_parse(reader, buf_size=_CHUNK_BYTES)
        if next(tokens)[0] != "start_map":
            raise self.foreign("it is not a JSON object")
        has_events = False
        for token, key in tokens:
            if token == "end_map":
                continue
            first = next(tokens)
            if key != _EVENTS or first[0] != "start_array":
                self.header[key] = self._value(first, tokens, 0)
                reader.value_bytes = 0
                continue
            has_events = True
            while (first := next(tokens))[0] != "end_array":
                yield self._value(first, tokens, 0)
                reader.value_bytes = 0
        if not has_events:
            raise self.foreign(f"it has no {_EVENTS}")

    def _value(self, first: tuple[str, Any], tokens: Iterator[tuple[str, Any]], depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise self.foreign(f"it nests deeper than {MAX_DEPTH} levels")
        if first[0] == "start_map":
            members = {}
            for token, key in tokens:
                if token == "end_map":
                    break
                _, value = following = next(tokens)
                members[key] = self._value(following, tokens, depth + 1) if value is None else value
            return members
        if first[0] == "start_array":
            items = []
            for following in tokens:
                if following[0] == "end_array":
                    break
                items.append(self._value(following, tokens, depth + 1))
            return items
        return first[1]


class _BoundedReader:
    """One long run of anything holds no finished event, and a pipe has no size to look at."""

    def __init__(self, file: io.BufferedIOBase, path: Path) -> None:
        self._file, self._path = file, path
        self._total_bytes = 0
        self.value_bytes = 0

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        if not self._total_bytes:
            if data.startswith((b"\xff\xfe", b"\xfe\xff")):
                raise InputError(f"{self._path} is UTF-16; import the file as PyTorch wrote it")
            data = data.removeprefix(b"\xef\xbb\xbf")
        self._total_bytes += len(data)
        self.value_bytes += len(data)
        _require_small_enough(self._path, self._total_bytes)
        if self.value_bytes > MAX_VALUE_BYTES:
            raise InputError(
                f"{self._path} has an entry of over {MAX_VALUE_BYTES / 1e6:g} MB, the limit"
            )
        if b"0" * (MAX_DIGITS + 1) in data.translate(_DIGITS_AS_ZEROS):
            raise InputError(f"{self._path} has a number of over {MAX_DIGITS} digits, the limit")
        return data


def _require_small_enough(path: Path, json_bytes: int) -> None:
    if json_bytes > MAX_JSON_BYTES:
        raise InputError(
            f"{path} holds over {MAX_JSON_BYTES / 1e9:g} GB of JSON, which is the limit; "
            "record fewer steps"
        )


def nanoseconds(microseconds: Any) -> int:
    """Exactly: a float cannot hold Unix time in ns."""
    if type(microseconds) not in (int, Decimal) or not -(2**53) < microseconds < 2**53:
        raise ValueError(f"{str(microseconds)[:30]} is not a time")
    time_ns: int = round(microseconds * 1000)
    return time_ns
