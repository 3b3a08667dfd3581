"""`spanbench.block`: a region that the user names inside model code."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter_ns
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spanbench.tracer.recorder import Recorder


class _Hooks:
    recorder: "Recorder | None" = None
    graph_scope: Callable[[str], AbstractContextManager[object]] | None = None
    """Set by an agent whose model code only runs to build a graph."""
    is_compiling: Callable[[], bool] | None = None
    """Set by an agent whose compiler would split its graph at a clock read."""


hooks = _Hooks()
_graph_blocks: list[str] = []


@contextmanager
def block(name: str) -> Iterator[None]:
    """Name a region of a model, as `with` or as a decorator. It does nothing unless traced."""
    if hooks.graph_scope is not None:
        # By number, because a graph's scope names allow few characters.
        if name not in _graph_blocks:
            _graph_blocks.append(name)
        with hooks.graph_scope(f"spanbench_block_{_graph_blocks.index(name)}_"):
            yield
    elif (hooks.is_compiling is not None and hooks.is_compiling()) or hooks.recorder is None:
        yield
    else:
        recorder, start_ns = hooks.recorder, perf_counter_ns()
        try:
            yield
        finally:
            recorder.add_block(name, start_ns)


def block_named_by(scope: str) -> str | None:
    """The block that a graph's scope stands for. TensorFlow adds a number to a repeated scope."""
    found = re.fullmatch(r"spanbench_block_(\d+)_(_\d+)?", scope)
    return _graph_blocks[int(found[1])] if found and int(found[1]) < len(_graph_blocks) else None


@contextmanager
def recording_blocks(recorder: "Recorder") -> Iterator[None]:
    hooks.recorder = recorder
    try:
        yield
    finally:
        hooks.recorder = None
