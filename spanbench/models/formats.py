"""Telling a model file's format."""

from pathlib import Path

from spanbench.errors import InputError

_BY_SUFFIX = {".onnx": "onnx"}


def file_format(path: Path) -> str:
    if path.suffix.lower() not in _BY_SUFFIX:
        raise InputError(
            f"{path} is not a model file that spanbench knows; give a {', '.join(_BY_SUFFIX)} "
            "file, a .toml manifest or FILE.py:FUNCTION"
        )
    return _BY_SUFFIX[path.suffix.lower()]
