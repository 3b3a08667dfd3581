"""Describe a run's result in a few lines, for the terminal and the report."""

from collections.abc import Iterator

from spanbench.analysis.statistics.repeats import busiest_cores, parts
from spanbench.conf.choices import Quantize
from spanbench.report.units import counted, duration_ns, significant, size_bytes
from spanbench.report.wording import SummaryLine
from spanbench.store import layout
from spanbench.store.result import (
    Accuracy,
    Client,
    Performance,
    Result,
    Tokens,
    has_latencies,
    is_served,
    setting,
)
from spanbench.store.run_folder import Run

_METRIC_FORMATS = {
    "top1": "top-1 {:.2f}%",
    "exact_match": "exact match {:.2f}%",
    "f1": "F1 {:.2f}%",
    "map": "mAP {:.2f}%",
    "ap50": "AP50 {:.2f}%",
    "ap75": "AP75 {:.2f}%",
    **{f"rouge{kind}": f"ROUGE-{kind} {{:.2f}}" for kind in ("1", "2", "L", "Lsum")},
    "wer": "WER {:.2f}%",
    "cer": "CER {:.2f}%",
    "word_accuracy": "word accuracy {:.2f}%",
    "gen_len": "length {:,.0f}",
    "dice_mean": "mean Dice {:.4f}",
    **{f"dice_{region}": f"{region} {{:.4f}}" for region in ("whole", "core", "enhancing")},
}
_COUNTERS = {
    "model": "",
    "server": ", counted by the server",
    "tokenizer": ", counted by the tokenizer",
    "chunks": ", counting each chunk as a token",
}
_PERCENTILE_FIELDS = {
    "SingleStream": "loadgen.single_stream_target_latency_percentile",
    "MultiStream": "loadgen.multi_stream_target_latency_percentile",
    "Server": "loadgen.server_target_latency_percentile",
}


def precision(result: Result) -> str | None:
    """Return the kind of quantization, or else the type that the model computed in."""
    is_plain = setting(result, "quantize") in (None, Quantize.NONE)
    found: str | None = setting(result, "dtype" if is_plain else "quantize")
    return found


def describe_system(result: Result) -> str:
    device = " ".join(filter(None, (setting(result, "device"), result.environment.gpu)))
    if is_served(result):
        device = setting(result, "source")["url"]
    threads = setting(result, "threads")
    parts = [device, precision(result), threads and counted(threads, "thread")]
    if (workers := setting(result, "workers") or 1) > 1:
        parts.append(f"{workers} {'requests at once' if is_served(result) else 'workers'}")
    parts += [f"{key}={value}" for key, value in (setting(result, "options") or {}).items()]
    return (
        f"{setting(result, 'model_name')} on {setting(result, 'backend')} "
        f"({', '.join(filter(None, parts))})"
    )


def describe_departures(result: Result) -> str | None:
    """Say how the run departs from MLPerf's rules, or return None if it does not."""
    departures = result.performance and result.performance.departures
    return f"Not an MLPerf result: {', '.join(departures)}." if departures else None


def performance_lines(result: Result, performance: Performance) -> Iterator[SummaryLine]:
    """Yield the lines that follow the score."""
    scenario = setting(result, "scenario")
    for reason in performance.reasons:
        yield SummaryLine("Why", reason, "bad")
    if performance.compilations:
        compiled = counted(performance.compilations, "compilation")
        yield SummaryLine(
            "", f"{compiled} happened while timing, so these times include compiling", "warn"
        )
    if performance.traced:
        yield SummaryLine("", "this pass was traced, so its times include the trace's cost", "warn")
    if has_latencies(result):
        yield SummaryLine("Latency", _percentiles(performance.latency_ns))
    rates = []
    if performance.unit == "ns":
        rates.append(f"{significant(performance.samples_per_second)} samples/s")
    if tokens := performance.tokens:
        rates.append(f"{significant(tokens.per_second)} tokens/s")
        for label, times_ns in (
            ("First token", tokens.first_token_ns),
            ("Per token", tokens.per_output_token_ns),
            ("Chunk gap", tokens.chunk_gap_ns),
        ):
            if times_ns:
                yield SummaryLine(label, _percentiles(times_ns))
    if rates:
        yield SummaryLine("Throughput", ", ".join(rates))
    if (goodput := performance.goodput_per_second) is not None and describe_bounds(
        result, given=True
    ):
        yield SummaryLine("Goodput", f"{significant(goodput)} requests/s within every bound")
    if tokens and tokens.mean_output:
        yield SummaryLine("Tokens", describe_token_counts(tokens))
    work = counted(performance.queries, "query", "queries")
    if scenario == "Offline":
        work = counted(performance.samples, "sample")
    elif scenario == "MultiStream":
        work += f" of {setting(result, 'samples_per_query')}"
    elif scenario == "Concurrent":
        work = counted(performance.samples, "request")
    work += f" in {significant(performance.duration_s)} s"
    client = performance.client
    if performance.mean_batch_size > 1 or not (client or scenario == "SingleStream"):
        work += f", mean batch {performance.mean_batch_size:.3g}"
    if client:
        yield SummaryLine("Ran", work)
        yield from _client_lines(client)
    else:
        yield SummaryLine("Ran", f"{work}, peak memory {size_bytes(performance.peak_memory_bytes)}")
    if cores := performance.competing_cores:
        busy = (
            f"other processes took {cores:.1f} cores and slowed this pass; rerun on an idle machine"
        )
        yield SummaryLine("", busy, "warn")
    if performance.planned_memory_bytes is not None:
        yield SummaryLine("", f"{size_bytes(performance.planned_memory_bytes)} of planned memory")


