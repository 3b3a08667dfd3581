"""Standing in for one object's method, for a while."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def shadowed(owner: object, name: str, stand_in: object) -> Iterator[None]:
    """An attribute replaced on this object alone, behind its framework's `__setattr__`."""
    own = vars(owner)
    before = [own[name]] if name in own else []
    own[name] = stand_in
    try:
        yield
    finally:
        del own[name]
        own.update((name, value) for value in before)
