"""Consoles on which users' text stays text."""

import sys

from rich.console import Console

_PIPED_WIDTH = 160


def make_console(*, stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        markup=False,
        emoji=False,
        highlight=False,
        width=None if is_terminal else _PIPED_WIDTH,
    )


def printable(text: str) -> str:
    """With line breaks and terminal escapes spelled out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
