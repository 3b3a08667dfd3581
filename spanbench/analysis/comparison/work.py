"""Tell whether two runs did the same work, without which their times cannot be gated.

Work is whatever decides what one query or sample is. The backend, threads, precision and batch size
decide how the work is done, and are what a comparison is for.
"""

import re
from collections.abc import Iterator
from typing import Any

from spanbench.analysis.served import answers_in_text
from spanbench.conf.choices import Mode, Scenario
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.store.result import Result, setting

SERVER_RATE = "the Server rate"
_LOADED_COUNT = "loadgen.performance_sample_count_override"
WORK_SETTINGS = {
    "samples_per_query": "the number of samples in a query",
    "dataset": "the data set",
    "loadgen.performance_issue_same": "performance_issue_same",
    "loadgen.performance_issue_unique": "performance_issue_unique",
    "constants": "a constant input",
    "concurrency": "the number of requests in flight",
    "input_tokens": "the length of a prompt",
}
"""The settings that must simply be equal, and what a message calls them."""
_BOUNDS = {
    "max_latency_ms": "the latency bound in ms",
    "max_ttft_ms": "the bound on the first token in ms",
    "max_tpot_ms": "the bound on each later token in ms",
}
_GENERATION_SETTINGS = ("max_input_tokens", "min_new_tokens", "max_new_tokens", "num_beams")
_INPUT = re.compile(r".+?:(?P<shape>[^:]*):(?P<dtype>[A-Za-z]\w*)(:\d+)?(:=(?P<value>.*))?")


def different_work(first: Result, second: Result) -> list[str]:
    """Return a phrase for each way in which the work of two runs of one scenario differs."""
    found = [
        *(
            _unequal(label, setting(first, name), setting(second, name))
            for name, label in WORK_SETTINGS.items()
        ),
        *_generation(first, second),
    ]
    found.append(_unequal("the shared prefix", *map(_shared_prefix_tokens, (first, second))))
    if setting(first, "find_peak"):
        for name, label in _BOUNDS.items():
            found.append(_unequal(label, setting(first, name), setting(second, name)))
    elif setting(first, "scenario") == Scenario.SERVER:
        found.append(_unequal(SERVER_RATE, setting(first, "qps"), setting(second, "qps")))
    if _shapes(first) != _shapes(second) and answers_in_text(first) == answers_in_text(second):
        inputs = [", ".join(setting(run, "inputs") or ()) or None for run in (first, second)]
        found.append(_unequal("the input", *inputs))
    # Other data or shapes explain other samples, so those are not mentioned as well.
    if not any(found) and setting(first, "dataset") != SYNTHETIC:
        counts = setting(first, _LOADED_COUNT), setting(second, _LOADED_COUNT)
        found.append(
            _unequal("the number of samples that were timed", *counts)
            or _different_draws(first, second)
            or different_samples(first, second)
        )
    return list(filter(None, found))


def _shared_prefix_tokens(run: Result) -> int:
    return setting(run, "shared_prefix_tokens") or 0


def different_prompts(first: Result, second: Result) -> str | None:
    """Say how two runs' prompts differ, if one may hold them as text and the other as tokens."""
    runs = first, second
    tables = [setting(run, "generation") or {} for run in runs]
    found = (
        different_samples(first, second),
        _unequal("the length of a prompt", *(setting(run, "input_tokens") for run in runs)),
        _unequal("the shared prefix", *map(_shared_prefix_tokens, runs)),
        _unequal("the prompt", *(table.get("prompt") for table in tables)),
        *_generation(first, second),
    )
    return next(filter(None, found), None)


def _different_draws(first: Result, second: Result) -> str | None:
    draws = [
        (total, setting(run, "sample_seed")) if (total := setting(run, "drawn_from")) else None
        for run in (first, second)
    ]
    return None if draws[0] == draws[1] else "the timed samples were not drawn in the same way"


def different_samples(first: Result, second: Result) -> str | None:
    """Say how two runs' samples differ, or return None if they are the same."""
    runs = first, second
    if not _unequal("", *(run.environment.data_fingerprint for run in runs)):
        return None
    if _fingerprint_basis(first) == _fingerprint_basis(second):
        return "the samples are not the same"
    # The same data would have other bytes here, so only its origin can be compared.
    origins = (
        _unequal(name, setting(first, name), setting(second, name))
        for name in ("dataset", "data_dir", "count", "calibration_count")
    )
    return next(filter(None, origins), None)


def _fingerprint_basis(run: Result) -> tuple[object, ...]:
    """Return what, apart from the data, decides a run's data fingerprint."""
    mode = run.config.get("mode")
    # `compare` adds its own accuracy pass, with the source `default`, after taking the fingerprint.
    is_scored = mode is not None and mode.value != Mode.PERFORMANCE and mode.source != "default"
    covers_more = is_scored and (setting(run, "count") or 0) > (setting(run, _LOADED_COUNT) or 0)
    return covers_more, [(each["shape"], each["dtype"]) for each in _inputs(run)]


def _inputs(run: Result) -> list[re.Match[str]]:
    return list(filter(None, map(_INPUT.fullmatch, setting(run, "inputs") or ())))


def _shapes(run: Result) -> list[tuple[list[str], str]]:
    """Return each input's lengths and fixed value. Names, types and layouts are not work."""
    return sorted(
        (sorted(axis for axis in each["shape"].split("x") if axis != "B"), each["value"] or "")
        for each in _inputs(run)
    )


def _generation(first: Result, second: Result) -> Iterator[str | None]:
    tables = [setting(run, "generation") or {} for run in (first, second)]
    if any(tables) and not all(tables):
        yield "only one of them generates text"
    for name in _GENERATION_SETTINGS:
        values = [table.get(name) for table in tables]
        # A minimum of 0 is the model's own, which a server does not tell.
        if name != "min_new_tokens" or all(values):
            yield _unequal(name, *values)


def _unequal(label: str, first: Any, second: Any) -> str | None:
    """Describe two values that differ. A value that a run did not store is no difference."""
    if first is None or second is None or first == second:
        return None
    shown = [f"{value:g}" if isinstance(value, float) else value for value in (first, second)]
    return f"{label} is {shown[0]} against {shown[1]}"
