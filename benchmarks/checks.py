"""A target that is not a ratio, such as a count or a name."""

from dataclasses import dataclass

from benchmarks.rounds import Row


@dataclass(frozen=True, kw_only=True)
class Check(Row):
    target: str
    met: bool

    @property
    def verdict(self) -> str:
        return f"{self.target}: {'met' if self.met else 'MISSED'}"
