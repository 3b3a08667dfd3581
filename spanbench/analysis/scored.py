"""What the scored pass's own timings say, with no trace."""

import pyarrow as pa

from spanbench.errors import InputError, one_line
from spanbench.store import layout
from spanbench.store.run_folder import Run


def scored_waiting(run: Run) -> float | None:
    """In Server, the share of latency that each batch's oldest query spent waiting for it."""
    scenario, path = run.config.get("scenario"), run.folder / layout.BATCHES
    if scenario is None or scenario.value != "Server" or not path.is_file():
        return None
    try:
        batches = run.batches()
        issued, start, end = (batches[f"{at}_ns"].to_numpy() for at in ("issued", "start", "end"))
    except (OSError, pa.ArrowException, KeyError) as error:
        raise InputError(f"{path} is damaged: {one_line(error)}") from None
    latency_ns = float((end - issued).sum())
    return float((start - issued).sum()) / latency_ns if latency_ns else None
