"""The errors that are reported to the user as a message, with no traceback."""

import errno
import os
import re
import sys
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Literal

Resource = Literal["memory", "disk"]

_RESOURCE_OF_ERRNO: dict[int, Resource] = {errno.ENOMEM: "memory", errno.ENOSPC: "disk"}
# PyTorch on the CPU, ONNX Runtime, XLA and C++ raise no type of their own when memory runs out.
_OUT_OF_MEMORY = re.compile(
    r"out.?of.?memory|can(no|')t allocate memory|failed to allocate|resource.?exhausted"
    r"|bad_alloc|ALLOC_FAILED",
    re.IGNORECASE,
)


class SpanbenchError(Exception):
    """A failure whose message names the cause and, where there is one, the fix."""

    folder: Path | None = None
    """The run folder that records the failure, if the run got far enough to have one."""
    log: Path | None = None
    """The log of the child process that failed. The message ends with its path."""
    ran_out_of: Resource | None = None
    """What the child process ran out of, if that is why it failed."""

    @property
    def cause(self) -> str:
        """The message without the path of the log."""
        return super().__str__()

    def __str__(self) -> str:
        return f"{self.cause}; details are in {self.log}" if self.log else self.cause


class InputError(SpanbenchError):
    """A setting, file or data set is wrong. The command exits with status 2."""


class RunError(SpanbenchError):
    """The model raised, crashed or hung. The command exits with status 1."""


class TooFewItemsError(InputError):
    """The data set is too small to hold items out for calibration."""


class DeviceUnavailableError(InputError):
    """The backend cannot put the model on the device that `--device` names."""

    def __init__(self, device: str, reason: str) -> None:
        super().__init__(device, reason)
        self.device, self.reason = device, reason

    @property
    def cause(self) -> str:
        return f"--device {self.device}: {self.reason}"


def exhausted_resource(error: BaseException | None) -> Resource | None:
    """Return the resource whose lack led to this error, or to one that it was raised from.

    A message is searched only if it is another package's and has no error number.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, SpanbenchError):
            if error.ran_out_of:
                return error.ran_out_of
        elif isinstance(error, OSError) and error.errno:
            if error.errno in _RESOURCE_OF_ERRNO:
                return _RESOURCE_OF_ERRNO[error.errno]
        elif os.strerror(errno.ENOSPC) in str(error):
            return "disk"
        elif isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(one_line(error)):
            return "memory"
        error = error.__cause__ or error.__context__
    return None


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is not a known `what`, and give the nearest one or else all of them."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1):
        return f"unknown {what} '{name}'; did you mean '{by_lower_case[nearest[0]]}'?"
    if not by_lower_case:
        return f"unknown {what} '{name}'; there are none"
    return f"unknown {what} '{name}'; choose from {', '.join(by_lower_case.values())}"


def one_line(error: BaseException, limit: int = 400) -> str:
    """Return an exception's type and message, cut to `limit`, as a framework's can run to pages."""
    message = str(error).strip()
    if "Traceback" in message:
        # TorchScript puts its own stack in the message, and the cause last.
        message = message.splitlines()[-1].removeprefix(f"{type(error).__name__}: ")
    message = " ".join(message.split())
    if len(message) > limit:
        message = message[:limit] + "..."
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def describe_exception(error: BaseException) -> str:
    """Return `one_line`, with the innermost line of the user's code that the exception came by."""
    not_the_users = (str(Path(__file__).parent), sys.base_prefix + "/lib", "<")
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(not_the_users) and "-packages/" not in frame.filename
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return one_line(error) + place
