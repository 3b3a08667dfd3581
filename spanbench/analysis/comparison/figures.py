"""Choose the figures of a round by which contenders are judged. Lower is better in each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from spanbench.analysis.statistics.peak import PRECISION
from spanbench.analysis.statistics.repeats import metric_name, round_time_ns
from spanbench.conf.choices import Scenario
from spanbench.conf.user_conf import field_for
from spanbench.store.result import Performance, setting
from spanbench.store.run_folder import Run

TIME_PER_TOKEN = "time per token"
"""This is the inverse of the tokens a second."""
_USUAL_PERCENTILES = {Scenario.SINGLE_STREAM: 0.9, Scenario.MULTI_STREAM: 0.99}


@dataclass(frozen=True)
class Figure:
    name: str
    rounds_ns: Callable[[Sequence[Run]], list[float | None]]
    """Returns the figure of each round, or None where the round is INVALID or lacks it."""
    resolution: float = 1
    """Two values within this factor can be equal in truth, even if every round repeats them."""


def judged_figures(runs: Sequence[Run]) -> list[Figure]:
    """Return a round's typical time, followed by the scenario's own metrics if they are others."""
    figures = [Figure(metric_name(runs[0]), lambda rounds: list(map(round_time_ns, rounds)))]
    if setting(runs[0], "find_peak"):
        # Each contender runs at its own peak, so their latencies are not comparable.
        return [replace(figures[0], resolution=PRECISION)]
    scenario = Scenario(setting(runs[0], "scenario"))
    counts_tokens = all(run.performance and run.performance.tokens for run in runs)
    if scenario is not Scenario.OFFLINE:
        tail = _tail_percentile(runs[0], scenario)
        # This is the plain percentile. MLPerf's early-stopping estimate adds a margin that shrinks
        # with the number of queries, so it would favour the contender that answered more of them.
        figures.append(_of_valid_rounds(f"{tail} latency", lambda each: each.latency_ns.get(tail)))
    if counts_tokens and scenario in (Scenario.SERVER, Scenario.CONCURRENT):
        figures += _token_times(tail)
    if counts_tokens and scenario is not Scenario.SERVER:
        # Without this, a model could win by ending its answers early.
        figures.append(_of_valid_rounds(TIME_PER_TOKEN, _time_per_token_ns))
    elif scenario is Scenario.CONCURRENT:
        figures.append(_of_valid_rounds("time per request", lambda p: 1e9 / p.samples_per_second))
    return figures


def other_token_figures(runs: Sequence[Run]) -> list[Figure]:
    """Return the token times that are shown with their ratios, but decide no verdict."""
    return [] if setting(runs[0], "find_peak") else _token_times("p50")


def _tail_percentile(run: Run, scenario: Scenario) -> str:
    if scenario is Scenario.CONCURRENT:
        return "p99"
    chosen = setting(run, f"loadgen.{field_for('target_latency_percentile', scenario)}")
    name = f"p{100 * (chosen or 0):.6g}"
    if name != "p50" and run.performance and name in run.performance.latency_ns:
        return name
    return f"p{100 * _USUAL_PERCENTILES.get(scenario, 0.99):g}"


def _of_valid_rounds(name: str, read: Callable[[Performance], float | None]) -> Figure:
    def rounds_ns(rounds: Sequence[Run]) -> list[float | None]:
        passes = [each.performance for each in rounds]
        return [(read(each) or None) if each and each.valid else None for each in passes]

    return Figure(name, rounds_ns)


def _token_times(percentile: str) -> list[Figure]:
    def figure(name: str, field: str) -> Figure:
        return _of_valid_rounds(
            f"{percentile} {name}",
            lambda each: (getattr(each.tokens, field, None) or {}).get(percentile),
        )

    return [
        figure("time to first token", "first_token_ns"),
        figure("time per output token", "per_output_token_ns"),
    ]


def _time_per_token_ns(performance: Performance) -> float | None:
    tokens = performance.tokens
    return 1e9 / tokens.per_second if tokens and tokens.per_second else None
