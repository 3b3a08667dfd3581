"""LoadGen's detail log, whose lines look like JSON but are not always."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanbench.conf.choices import Scenario
from spanbench.conf.text_files import read_text

_PERCENTILES = (50, 90, 95, 97, 99, 99.9)
MAX_LOG_MB = 100
_START = re.compile(r':::MLLOG \{"key": "([^"]*)", "value": ')


@dataclass(frozen=True)
class DetailLog:
    values: dict[str, Any]
    """The last value logged under each key."""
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
    """Of whole queries, except in Offline, where it is each sample's time from the start."""
    query, per_query = ("_query", "_per_query") if scenario is Scenario.MULTI_STREAM else ("", "")
    keys = {name: f"result_{name}{query}_latency_ns" for name in ("min", "mean", "max")}
    keys |= {f"p{p:g}": f"result_{p:.2f}_percentile{per_query}_latency_ns" for p in _PERCENTILES}
    return {name: log.values[key] for name, key in keys.items()}


def first_token_ns(log: DetailLog) -> dict[str, int]:
    keys = {name: f"result_first_token_{name}_latency_ns" for name in ("min", "mean", "max")}
    keys |= {f"p{p:g}": f"result_first_token_{p:.2f}_percentile_latency_ns" for p in _PERCENTILES}
    return {name: log.values[key] for name, key in keys.items()}


def per_output_token_ns(log: DetailLog) -> dict[str, int]:
    keys = {name: f"result_time_to_output_token_{name}" for name in ("min", "mean", "max")}
    keys |= {f"p{p:g}": f"result_time_per_output_token_{p:.2f}_percentile_ns" for p in _PERCENTILES}
    return {name: log.values[key] for name, key in keys.items()}


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        # LoadGen leaves quotes in messages unescaped, and prints a bare `inf` or `nan`.
        return float(text) if text.removeprefix("-") in ("inf", "nan") else text.strip('"')
