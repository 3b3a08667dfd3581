"""The ways in which a run departs from MLPerf's rules, so that it never passes for official."""

from spanbench.conf.choices import Rules, Scenario
from spanbench.conf.manifest import Manifest
from spanbench.conf.option_values import DECODING_OPTIONS
from spanbench.conf.settings import RunSettings
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.harness.rules.load_settings import TOKEN_BOUNDS, LoadGenSettings, built_in_rules

_MAY_ONLY_RISE = {
    "min_duration_ms": "a shorter duration",
    "min_query_count": "fewer queries",
    "performance_sample_count_override": "fewer loaded samples",
}
_FIXED = {
    "server_target_latency_ns": "another latency bound",
    "multi_stream_samples_per_query": "another query size",
    "single_stream_target_latency_percentile": "another percentile",
    "multi_stream_target_latency_percentile": "another percentile",
    "server_target_latency_percentile": "another percentile",
    "qsl_rng_seed": "other seeds",
    "sample_index_rng_seed": "other seeds",
    "schedule_rng_seed": "other seeds",
    "performance_issue_same": "one sample repeated",
    "performance_issue_unique": "each sample sent once",
    "use_token_latencies": "other token rules",
    "infer_token_latencies": "other token rules",
    "token_latency_scaling_factor": "other token rules",
    "sample_concatenate_permutation": "another sample order",
}


def departures(
    settings: RunSettings, manifest: Manifest, dataset: str, loadgen: LoadGenSettings
) -> list[str]:
    """Return a short phrase for each departure. The list is empty if the run kept every rule."""
    if settings.scenario is Scenario.CONCURRENT:
        return ["Concurrent is not an MLPerf scenario"]
    if settings.rules is Rules.QUICK:
        return ["quick rules"]
    scenario, benchmark = loadgen.scenario, manifest.benchmark
    rules, used = built_in_rules(manifest.name_in_rules, scenario), loadgen.values
    if benchmark and not rules["performance_sample_count_override"]:
        rules["performance_sample_count_override"] = benchmark.samples
    found = [text for name, text in _MAY_ONLY_RISE.items() if used[name] < rules[name]]
    found += [text for name, text in _FIXED.items() if used.get(name) != rules.get(name)]
    if rules["use_token_latencies"] and any(used.get(n) != rules.get(n) for n in TOKEN_BOUNDS):
        found.append("another latency bound")
    if any(used[name] != rules[name] for name in ("max_duration_ms", "max_query_count")):
        found.append("a cap on the run")
    if benchmark is None and rules == built_in_rules("*", scenario):
        found.append("a model that has no rules")
    if dataset == SYNTHETIC:
        found.append("synthetic samples")
    elif benchmark and dataset != benchmark.dataset:
        found.append("another data set")
    is_held_out = settings.calibration_count and not settings.calibration_dir
    if settings.count or is_held_out or used["accuracy_sample_count_override"]:
        found.append("part of the data set")
    if settings.options.keys() & set(DECODING_OPTIONS):
        found.append("other decoding")
    if settings.trace_scored:
        found.append("a traced pass")
    return list(dict.fromkeys(found))
