"""The findings that come from the scored pass's own records, and so need no trace."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from spanbench.analysis import waste
from spanbench.analysis.table import Row, Unit
from spanbench.analysis.tail.recorded import Recorded
from spanbench.analysis.views.registry import RunViews
from spanbench.conf.choices import Scenario
from spanbench.report.findings.finding import LESS_GARBAGE, TAIL, Finding, again, named, show
from spanbench.report.units import counted, duration_ns, percent, significant
from spanbench.store.result import setting
from spanbench.store.run_folder import Run

_MUCH_CPU_WAIT, _MUCH_QUEUEING, _MUCH_HOLDING, _MUCH_PADDING = 0.1, 0.5, 0.2, 0.25
_LEAST_NS = 100_000
"""A shorter wait or call is mostly the cost of waking a thread, or of the harness."""
_NET_GAIN = 0.1
"""Padding trades fewer calls for more work, so a change must be likely to gain this share."""
_TAIL_RATIO, _UNEXPLAINED_TAIL_RATIO, _TAIL_EXTRA_NS = 2, 3, 1_000_000
_COMPILERS = ("compile", "xla")
_DATASETS_THAT_PAD = ("arrays", "text")
_IDLE_FIRST = "Measure again on an idle machine before you change anything."
_IN_THE_MODEL = "Look for work that only some calls do, a lock or I/O."
_TAIL_ADVICE = {
    "input": "Look at what makes those samples slow, or limit their length.",
    "gc": LESS_GARBAGE,
    "page_faults": "Reuse large buffers, so that a call touches no fresh memory.",
}
_TAIL_WORDS = {
    "queue": "queueing",
    "blocked": "sleeping or blocking",
    "throttled by a CPU quota": "throttling by a CPU quota",
    "long inputs or outputs": "the length of inputs or outputs",
    "slow samples": "a set of slow samples",
    "page faults": "the handling of page faults",
}


def short_of_cores(views: RunViews) -> Iterator[Finding]:
    recorded = views.recorded
    run, waits = views.run, waste.cpu_waits(recorded)
    if waits is None or waits.share < _MUCH_CPU_WAIT:
        return
    cores, workers = run.environment.cpu_count or 1, setting(run, "workers") or 1
    threads = 1 if recorded.on_accelerator else setting(run, "threads") or 1
    competing = run.performance and run.performance.competing_cores
    waited = f"waited for a CPU for {percent(waits.share)} of the time that they were ready to run"
    # One waiting thread can hold up all the others, so all of its wait may be lost.
    began_ns = recorded.issued_ns if recorded.scenario.is_queued else recorded.start_ns
    saving = min(1, waits.wait_ns / (recorded.end_ns - began_ns).sum())
    if threads * workers > cores:
        text = f"{threads * workers} threads share {counted(cores, 'core')}, and {waited}."
        fewer = {"threads": max(1, cores // workers)} | (
            {"workers": cores} if workers > cores else {}
        )
        advice, command = "Use no more threads than cores.", again(run, "tail", **fewer)
        yield Finding("threads", text, advice, saving, command, value=waits.share)
    elif competing or waits.wait_ns >= _LEAST_NS * len(recorded.size):
        text, advice = f"The model's threads {waited}.", _IDLE_FIRST
        if competing:
            text += f" Other processes took {competing:.1f} cores."
        else:
            advice += " If it was idle, the model starts more threads than there are cores."
        yield Finding("busy", text, advice, saving, again(run, "tail"), value=waits.share)


def recompilation(views: RunViews) -> Iterator[Finding]:
    run, recorded = views.run, views.recorded
    if not (count := run.performance and run.performance.compilations):
        return
    lost_ns = waste.longest_stalls_ns(recorded, count)
    text = (
        f"The model was compiled {counted(count, 'time')} while it was timed. The slowest "
        f"{counted(min(count, len(recorded.size)), 'batch', 'batches')} took "
        f"{duration_ns(lost_ns)} more than usual."
    )
    advice = "Keep the shapes, types and Python values inside the model the same in every call."
    command = show(run, "tail")
    if compilers := [name for name in _COMPILERS if name in (setting(run, "options") or {})]:
        advice += " Or run it without the compiler."
        command = again(run, "tail", options=dict.fromkeys(compilers))
    saving = lost_ns / recorded.duration_ns.sum()
    yield Finding(
        "recompilation", text, advice, saving, command, "tail", value=count, unit=Unit.COUNT
    )


def waiting(views: RunViews) -> Iterator[Finding]:
    recorded = views.recorded
    if (waits := waste.query_waits(recorded)) is None:
        return
    run, mean_size = views.run, float(recorded.size.mean())
    queued, held = waits.queued_ns / waits.latency_ns, waits.held_ns / waits.latency_ns
    # Less waiting also makes smaller batches, so at best a query takes only its share of one.
    saving = 1 - recorded.duration_ns.sum() / recorded.size.sum() / waits.latency_ns
    if queued >= _MUCH_QUEUEING and waits.queued_ns >= _LEAST_NS:
        text = f"The mean query spends {percent(queued)} of its latency in the queue."
        advice, command = _lighter_load(run, recorded)
        yield Finding("queue", text, advice, saving, command, "tail", value=queued)
    largest = setting(run, "max_batch_size") or 1
    # A delay that fills the batches may be what lets the model keep up.
    if held >= _MUCH_HOLDING and mean_size <= largest / 2:
        text = (
            f"Batches never fill: they hold {mean_size:.3g} of {largest} samples on average, and "
            f"waiting for more takes {percent(held)} of the mean query's latency."
        )
        command = again(run, "tail", max_batch_delay_ms=None)
        yield Finding(
            "batch_delay",
            text,
            "Start a batch as soon as a worker is free.",
            saving,
            command,
            value=held,
        )


def unfilled_batches(views: RunViews) -> Iterator[Finding]:
    """Find queries that are split into small batches because their samples differ in shape."""
    run, recorded = views.run, views.recorded
    if not _may_choose_padding(run) or setting(run, "pads_lengths"):
        return
    largest = setting(run, "max_batch_size") or 1
    if (found := waste.split_by_shape(recorded, largest)) and found.likely_gain >= _NET_GAIN:
        text = (
            f"Batches never fill: they hold {recorded.size.mean():.3g} of {largest} samples on "
            "average, because only samples of one shape share a batch."
        )
        advice = (
            "If they differ only in length, pad them, and check that the answers stay the same."
        )
        command = again(run, "tail", options={"padding": "true"})
        yield Finding("unfilled_batches", text, advice, found.most_gain, command)


def padding(views: RunViews) -> Iterator[Finding]:
    run, recorded = views.run, views.recorded
    if np.median(recorded.duration_ns) < _LEAST_NS:
        return
    if max(sizes := setting(run, "padded_batch_sizes") or [1]) > 1:
        if (share := waste.padded_rows_share(recorded, sizes)) >= _MUCH_PADDING:
            yield _batch_padding(run, recorded, share, sizes)
    elif _may_choose_padding(run) and setting(run, "pads_lengths"):
        found = waste.padded_lengths(recorded)
        if found and found.share >= _MUCH_PADDING and found.likely_gain >= _NET_GAIN:
            text = (
                f"{percent(found.share)} of the input is padding, because a batch is as long as "
                "its longest sample."
            )
            advice = "Put only samples of one length in a batch."
            command = again(run, "tail", options={"padding": "false"})
            yield Finding("padding", text, advice, found.most_gain, command, value=found.share)


def _batch_padding(run: Run, recorded: Recorded, share: float, sizes: list[int]) -> Finding:
    text = f"{percent(share)} of the rows that the model computes are padding, because "
    changes: dict[str, Any]
    if len(sizes) > 1:
        text += "it is compiled for only a few batch sizes."
        advice, changes = "Smaller batches need less padding.", {"max_batch_size": sizes[-2]}
    else:
        text += f"it takes only batches of {sizes[0]}."
        advice = "Export it with a batch axis of any size, or send it full batches."
        changes = {"scenario": "MultiStream", "samples_per_query": sizes[0], "concurrency": None}
        changes |= dict.fromkeys(("qps", "max_latency_ms", "max_batch_delay_ms", "workers"))
    return Finding("padding", text, advice, share, again(run, "tail", **changes))


def tail(views: RunViews) -> Iterator[Finding]:
    recorded = views.recorded
    run, table = views.run, views.table("tail")
    slow_ns, median_ns = table.figure("slow_latency_ns"), table.figure("median_latency_ns")
    # A single slow query is as likely to be caused by the machine as by the model.
    if not table.figure("stands_out") or table.figure("slow_queries") < 2 or not median_ns:
        return
    row, ratio = table.rows[0], slow_ns / median_ns
    is_named = row["kind"] != "unexplained"
    least_ratio = _TAIL_RATIO if is_named else _UNEXPLAINED_TAIL_RATIO
    if ratio < least_ratio or row["extra_ns"] < _TAIL_EXTRA_NS:
        return
    if row["kind"] == "cpu_wait" and any(short_of_cores(views)):
        return
    units = "batches" if recorded.scenario is Scenario.OFFLINE else "queries"
    text = (
        f"The slowest 1% of {units} take {duration_ns(slow_ns)} on average, "
        f"{significant(ratio)} times the median's {duration_ns(median_ns)}. "
    )
    share = percent(min(1, row["share"]))
    if is_named:
        cause = _cause_words(row)
        text += f"{cause[0].upper()}{cause[1:]} accounts for {share} of the difference."
    else:
        text += f"{share} of the difference is {row['cause']}."
    advice, command = _tail_remedy(run, recorded, row)
    saving = min(1, row["extra_ns"] / slow_ns)
    yield Finding("tail", text, advice, saving, command, "tail", TAIL, ratio, Unit.RATIO)


def _cause_words(row: Row) -> str:
    if row["why"]:
        return f"{row['kind']} {named(row['name'])}"
    return str(_TAIL_WORDS.get(row["cause"], row["cause"]))


def _tail_remedy(run: Run, recorded: Recorded, row: Row) -> tuple[str, str]:
    kind = row["kind"]
    if row["why"]:
        return _TAIL_ADVICE.get(row["why"], _IN_THE_MODEL), show(run, "tail")
    if kind == "queue":
        return _lighter_load(run, recorded)
    if kind == "batch_size" and (largest := int(recorded.size.max())) > 1:
        advice = "Smaller batches end sooner, but the model may then serve fewer queries."
        return advice, again(run, "tail", max_batch_size=largest // 2)
    if kind == "cpu_wait" and "quota" in row["cause"]:
        return "Raise the quota, or use fewer threads.", again(run, "tail", threads=1)
    if kind == "cpu_wait":
        return _IDLE_FIRST, again(run, "tail")
    if recorded.is_served and kind not in _TAIL_ADVICE:
        return "Look in the server's own logs or traces at those times.", show(run, "tail")
    if kind == "unexplained" and recorded.duration_ns.max() < row["extra_ns"] / 2:
        return f"No call of the model took that long. {_IDLE_FIRST}", again(run, "tail")
    advice = _TAIL_ADVICE.get(kind, _IN_THE_MODEL)
    if kind in ("input", "gc") or (run.trace and run.trace.scored):
        return advice, show(run, "tail")
    traced = {"trace_level": "framework", "trace_scored": True, "trace_queries": None}
    return f"{advice} A trace of the scored pass shows where.", again(run, "tail", **traced)


def _lighter_load(run: Run, recorded: Recorded) -> tuple[str, str]:
    advice = "Lower the load, or serve it with larger batches or more workers."
    workers = setting(run, "workers") or 1
    if recorded.scenario is Scenario.CONCURRENT:
        at_once = workers * (setting(run, "max_batch_size") or 1)
        fewer = min(at_once, (setting(run, "concurrency") or 1) // 2)
        return advice, again(run, "tail", concurrency=max(1, fewer))
    # An overloaded run completes fewer queries than it is offered.
    completed_qps = 1e9 * recorded.size.sum() / recorded.end_ns.max()
    qps = min(completed_qps, setting(run, "qps") or completed_qps) / 2
    return advice, again(run, "tail", qps=float(f"{qps:.2g}"))


def _may_choose_padding(run: Run) -> bool:
    return setting(run, "dataset") in _DATASETS_THAT_PAD and not setting(run, "generation")
