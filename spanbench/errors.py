"""The failures that are reported in words, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class SpanbenchError(Exception):
    """A failure whose message names the cause and, where there is one, the fix."""

    folder: Path | None = None
    """The run folder that records the failure, if the run got far enough to have one."""


class InputError(SpanbenchError):
    """A setting, file or data set is wrong. The command exits with status 2."""


class RunError(SpanbenchError):
    """The model raised, crashed or hung. The command exits with status 1."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is not a known `what`, and give the nearest one or else all of them."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1):
        return f"unknown {what} '{name}'; did you mean '{by_lower_case[nearest[0]]}'?"
    if not by_lower_case:
        return f"unknown {what} '{name}'; there are none"
    return f"unknown {what} '{name}'; choose from {', '.join(by_lower_case.values())}"


def one_line(error: BaseException, limit: int = 400) -> str:
    """An exception's type and message. Frameworks' messages can run to pages."""
    message = str(error).strip()
    if "Traceback" in message:
        # TorchScript puts its own stack in the message, and the cause last.
        message = message.splitlines()[-1].removeprefix(f"{type(error).__name__}: ")
    message = " ".join(message.split())
    if len(message) > limit:
        message = message[:limit] + "..."
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
