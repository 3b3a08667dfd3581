"""What a child tells the supervisor while it works.

Each event is a line of JSON on a pipe: an object whose one key is `phase`, `note`, `failure` or
`outcome`. A failure or an outcome is the last.
"""

import signal
from dataclasses import dataclass
from typing import Self

from spanbench.errors import (
    DeviceUnavailableError,
    InputError,
    Resource,
    RunError,
    SpanbenchError,
    TooFewItemsError,
    describe_exception,
    exhausted_resource,
)

DUMP_STACKS_SIGNAL = signal.SIGUSR1
"""The supervisor sends this to a hung child, which then writes every thread's stack to its log."""
_ERROR_TYPES = {
    kind.__name__: kind for kind in (DeviceUnavailableError, InputError, RunError, TooFewItemsError)
}


@dataclass(frozen=True)
class Phase:
    """A stage of a child's work. Its progress is drawn from whichever total is given."""

    label: str
    """What the child is doing, such as "loading the model"."""
    steps: int | None = None
    samples: int | None = None
    expected_s: float | None = None


@dataclass(frozen=True)
class ChildFailure:
    """An exception in a child, from which the parent raises an error of the same type."""

    type_name: str
    arguments: tuple[str, ...]
    ran_out_of: Resource | None

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describe an error. One that is not our own, such as the model's, becomes a `RunError`."""
        resource = exhausted_resource(error)
        if type(error) in _ERROR_TYPES.values():
            return cls(type(error).__name__, tuple(map(str, error.args)), resource)
        kind = InputError if isinstance(error, InputError) else RunError
        message = str(error) if isinstance(error, SpanbenchError) else describe_exception(error)
        return cls(kind.__name__, (message,), resource)

    def as_error(self) -> SpanbenchError:
        error = _ERROR_TYPES[self.type_name](*self.arguments)
        error.ran_out_of = self.ran_out_of
        return error
