"""The pieces of text that findings and summaries are made of, before any styling."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

Tone = Literal["", "muted", "good", "warn", "bad"]
_Reason = TypeVar("_Reason", bound=Hashable)
_VIEW_FLAG = re.compile(r"(?<![\w-])--(by|group|depth|top|sort|csv|json)\b(?!-)")


@dataclass(frozen=True)
class Notice:
    """A statement, and a detail that explains it or says what to try."""

    title: str
    text: str = ""
    tone: Tone = ""
    command: str = ""


@dataclass(frozen=True)
class SummaryLine:
    label: str
    """Empty if the line continues the one above it."""
    text: str
    tone: Tone = ""


def without_view_flags(text: str) -> str:
    """Remove the sentences that advise a flag of `show`, which a page's reader cannot use."""
    sentences = re.split(r"(?<=\.) (?=[A-Z-])", text)
    return " ".join(sentence for sentence in sentences if not _VIEW_FLAG.search(sentence))


def names_by_reason(named: Iterable[tuple[str, _Reason | None]]) -> dict[_Reason, list[str]]:
    """Group names by their reason, so that each reason is said once. Skip those that have none."""
    names: dict[_Reason, list[str]] = {}
    for name, reason in named:
        if reason:
            names.setdefault(reason, []).append(name)
    return names