def describe_token_counts(tokens: Tokens) -> str:
    counts = [
        f"{significant(mean)} {name}"
        for name, mean in (
            ("in", tokens.mean_input),
            ("cached", tokens.mean_cached),
            ("out", tokens.mean_output),
        )
        if mean is not None
    ]
    return f"{', '.join(counts)} on average{_COUNTERS[tokens.counted_by]}"


def describe_client(client: Client) -> str:
    lag = f", p99 lag {duration_ns(client.lag_ns['p99'])}" if client.lag_ns else ""
    return f"busy {client.busy_share:.0%} of the time{lag}"


def _client_lines(client: Client) -> Iterator[SummaryLine]:
    yield SummaryLine("Client", describe_client(client))
    if client.was_the_limit:
        limit = (
            "the client was the limit, so the server may be faster than these figures say; "
            "give the client an idle core, or run several"
        )
        yield SummaryLine("", limit, "warn")


def describe_bounds(result: Result, given: bool = False) -> list[str]:
    """Describe the bounds on a request, or with `given` only those that the user chose."""
    names = {"max_latency_ms": "", "max_ttft_ms": " to the first token", "max_tpot_ms": " a token"}
    bounds_ns = {
        name: setting(result, name) * 1e6
        for name in names
        if setting(result, name) and (result.config[name].is_chosen or not given)
    }
    if setting(result, "loadgen.server_target_latency_ns") == 0 and not given:
        # With no bound on the whole query, both bounds on tokens apply, even one that is a default.
        for name, field in (("max_ttft_ms", "ttft_latency"), ("max_tpot_ms", "tpot_latency")):
            bounds_ns[name] = setting(result, f"loadgen.{field}")
    return [duration_ns(bounds_ns[name]) + names[name] for name in names if bounds_ns.get(name)]


def _percentiles(times_ns: dict[str, int]) -> str:
    return "   ".join(f"{p} {duration_ns(times_ns[p])}" for p in ("p50", "p90", "p99", "max"))


def headline(result: Result, performance: Performance) -> tuple[str, str]:
    """Return the score, and a phrase that says what it measures, which may be empty."""
    scenario = setting(result, "scenario")
    if performance.value is None:
        return "no score", "requests failed" if performance.errors else "too few queries"
    if scenario == "Concurrent":
        bound = f"; p99 bound {', '.join(bounds)}" if (bounds := describe_bounds(result)) else ""
        in_flight = f"{setting(result, 'concurrency'):,} in flight{bound}"
        return f"{significant(performance.value)} requests/s", in_flight
    if scenario == "Offline":
        return f"{significant(performance.value)} samples/s", ""
    percentile = f"p{100 * setting(result, _PERCENTILE_FIELDS[scenario]):.6g}"
    if scenario == "Server":
        bound = ", ".join(describe_bounds(result)) or "on tokens only"
        offered = significant(setting(result, "qps"))
        # A run that fell behind completes fewer queries than it is offered.
        rate = f"offered {offered}, a default rate and not the peak"
        if performance.peak_qps:
            rate = f"confirms the peak of {significant(performance.peak_qps)}"
            if any(map(busiest_cores, _searches(result))):
                rate += ", which may be too low because the machine was busy"
        elif (qps := result.config["qps"]).source != "calibration":
            rate = f"{'asked for' if qps.is_chosen else 'offered'} {offered}"
        return f"{significant(performance.value)} queries/s", f"{rate}; {percentile} bound {bound}"
    if not performance.metric.startswith("early_stopping"):
        return duration_ns(performance.value), "p90 latency, to the last token"
    return duration_ns(performance.value), f"{percentile} latency, early-stopping estimate"


def _searches(result: Result) -> list[Result]:
    return [result, *(parts(result, layout.REPEATS) if isinstance(result, Run) else ())]


def describe_scores(metrics: dict[str, float]) -> str:
    return "  ".join(
        _METRIC_FORMATS[name].format(value) if name in _METRIC_FORMATS else f"{name} {value:.4g}"
        for name, value in metrics.items()
    )


def accuracy_sentence(accuracy: Accuracy) -> str:
    text = f"{describe_scores(accuracy.metrics)} on {counted(accuracy.samples, 'sample')}"
    if accuracy.subset:
        text += ", a subset"
    if target := accuracy.target:
        minimum = describe_scores({target.metric: target.minimum})
        text += f"; {'meets' if target.met else 'is under'} its target of {minimum}"
    return text
