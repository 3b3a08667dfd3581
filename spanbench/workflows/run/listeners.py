"""How a workflow tells the user what it is doing."""

from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from spanbench.errors import RunError
from spanbench.harness.supervisor.process import Listener
from spanbench.store.result import Result


class RunListener(Listener, Protocol):
    """Receives a run's time estimate and interim results, as well as its notes and progress."""

    def planned(self, result: Result, estimates_s: dict[str, float]) -> None:
        """Show how long each pass should take. This is called once, after calibration."""

    def say(self, text: str) -> None:
        """Show one line, such as the result of one repeat."""


@dataclass(frozen=True)
class ProgressOnlyListener:
    """Passes on a run's progress and nothing else, for a run whose score is not used."""

    listener: Listener
    label: str | None = None
    """If given, this is shown for the whole run instead of the name of each phase."""

    def progress(self, label: str, fraction: float | None, detail: str) -> None:
        if self.label:
            self.listener.progress(self.label, None, "")
        else:
            self.listener.progress(label, fraction, detail)

    def note(self, text: str) -> None:
        pass

    def planned(self, result: Result, estimates_s: dict[str, float]) -> None:
        pass

    def say(self, text: str) -> None:
        pass


class OutOfTimeError(RunError):
    """A run was stopped because it had used the time that its caller allowed."""


@dataclass
class TimeLimitedListener:
    """Stops a run at a deadline. The supervisor reports progress twice a second, whatever runs."""

    listener: RunListener
    deadline_s: float
    """This is a reading of `time.monotonic`, which the caller may change between passes."""

    def progress(self, label: str, fraction: float | None, detail: str) -> None:
        if monotonic() > self.deadline_s:
            raise OutOfTimeError(f"its time ran out during: {label}")
        self.listener.progress(label, fraction, detail)

    def note(self, text: str) -> None:
        self.listener.note(text)

    def planned(self, result: Result, estimates_s: dict[str, float]) -> None:
        self.listener.planned(result, estimates_s)

    def say(self, text: str) -> None:
        self.listener.say(text)
