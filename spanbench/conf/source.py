"""A manifest's `[sources.NAME]` table.

It is a plain dataclass because it is sent to child processes, which may not have pydantic.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    """Where a backend gets the model from."""

    file: str | None = None
    factory: str | None = None
    definition: str | None = None
    hub: str | None = None
    revision: str | None = None
    sha256: str | None = None
    url: str | None = None

    def __post_init__(self) -> None:
        is_local = self.file or self.factory or self.definition or self.hub
        if not (is_local or self.url):
            raise ValueError("give one of file, factory, hub, definition or url")
        if self.url and is_local:
            raise ValueError("a url names a served model; remove file, factory, definition and hub")
        if self.factory and (self.file or self.definition or self.hub):
            raise ValueError("a factory makes the whole model; remove file, definition and hub")
        if self.factory and ":" not in self.factory:
            raise ValueError('write the factory as "FILE.py:FUNCTION"')
        if self.revision and not self.hub:
            raise ValueError("revision belongs to a hub source; add hub, or pin with sha256")
        digits = (self.sha256 or "").lower()
        if self.sha256 is not None and (len(digits) != 64 or set(digits) - set("0123456789abcdef")):
            raise ValueError("sha256 should be the 64 hex digits that sha256sum prints")
