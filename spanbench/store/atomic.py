"""Files that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write a file or folder at, which becomes `path` if the block ends normally."""
    partial = partial_name(path)
    try:
        yield partial
        partial.replace(path)
    finally:
        remove(partial)


def partial_name(path: Path) -> Path:
    # The name's end, which has its suffix: the whole could pass the limit of 255 bytes.
    return path.with_name(f".partial-{os.urandom(4).hex()}-{path.name[-50:]}")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
