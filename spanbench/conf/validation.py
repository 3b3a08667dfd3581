"""pydantic's findings, reworded as one line that names the field and the fix."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from spanbench.errors import InputError, unknown_name

_Parsed = TypeVar("_Parsed")


class Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def from_text(parse: Callable[[str], _Parsed]) -> Callable[[Any], _Parsed]:
    """Use one of our parsers as a pydantic validator."""

    def validate(value: Any) -> _Parsed:
        try:
            return parse(str(value))
        except InputError as problem:
            raise ValueError(str(problem)) from None

    return validate


def first_problem(error: ValidationError, known_fields: Iterable[str]) -> tuple[str, str]:
    """The dotted field at fault, and what is wrong with it."""
    # A misspelt field also shows up as a missing one, and is the better thing to report.
    problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    names = [part for part in problem["loc"] if isinstance(part, str)]
    field = ".".join(names)
    if problem["type"] == "extra_forbidden":
        return field, unknown_name("field", names[-1], known_fields)
    if problem["type"] == "missing":
        return field, "this field is required"
    if problem["type"] == "value_error":
        return field, problem["msg"].removeprefix("Value error, ")
    message = problem["msg"].replace("Input should", "should")
    for jargon, plain in (("a valid tuple", "a list"), ("a valid dictionary", "a table")):
        message = message.replace(jargon, plain)
    return field, f"{message.split(' or instance of')[0]}, not {problem['input']!r:.80}"
