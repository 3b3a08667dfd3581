"""Describe a comparison in sentences, which the terminal, Markdown and HTML share."""

from collections.abc import Iterator
from dataclasses import replace

from spanbench.analysis.comparison.gate import (
    accuracy_losses,
    baseline_of,
    memory_growth,
    why_scores_differ,
)
from spanbench.analysis.table import Unit
from spanbench.conf.choices import Quantize
from spanbench.report.findings.summary import describe_scores
from spanbench.report.units import counted, duration_ns, format_cell, significant, size_bytes
from spanbench.report.wording import Notice
from spanbench.store.comparison import Check, Comparison, Contender, FigureRatio, Pair, ServingCost

_NOTABLE_ACCURACY_SHARE = 0.01
_NOTABLE_MEMORY_SHARE = 0.2


def title(comparison: Comparison) -> str:
    shared = comparison.shared
    subject = str(shared.get("model_name", "Models"))
    if "backend" in shared:
        subject += f" on {shared['backend']}"
    precision = "dtype" if shared.get("quantize") in (None, Quantize.NONE) else "quantize"
    system = [str(shared[name]) for name in ("device", precision) if name in shared]
    if isinstance(threads := shared.get("threads"), int):
        system.append(counted(threads, "thread"))
    load = [str(shared[name]) for name in ("scenario", "dataset") if name in shared]
    if isinstance(users := shared.get("concurrency"), int):
        load[0] += f" with {counted(users, 'user')}"
    if shared.get("scenario") == "Server":
        if shared.get("find_peak"):
            load[0] += " at each one's peak rate"
        elif isinstance(qps := shared.get("qps"), int | float):
            load[0] += f" at {significant(qps)} queries/s"
        if isinstance(bound_ms := shared.get("max_latency_ms"), int | float) and bound_ms:
            load.insert(1, f"bound {duration_ns(bound_ms * 1e6)}")
    text = subject + (f" ({', '.join(system)})" if system else "")
    return f"{text}: {', '.join(load)}" if load else text


def method(comparison: Comparison) -> str:
    """Say how the intervals were computed, or return "" if there are none."""
    if not any(pair.low for pair in comparison.pairs):
        return ""
    rounds = max(len(each.rounds_ns) for each in comparison.contenders)
    if comparison.shared.get("find_peak"):
        return f"Intervals are over {rounds} searches, and allow for each search's precision."
    source = f"{rounds} rounds in shuffled order" if comparison.interleaved else "the repeats"
    count = len(comparison.pairs)
    several = [f"all {count} pairs"] if count > 1 else []
    if (figures := len(comparison.pairs[0].figures)) > 1:
        several.append("both figures" if figures == 2 else f"all {figures} figures")
    together = f", and hold for {' and '.join(several)} at once" if several else ""
    apart = any(pair.token_figures or pair.serving_cost for pair in comparison.pairs)
    others = " Those that do not decide the verdict each hold alone." * bool(apart and several)
    return f"Intervals are over {source}, each in a new process{together}.{others}"


def statements(comparison: Comparison) -> list[Notice]:
    """Return the conclusions, most important first. Failures and answers come before speed."""
    answers = _answer_notices(comparison)
    checks = [notice for each in comparison.checks if (notice := _check_notice(comparison, each))]
    changes, speed, busy = list(_changes(comparison)), _speed(comparison), _busy(comparison)
    failures, limited = list(_failures(comparison)), list(_client_limits(comparison))
    if busy or limited:
        speed[0] = replace(speed[0], tone="warn")
    return [
        *failures,
        *(each for each in answers if each.tone),
        *sorted(checks, key=lambda each: ("bad", "warn", "good").index(each.tone)),
        *speed,
        *_serving_costs(comparison),
        *limited,
        *busy,
        *changes,
        *(each for each in answers if not each.tone),
    ]


def alarms(comparison: Comparison) -> list[Notice]:
    """Return the conclusions to print on stderr when the output is JSON."""
    bad = [each for each in statements(comparison) if each.tone == "bad"]
    return [*bad, *_client_limits(comparison), *_busy(comparison)]


