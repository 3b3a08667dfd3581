"""The options that every command which runs a model takes, declared once."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

from spanbench.cli import options as opt

Command = Callable[..., None]


def _shared(
    backend: opt.Backend = None,
    device: opt.Device = None,
    dtype: opt.Dtype = None,
    threads: opt.Threads = None,
    inputs: opt.Inputs = None,
    options: opt.Options = None,
    trust_code: opt.TrustCode = False,
    python: opt.Python = None,
    dataset: opt.Dataset = None,
    data_dir: opt.DataDir = None,
    count: opt.Count = None,
    scenario: opt.Scenario = None,
    mode: opt.Mode = None,
    rules: opt.Rules = None,
    duration: opt.Duration = None,
    qps: opt.Qps = None,
    max_latency_ms: opt.MaxLatencyMs = None,
    samples_per_query: opt.SamplesPerQuery = None,
    user_conf: opt.UserConf = None,
    max_batch_size: opt.MaxBatchSize = None,
    max_batch_delay_ms: opt.MaxBatchDelayMs = None,
    workers: opt.Workers = None,
    trace_level: opt.TraceLevel = None,
    trace_queries: opt.TraceQueries = None,
    trace_scored: opt.TraceScored = False,
    timeout: opt.Timeout = None,
    load_timeout: opt.LoadTimeout = None,
) -> None:
    """Only its signature is used."""


def with_run_options(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command the shared options, which reach its `**given` ready for `check_settings`.

    It does not get those named in `without`, nor those that it declares itself.
    """

    def decorate(command: Command) -> Command:
        *own, _given = inspect.signature(command).parameters.values()
        left_out = {*without, *(parameter.name for parameter in own)}
        shared = [
            p for p in inspect.signature(_shared).parameters.values() if p.name not in left_out
        ]

        @wraps(command)
        def with_options(**given: Any) -> None:
            if "options" not in left_out:
                given["options"] = opt.parse_options(given["options"])
            if "inputs" not in left_out:
                given["inputs"] = given["inputs"] or None
            command(**given)

        # Help lists its panels in the order of their first options.
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*shared, *own)]
        with_options.__annotations__ = {p.name: p.annotation for p in parameters}
        vars(with_options)["__signature__"] = inspect.Signature(parameters)
        return with_options

    return decorate
