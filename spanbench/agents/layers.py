"""What agents share to put a span around each of a model's layers."""

from collections.abc import Iterator
from contextlib import contextmanager

from spanbench.tracer.recording import Site


def layer_site(path: str, layer: object) -> Site:
    kind = type(layer).__name__
    return Site(path or kind, "layer", "framework", path, (("layer.type", kind),))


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