def _failures(comparison: Comparison) -> Iterator[Notice]:
    for each in (each for each in comparison.contenders if each.errors):
        failed = counted(sum(each.errors.values()), "request")
        rounds = f"{each.rounds_with_errors} of {counted(len(each.rounds_ns), 'round')}"
        causes = ", ".join(f"{cause}: {count:,}" for cause, count in each.errors.items())
        yield Notice(f"{failed} to {each.name} failed, in {rounds}", causes, "bad")


def _client_limits(comparison: Comparison) -> Iterator[Notice]:
    for each in (each for each in comparison.contenders if each.client_limited_rounds):
        rounds = f"{each.client_limited_rounds} of {counted(len(each.rounds_ns), 'round')}"
        text = f"The client was the limit for {each.name} in {rounds}"
        yield Notice(text, "the server may be faster than these figures", "warn")


def _serving_costs(comparison: Comparison) -> Iterator[Notice]:
    """Say what serving adds, which the difference is only if both are the same model."""
    by_name = {each.name: each for each in comparison.contenders}
    for pair in comparison.pairs:
        if not (cost := pair.serving_cost) or pair.baseline != comparison.baseline:
            continue
        candidate = by_name[pair.candidate]
        local, served = sorted((by_name[pair.baseline], candidate), key=lambda each: each.served)
        details = [f"95% interval {span}"] if (span := cost_interval_text(cost)) else []
        amount, metric = duration_ns(abs(cost.added_ns)), comparison.metric
        # Rounds of 2 to 5 ms against 10 µs leave the difference's size open, but not its sign.
        if _spans(0, cost.low_ns, cost.high_ns) and _spans(1, pair.low, pair.high):
            text = f"What serving adds to the {metric} of {local.name} is within the noise"
        elif cost.added_ns < 0:
            text = f"The {metric} of {served.name} is {amount} lower than that of {local.name}"
            if cost.low_ns is not None:
                details.append("the server runs the model faster, which hides what serving adds")
        elif candidate.agreement and candidate.agreement.differs:
            text = f"The {metric} of {served.name} is {amount} higher than that of {local.name}"
            details.append("their answers differ, so this may not be the cost of serving alone")
        else:
            text = f"Serving adds {amount} to the {metric} of {local.name}"
            if len(by_name) > 2:
                text += f", at {served.name}"
            if not candidate.agreement:
                details.append("no answers show that the server runs the same model")
        yield Notice(text, "; ".join(details), "warn" if pair.why else "")


def _spans(value: float, low: float | None, high: float | None) -> bool:
    return low is not None and high is not None and low < value < high


def cost_interval_text(cost: ServingCost) -> str | None:
    if cost.low_ns is None:
        return None
    return f"{format_cell(cost.low_ns, Unit.NS)} to {format_cell(cost.high_ns, Unit.NS)}"


def _answer_notices(comparison: Comparison) -> list[Notice]:
    checked = [each for each in comparison.contenders if each.agreement]
    found = [
        Notice(
            f"The answers of {each.name} and {comparison.baseline} cannot be checked"
            if each.agreement.non_finite
            else f"{each.name} gives different answers from {comparison.baseline}",
            why,
            "bad",
        )
        for each in checked
        if each.agreement and (why := each.agreement.why)
    ]
    if found or not checked:
        return found
    everyone = len(checked) == len(comparison.contenders) - 1
    names = ", ".join(each.name for each in checked)
    whose = "Their answers agree" if everyone else f"{names} and {comparison.baseline} agree"
    basis = "on a few random inputs" if comparison.shared.get("dataset") == "synthetic" else ""
    return [Notice(whose, basis)]


def _busy(comparison: Comparison) -> list[Notice]:
    if not (count := sum(each.busy_rounds for each in comparison.contenders)):
        return []
    passes = counted(count, "pass", "passes")
    text = f"Other processes competed for the CPU in {passes}"
    detail = "only a difference far outside the noise is judged; its size may differ when idle"
    if not all(pair.figures for pair in comparison.pairs):
        detail = "do not trust these times; compare again on an idle machine"
    return [Notice(text, detail, "warn")]


def warnings(comparison: Comparison) -> list[str]:
    """Return the warnings, and why any verdict was withheld if the headline does not say."""
    said = {each.text for each in statements(comparison)}
    withheld = dict.fromkeys(pair.why or _work_text(pair) for pair in comparison.pairs)
    notes = dict.fromkeys(
        note for each in comparison.contenders if each.agreement for note in each.agreement.notes
    )
    return [*comparison.warnings, *notes, *(why for why in withheld if why and why not in said)]


