"""Separate a trace's uniform sample from the queries that were kept only for being slow."""

import numpy as np
import pyarrow as pa

from spanbench.analysis.trace.columns import ABSENT, Attributes, Labels
from spanbench.tracer.recording import KEPT_AS_SLOWEST


def uniform_sample(table: pa.Table) -> pa.Table:
    """Return the spans without each trace that is marked as one of the slowest."""
    marked = Attributes(table["attributes"]).text(KEPT_AS_SLOWEST[0]).codes != ABSENT
    if not marked.any():
        return table
    trace = Labels.of(table["trace_id"]).codes
    return table.filter(pa.array(~np.isin(trace, trace[marked])))
