"""Read LoadGen's detail log. Its lines look like JSON, but are not always valid JSON."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanbench.conf.choices import Scenario
from spanbench.conf.text_files import read_text

PERCENTILES = (50, 90, 95, 97, 99, 99.9)
MAX_LOG_MB = 100
_START = re.compile(r':::MLLOG \{"key": "([^"]*)", "value": ')


@dataclass(frozen=True)
class DetailLog:
    values: dict[str, Any]
    """This has the last value that was logged under each key."""
    errors: list[str]


def read_detail_log(path: Path) -> DetailLog:
    values, errors = {}, []
    for line in read_text(path, limit_mb=MAX_LOG_MB).split("\n"):
        if start := _START.match(line):
            text, found, metadata = line[start.end() :].rpartition(', "time_ms": ')
            if found and '"is_error": ' in metadata:
                values[start[1]] = value = _parse_value(text)
                if '"is_error": true' in metadata:
                    errors.append(str(value))
    return DetailLog(values, errors)


def latencies_ns(log: DetailLog, scenario: Scenario) -> dict[str, int]:
    """Return the latency of whole queries. In Offline it is each sample's time from the start."""
    query, per_query = ("_query", "_per_query") if scenario is Scenario.MULTI_STREAM else ("", "")
    return _distribution(
        log, f"result_{{}}{query}_latency_ns", f"result_{{}}_percentile{per_query}_latency_ns"
    )


def first_token_ns(log: DetailLog) -> dict[str, int]:
    return _distribution(
        log, "result_first_token_{}_latency_ns", "result_first_token_{}_percentile_latency_ns"
    )


def per_output_token_ns(log: DetailLog) -> dict[str, int]:
    return _distribution(
        log, "result_time_to_output_token_{}", "result_time_per_output_token_{}_percentile_ns"
    )


def _distribution(log: DetailLog, summary_key: str, percentile_key: str) -> dict[str, int]:
    """Return min, mean, max and the percentiles, given templates of LoadGen's keys for them."""
    keys = {name: summary_key.format(name) for name in ("min", "mean", "max")}
    keys |= {f"p{p:g}": percentile_key.format(f"{p:.2f}") for p in PERCENTILES}
    return {name: log.values[key] for name, key in keys.items()}


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        # LoadGen leaves quotes in messages unescaped, and prints a bare `inf` or `nan`.
        return float(text) if text.removeprefix("-") in ("inf", "nan") else text.strip('"')