def _work_text(pair: Pair) -> str | None:
    work = "; ".join(pair.different_work)
    return f"they did different work: {work}" if work else None


def ratio_text(ratio: float) -> str:
    return f"{significant(ratio)}x" if abs(ratio - 1) > 0.1 else f"{ratio:.3f}x"


def interval_text(low: float | None, high: float | None) -> str | None:
    return f"{ratio_text(low)[:-1]} to {ratio_text(high)[:-1]}" if low and high else None


def figures_of(comparison: Comparison, pair: Pair) -> list[FigureRatio]:
    return pair.figures or [pair.as_figure(comparison.metric)]


def _speed(comparison: Comparison) -> list[Notice]:
    if not comparison.pairs:
        return [Notice("No verdict on speed", "fewer than two have a VALID time", "warn")]
    paired = {name for pair in comparison.pairs for name in (pair.baseline, pair.candidate)}
    wins = [_winner(pair) for pair in comparison.pairs]
    timed = sorted(
        (-wins.count(each.name), each.time_ns, each.name)
        for each in comparison.contenders
        if each.name in paired
    )
    leader, *others = (name for _, _, name in timed)
    by_names = {frozenset((pair.baseline, pair.candidate)): pair for pair in comparison.pairs}
    against = [by_names[frozenset((leader, name))] for name in others]
    unsettled = [pair for pair in against if _winner(pair) != leader]
    pair = (unsettled or against)[0]
    if pair.why:
        found = [Notice("No verdict on speed", pair.why, "warn")]
    elif _winner(pair):
        # A pair uses only the rounds that both finished, so its winner may not be the leader.
        found = [_winning_notice(comparison, pair, len(others) > 1 and not unsettled)]
    else:
        found = [_undecided_notice(comparison, pair, len(others) > 1)]
    shown = [
        each for each in comparison.pairs if each is pair or each.baseline == comparison.baseline
    ]
    return found + list(filter(None, map(_disagreement, shown)))


def _winner(pair: Pair, figure: FigureRatio | None = None) -> str | None:
    return {"faster": pair.candidate, "slower": pair.baseline}.get((figure or pair).verdict)


def _winning_notice(comparison: Comparison, pair: Pair, is_fastest: bool) -> Notice:
    figures = figures_of(comparison, pair)
    figure = next(each for each in figures if each.verdict == pair.verdict)
    assert figure.low is not None and figure.high is not None  # noqa: PT018
    winner, loser, ratios = pair.baseline, pair.candidate, (figure.ratio, figure.low, figure.high)
    if pair.verdict == "faster":
        winner, loser, ratios = loser, winner, (1 / figure.ratio, 1 / figure.high, 1 / figure.low)
    text = f"{ratio_text(ratios[0])} as fast as {loser}"
    if figure is not figures[0]:
        text += f" in {figure.name}"
    elif comparison.shared.get("find_peak"):
        text += " in peak rate"
    text = f"{winner} is the fastest, {text}" if is_fastest else f"{winner} is {text}"
    detail = f"95% interval {interval_text(*ratios[1:])}"
    if figure is figures[0] and len(figures) > 1:
        own = figures[1]
        lead = ratio_text(1 / own.ratio if pair.verdict == "faster" else own.ratio)
        is_shown = own.verdict == pair.verdict
        detail += f"; {lead} in {own.name}" + ("" if is_shown else ", which is inconclusive")
    return Notice(text, detail, "warn" if _disagreement(pair) or pair.different_work else "good")


def _undecided_notice(comparison: Comparison, pair: Pair, of_many: bool) -> Notice:
    lead = "No clear fastest" if of_many else "Inconclusive"
    names = f"{pair.baseline} and {pair.candidate}"
    if _disagreement(pair):
        return Notice(f"{lead}: neither of {names} leads on every figure", "", "warn")
    figures = figures_of(comparison, pair)
    beyond_noise = [each for each in figures if not (each.low or 0) <= 1 <= (each.high or 1)]
    figure = (beyond_noise or figures)[0]
    span = f"{pair.candidate} takes {interval_text(figure.low, figure.high)} times as long"
    advice = "more rounds would narrow that"
    if beyond_noise:
        span, advice = f"{span} in {figure.name}", "the busy machine could explain that"
    text = f"{lead}: {names} cannot be told apart in these rounds"
    return Notice(text, f"{span}; {advice}", "warn")


