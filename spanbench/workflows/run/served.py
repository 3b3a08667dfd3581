"""What is special about a run of a served model, from its settings to its stored tables."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from spanbench.agents.served.exchange import REMOTE_DEVICE
from spanbench.conf.choices import Scenario
from spanbench.conf.manifest import Manifest
from spanbench.conf.settings import RunSettings, flag_for
from spanbench.conf.tasks import Generation
from spanbench.datasets.base import Array
from spanbench.harness.protocol.requests import ID_COLUMNS, ClientLog
from spanbench.models.urls import EMBEDDINGS, TEXT_API, split_api, url_format
from spanbench.store import layout
from spanbench.store.tables import write_table

_OFFLINE_STREAMS = 32
_CHOSEN_BY_THE_SERVER = {"device": REMOTE_DEVICE, "dtype": None, "threads": None}


def with_served_task(manifest: Manifest, settings: RunSettings) -> Manifest:
    """Make a model behind a chat or completions API one that generates text."""
    url = manifest.main_source.url
    if not url or url_format(url) != TEXT_API:
        return manifest
    generates = split_api(url, settings.options.get("api"))[1] != EMBEDDINGS
    generation = (manifest.generation or Generation()) if generates else None
    return manifest.model_copy(update={"generation": generation})


def as_served(
    settings: RunSettings, generates: bool, query_size: int, notes: list[str]
) -> RunSettings:
    """Reset what only the server can choose, and say how many samples go in a request."""
    fixed = dict(_CHOSEN_BY_THE_SERVER, max_batch_delay_ms=0)
    if settings.scenario in (Scenario.SERVER, Scenario.CONCURRENT):
        fixed |= {"max_batch_size": 1, "workers": 1}
    elif generates and settings.scenario is not Scenario.SINGLE_STREAM:
        fixed["max_batch_size"] = 1
        in_flight = _OFFLINE_STREAMS if settings.scenario is Scenario.OFFLINE else query_size
        settings = settings.filled("default", workers=in_flight)
    served = settings.resolved("model", **fixed)
    if ignored := [flag_for(n) for n in fixed if settings.is_given(n) and not served.is_given(n)]:
        notes.append(f"the server decides this itself, so it ignores {' and '.join(ignored)}")
    return served


def store_requests(folder: Path, requests: dict[str, Array], client: ClientLog | None) -> None:
    """Save a row for each request, with null for what was not measured."""
    left_out = (*ID_COLUMNS, "counter", "reads", "failure", "connected_ns", "answered_ns")
    columns = {
        name: pa.array(column, mask=column == (0 if name.endswith("_ns") else -1))
        for name, column in requests.items()
        if name not in left_out
    }
    causes = [None, *(each.cause for each in (client.failures if client else ()))]
    columns["error"] = pa.array(causes, pa.string()).take(requests["failure"])
    order = np.argsort(requests["issued_ns"], kind="stable")
    write_table(folder / layout.REQUESTS, pa.table(columns).take(order))
    if client and (gauges := _gauges(client)):
        write_table(folder / layout.SERVER_METRICS, pa.Table.from_pylist(gauges))


def _gauges(client: ClientLog) -> list[dict[str, object]]:
    from prometheus_client.parser import text_string_to_metric_families

    rows: list[dict[str, object]] = []
    for time_ns, text in client.metrics:
        try:
            families = list(text_string_to_metric_families(text))
        except ValueError:
            continue
        rows += [
            {"time_ns": time_ns, "name": _series_name(s.name, s.labels), "value": float(s.value)}
            for family in families
            if family.type == "gauge" and not family.name.endswith(("_info", "_created"))
            for s in family.samples
        ]
    return rows


def _series_name(name: str, labels: dict[str, str]) -> str:
    listed = ", ".join(f"{key}={value}" for key, value in sorted(labels.items()))
    return f"{name} ({listed})" if listed else name
