"""Reading the small text files that people write, however their editor saved them."""

import codecs
import json
import tomllib
from pathlib import Path
from typing import Any

from spanbench.errors import InputError

MEGABYTE = 1_000_000


def read_text(path: Path, *, limit_mb: int = 1) -> str:
    """The file's text with `\\n` line ends and no byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_mb * MEGABYTE + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit_mb * MEGABYTE:
        raise InputError(f"{path} is over the {limit_mb} MB limit; is it the right file?")
    text = _decode(data)
    if "\0" in text:
        raise InputError(f"{path} is not a text file; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        # What Windows editors call ANSI.
        return data.decode("cp1252", errors="replace")