def _disagreement(pair: Pair) -> Notice | None:
    """Say so if a figure that shows a difference is opposed by another that matters."""
    for shown in (each for each in pair.figures if each.verdict != "inconclusive"):
        for other in pair.figures:
            # A typical time that is within its noise says nothing against the scenario's metric.
            counts = other.verdict != "inconclusive" or pair.verdict == "inconclusive"
            if counts and (shown.ratio - 1) * (other.ratio - 1) < 0:
                unsure = ", though that is inconclusive" * (other.verdict == "inconclusive")
                return Notice(
                    f"The {shown.name} and the {other.name} disagree",
                    f"{pair.candidate} takes {ratio_text(shown.ratio)} as long as {pair.baseline} "
                    f"in the first, and {ratio_text(other.ratio)} in the second{unsure}",
                    "warn",
                )
    return None


def _check_notice(comparison: Comparison, check: Check) -> Notice | None:
    name, limit = check.contender, f"{100 * check.limit:g}%"
    if check.outcome == "undecided":
        return Notice(f"{check.flag} has no verdict on {name}", check.why or "", "warn")
    if check.check == "different":
        # The notices about answers say this already.
        return None
    baseline = baseline_of(comparison)
    candidate = next(each for each in comparison.contenders if each.name == name)
    if check.outcome == "failed":
        detail = f"the limit is {limit}"
        if check.check == "less_accurate":
            text = _score_change(baseline, candidate, check.figure or "")
            detail = f"{check.change:.1%} worse; {detail}" if check.change else detail
        elif check.check == "more_memory":
            text = _memory_change(baseline, candidate)
        else:
            text = f"{name} takes {check.change:,.1%} longer than {baseline.name}"
            if check.figure != comparison.metric or comparison.shared.get("find_peak"):
                text += f" in {check.figure}"
        return Notice(f"Regression: {text}", detail, "bad")
    kind = {"less_accurate": "loss of accuracy", "more_memory": "growth in memory"}
    text = f"No {kind.get(check.check, 'regression')} over {limit} is shown for {name}"
    if check.up_to and check.up_to > check.limit:
        doubt = f"but one of up to {check.up_to:,.1%} in {check.figure} is not ruled out"
        return Notice(text, "; ".join(filter(None, (doubt, check.why))), "warn")
    return Notice(text, check.why or "", "warn" if check.why else "good")


def _changes(comparison: Comparison) -> Iterator[Notice]:
    """Yield the large changes in accuracy and memory that no failed check has reported."""
    baseline = baseline_of(comparison)
    failed = {(c.check, c.contender) for c in comparison.checks if c.outcome == "failed"}
    alike = {
        pair.candidate
        for pair in comparison.pairs
        if pair.baseline == baseline.name and not pair.different_work
    }
    for each in (each for each in comparison.contenders if each is not baseline):
        if ("less_accurate", each.name) not in failed and not why_scores_differ(baseline, each):
            metric, loss = max(accuracy_losses(baseline, each), key=lambda found: found[1])
            if abs(loss) > _NOTABLE_ACCURACY_SHARE:
                text = f"Accuracy is {'worse' if loss > 0 else 'better'}"
                yield Notice(text, _score_change(baseline, each, metric), "bad" if loss > 0 else "")
        growth = memory_growth(baseline, each) if each.name in alike else None
        if (
            growth
            and growth[1] > _NOTABLE_MEMORY_SHARE
            and ("more_memory", each.name) not in failed
        ):
            yield Notice("Memory use is higher", _memory_change(baseline, each), "bad")


def _score_change(baseline: Contender, candidate: Contender, metric: str) -> str:
    before, after = (
        describe_scores({metric: each.accuracy.metrics[metric]} if each.accuracy else {})
        for each in (baseline, candidate)
    )
    return f"{candidate.name} scores {after}, and {baseline.name} scores {before}"


def _memory_change(baseline: Contender, candidate: Contender) -> str:
    before, after = baseline.peak_memory_bytes or 1, candidate.peak_memory_bytes or 1
    return (
        f"{candidate.name} peaks at {size_bytes(after)} of memory, "
        f"{ratio_text(after / before)} the {size_bytes(before)} of {baseline.name}"
    )
