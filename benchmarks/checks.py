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


def size_check(name: str, size_bytes: float, limit_mb: int) -> Check:
    figure = f"{size_bytes / 1e6:.3g} MB" if size_bytes < 1e9 else f"{size_bytes / 1e9:.2f} GB"
    return Check(name, figure, target=f"under {limit_mb:,} MB", met=size_bytes < limit_mb * 1e6)
