"""Commands that repeat a stored run with some of its settings changed."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spanbench.conf.settings import settings_of
from spanbench.store import layout
from spanbench.store.result import Result, setting


def command_to_repeat(run: Result, **changes: Any) -> str | None:
    """Return the command, quoted for a shell, or None if no file or name has the run's model.

    A change to None leaves that flag out. `options` are added to the run's own in the same way.
    """
    if not (model := setting(run, "model")) or Path(model).parent.name == layout.LIVE_OBJECT:
        return None
    name = "run" if "scenario" in run.config else "profile"
    given = {key: stored.value for key, stored in run.config.items() if stored.source == "flag"}
    if setting(run, "scenario") == "Server" and not given.get("find_peak"):
        # A calibrated load would follow the change, and so hide its effect.
        given |= {key: setting(run, key) or None for key in ("qps", "max_latency_ms")}
    options = (setting(run, "options") or {}) | changes.get("options", {})
    given |= changes | {"options": options, "model": None, "out": None}
    words = ["spanbench", name, model]
    for key, declared in settings_of(name).items():
        words += as_flags(declared.flag, given.get(key))
    if name == "profile":
        words += as_flags("--batch-size", given.get("batch_size"))
    return shlex.join(words)


def as_flags(flag: str, value: Any) -> Iterator[str]:
    """Yield the words that give a stored value to a flag."""
    if isinstance(value, dict):
        value = [f"{key}={each}" for key, each in value.items() if each is not None]
    if value is True:
        yield flag
    elif value is not None and value is not False:
        for each in value if isinstance(value, list) else [value]:
            yield from (
                flag,
                str(each).removesuffix(".0") if isinstance(each, float) else str(each),
            )
