"""The time that `tune` minimises in each scenario, read from a trial."""

import math

import numpy as np

from spanbench.analysis.comparison.figures import Figure, judged_figures
from spanbench.analysis.statistics.scored_pass import batch_times_ns
from spanbench.conf.choices import Scenario
from spanbench.store.result import setting
from spanbench.store.run_folder import Run

_STREAMS = (Scenario.SINGLE_STREAM, Scenario.MULTI_STREAM)
_LATE_SHARE = 0.01
_LEAST_UTILISATION = 0.01


def tuned_figure(run: Run) -> Figure:
    """Return the scenario's own metric, among the figures by which `compare` judges a round."""
    figures = judged_figures([run])
    return figures[1] if setting(run, "scenario") in _STREAMS else figures[-1]


def short_trial_ns(trial: Run) -> tuple[float, float]:
    """Return the metric and the typical time of a trial that may be too short to be VALID."""
    performance = trial.performance
    assert performance, "a trial's folder is made once its pass has finished"
    if setting(trial, "scenario") in _STREAMS:
        percentile = tuned_figure(trial).name.removesuffix(" latency")
        return performance.latency_ns[percentile], performance.latency_ns["p50"]
    tokens = performance.tokens
    time_ns = 1e9 / ((tokens and tokens.per_second) or performance.samples_per_second)
    return time_ns, time_ns


def estimated_peak_ns(offline_trial: Run, bound_ns: float) -> float:
    """Estimate the time per query at Server's peak, from a trial at full load.

    A search for the peak takes many passes, so this only chooses the candidates that get one.
    """
    assert offline_trial.performance
    batch_ns = float(np.median(batch_times_ns(offline_trial)))
    capacity_qps = offline_trial.performance.samples_per_second
    at_once = offline_trial.performance.mean_batch_size * setting(offline_trial, "workers")
    # With random arrivals, the share of queries that find more than `n` others waiting falls as
    # exp(-decay * n), where utilisation = decay / (exp(decay) - 1).
    allowed_waiting = (bound_ns / batch_ns - (2 if at_once > 1 else 1)) * at_once
    decay = min(50, -math.log(_LATE_SHARE) / allowed_waiting) if allowed_waiting > 0 else 50
    # With bounds only on tokens, any number may wait.
    utilisation = decay / math.expm1(decay) if decay else 1
    return 1e9 / (capacity_qps * max(_LEAST_UTILISATION, utilisation))
