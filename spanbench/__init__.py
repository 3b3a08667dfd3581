"""Benchmark a model under MLPerf LoadGen's scenarios, and trace where the time goes.

What this module and `spanbench.plugin` export is the public API. All else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spanbench.errors import InputError, RunError, SpanbenchError

if TYPE_CHECKING:
    from spanbench.store.run_folder import Run, load
    from spanbench.workflows.api import run

__all__ = ["InputError", "Run", "RunError", "SpanbenchError", "load", "run"]

# Imported on use: the timed child imports this package, and must stay light.
_HOMES = {
    "Run": "spanbench.store.run_folder",
    "load": "spanbench.store.run_folder",
    "run": "spanbench.workflows.api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("spanbench")
    if name not in _HOMES:
        raise AttributeError(f"module 'spanbench' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
