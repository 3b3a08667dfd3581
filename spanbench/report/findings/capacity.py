"""Say how much load a model took within its bounds, and how far that answer can be trusted."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from spanbench.analysis.load_curves import LoadCurve, Point, load_curves
from spanbench.analysis.sweep import CLOSE_SHARE, MISSING, Speed, SweepResults
from spanbench.report.units import counted, duration_ns, significant
from spanbench.report.wording import Notice

FIGURE_NAMES = {
    "first_token_p99_ns": "time to the first token",
    "per_output_token_p99_ns": "time per output token",
    "p99_ns": "latency",
}
_REQUESTS_FOR_A_P99 = 100


def capacity_notices(sweep: SweepResults) -> list[Notice]:
    """Return each curve's answer, which has a tone, followed by its cautions, which have none."""
    notices = []
    for curve in load_curves(sweep):
        answer = _answer(curve)
        cautions = [*_gaps(curve), *_client_limit(curve), *_few_requests(curve)]
        if cautions and answer.tone == "good":
            answer = replace(answer, tone="warn")
        if curve.name:
            answer = replace(answer, title=f"{curve.name}: {answer.title}")
        notices += [answer, *_next_step(curve), *cautions, *_plateau(curve)]
    return notices


def describe_load(curve: LoadCurve, *points: Point) -> str:
    """Return the loads with their unit, as in `1, 2 and 4 users`."""
    listed = _listed([point.cell.values[curve.key] for point in points])
    if curve.key == "qps":
        return f"{listed} {'query' if listed == '1' else 'queries'}/s"
    return f"{listed} {'user' if listed == '1' else 'users'}"


def describe_speed(speed: Speed) -> str:
    """Return the throughput and the p99 times, which are per token if the model generates."""
    if speed.first_token_p99_ns and speed.per_output_token_p99_ns:
        return (
            f"{_throughput(speed)}, p99 {duration_ns(speed.first_token_p99_ns)} to the first token "
            f"and {duration_ns(speed.per_output_token_p99_ns)} per output token"
        )
    return f"{_throughput(speed)}, p99 {duration_ns(speed.p99_ns)}"


def _throughput(speed: Speed) -> str:
    if speed.peak_qps:
        return f"{significant(speed.peak_qps)} queries/s at its peak"
    return f"{significant(speed.throughput)} {'tokens' if speed.tokens_per_second else 'samples'}/s"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _answer(curve: LoadCurve) -> Notice:
    best = curve.best
    if best is None or best.speed is None:
        lowest = curve.points[0]
        detail = f"At {describe_load(curve, lowest)}, {_why_not(curve, lowest)}."
        if all(point.is_too_much for point in curve.points):
            return Notice("No load that was tried is within the bounds", detail, "bad")
        return Notice("No load was shown to be within the bounds", detail, "bad")
    load = describe_load(curve, best)
    detail = f"At {load}: {describe_speed(best.speed)}."
    if not curve.bounds.given:
        flags = "--max-latency-ms"
        if best.speed.first_token_p99_ns:
            flags = "--max-ttft-ms and --max-tpot-ms"
        title = f"No bound was given. Add {flags} to find the most load that is fast enough"
        return Notice(title, detail, "warn")
    above = curve.above(best)
    if above and above.is_too_much:
        return Notice(f"The most within the bounds is {load}", detail, "good")
    return Notice(f"The limit was not found: it is at least {load}", detail, "warn")


def _why_not(curve: LoadCurve, point: Point) -> str:
    cell = point.cell
    if cell.failed_requests:
        return f"{counted(cell.failed_requests, 'request')} failed"
    if (speed := point.speed) and (broken := curve.bounds.broken_by(speed)):
        return ", and ".join(
            f"the p99 {FIGURE_NAMES[figure]} was {duration_ns(value_ns)}, over the bound of "
            f"{duration_ns(bound_ns)}"
            if (value_ns := getattr(speed, figure))
            else f"the {FIGURE_NAMES[figure]} was not measured"
            for figure, bound_ns in broken.items()
        )
    if speed and cell.fell_behind:
        answered = significant(speed.samples_per_second)
        return f"only {answered} queries/s were answered, so the queue kept growing"
    if cell.status == MISSING:
        return "nothing has been measured yet"
    if cell.status == "ok":
        return "nothing was timed"
    ending = "was INVALID" if cell.status == "invalid" else "failed"
    return f"the run {ending}: {(cell.error or '').rstrip('.')}"


def _next_step(curve: LoadCurve) -> Iterator[Notice]:
    if (highest := curve.highest_within) is None:
        return
    if above := curve.above(highest):
        detail = f"At {describe_load(curve, above)}, {_why_not(curve, above)}."
        if above.is_too_much and (curve.key == "qps" or above.load - highest.load > 1):
            detail += " Add values between the two to narrow the limit down."
        outcome = "was too much" if above.is_too_much else "has no verdict"
        yield Notice(f"The next load {outcome}", detail)
    elif curve.bounds.given:
        higher = ",".join(f"{factor * highest.load:.10g}" for factor in (2, 4))
        yield Notice("No higher load was tried", f"Add {higher} to --vary {curve.key}.")


def _gaps(curve: LoadCurve) -> Iterator[Notice]:
    if (highest := curve.highest_within) is None:
        return
    lower = [point for point in curve.points if point.load < highest.load]
    if not (failing := [point for point in lower if point.is_too_much]):
        return
    detail = f"At {describe_load(curve, failing[0])}, {_why_not(curve, failing[0])}. "
    if safe := [point for point in lower if point.is_within and point.load < failing[0].load]:
        detail += f"The highest load before that miss is {describe_load(curve, safe[-1])}. "
    yield Notice(
        f"Do not rely on {describe_load(curve, highest)}, because "
        f"{describe_load(curve, *failing)} did not pass",
        detail + "Measure again with a longer --duration.",
    )


def _client_limit(curve: LoadCurve) -> Iterator[Notice]:
    if limited := [point for point in curve.points if point.cell.client_was_the_limit]:
        yield Notice(
            f"At {describe_load(curve, *limited)}, the client was the limit, and not the server",
            "Those times include the client's own delay, so the server may take more. "
            "Run spanbench on a free core or another machine.",
        )


def _few_requests(curve: LoadCurve) -> Iterator[Notice]:
    """Caution about the two points that decide the answer."""
    best = curve.best
    deciding = (best, curve.above(best)) if best else curve.points[:1]
    few = [
        f"{counted(point.speed.requests, 'request')} at {describe_load(curve, point)}"
        for point in deciding
        if point and point.speed and point.speed.requests < _REQUESTS_FOR_A_P99
    ]
    if few:
        yield Notice(
            f"The p99 rests on only {_listed(few)}",
            f"With fewer than {_REQUESTS_FOR_A_P99}, it is just the slowest one. "
            "Give a longer --duration.",
        )


def _plateau(curve: LoadCurve) -> Iterator[Notice]:
    plateau, highest = curve.plateau, curve.highest_within
    if plateau and plateau.speed and highest and plateau.load < highest.load:
        yield Notice(
            f"Throughput stopped growing at {describe_load(curve, plateau)}",
            f"Its {_throughput(plateau.speed)} are within {CLOSE_SHARE:.0%} of the most that any "
            "load gave.",
        )
