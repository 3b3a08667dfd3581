"""A finding about one run, with the helpers that every kind of finding uses."""

import shlex
from dataclasses import dataclass
from typing import Any

from spanbench.analysis.commands import command_to_repeat
from spanbench.analysis.table import Unit
from spanbench.store.run_folder import Run

TIME, TAIL, MEMORY = "time", "slowest queries' time", "call's peak memory"
LESS_GARBAGE = (
    "Make fewer Python objects in each call, or call gc.freeze() once the model is built."
)
_NAME_LENGTH = 80


@dataclass(frozen=True)
class Finding:
    kind: str
    """A name for programs to read, such as `threads`."""
    text: str
    """The evidence, as a sentence."""
    advice: str
    saving: float
    """The most that a fix could save, as a share of `saving_of`."""
    command: str
    view: str | None = None
    """The name of the view that shows more."""
    saving_of: str = TIME
    value: float | None = None
    """The number in the evidence, if that is not the saving."""
    unit: Unit = Unit.SHARE

    @property
    def advice_with_saving(self) -> str:
        # A saving just short of all would otherwise be rounded to 100%.
        percent = min(99, round(100 * self.saving))
        return f"{self.advice} That could save up to {percent}% of the {self.saving_of}."


def again(run: Run, by: str, **changes: Any) -> str:
    """Return the command that repeats the run with changes, or else one that shows a view."""
    return command_to_repeat(run, **changes) or show(run, by)


def show(run: Run, by: str, *more: str) -> str:
    return shlex.join(["spanbench", "show", str(run.folder), "--by", by, *more])


def repeats_run(command: str) -> bool:
    return not command.startswith("spanbench show ")


def named(name: str) -> str:
    """Shorten a name in its middle, because both of its ends tell it from others."""
    half = _NAME_LENGTH // 2
    return name if len(name) <= _NAME_LENGTH else f"{name[: half - 1]}…{name[-half:]}"
