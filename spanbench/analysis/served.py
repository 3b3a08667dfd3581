"""Tell a run of a served model from a run in process."""

from spanbench.store.result import Result, setting


def is_served(run: Result) -> bool:
    source = setting(run, "source")
    return isinstance(source, dict) and "url" in source


def answers_in_text(run: Result) -> bool:
    """Return whether a server took the run's prompts as text, and answered with text."""
    return is_served(run) and setting(run, "generation") is not None
