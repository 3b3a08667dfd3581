"""Gives all contenders the same load and accuracy samples, after each is calibrated alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from spanbench.conf.choices import Mode, Rules, Scenario
from spanbench.conf.registry import registered
from spanbench.harness.protocol.preparation import Prepared
from spanbench.store.result import USER_SOURCES
from spanbench.workflows.run.passes import samples_within_limit
from spanbench.workflows.run.plan import Plan

ROUND_MS = 2000
ACCURACY_S = 30
"""Without --mode, accuracy uses as many samples as the slowest contender answers in this time."""

PreparedPlans = Mapping[str, tuple[Plan, Prepared]]
"""Each contender's plan and the result of preparing it, by name."""


def with_short_rounds(plan: Plan) -> Plan:
    """Shorten the default duration of a pass.

    Most of the noise is between processes, so more rounds tell more than longer rounds do.
    """
    loadgen = plan.loadgen.copy()
    if plan.settings.rules is Rules.QUICK:
        loadgen.fill("default", min_duration_ms=ROUND_MS)
    return replace(plan, loadgen=loadgen)


def on_equal_terms(contenders: PreparedPlans) -> PreparedPlans:
    if all(plan.settings.scenario is Scenario.SERVER for plan, _ in contenders.values()):
        contenders = _at_one_server_load(contenders)
    count = min(_affordable_samples(*each) for each in contenders.values())
    return {
        name: (_with_accuracy(plan, count), prepared)
        for name, (plan, prepared) in contenders.items()
    }


def _at_one_server_load(contenders: PreparedPlans) -> PreparedPlans:
    """Give all the lowest calibrated rate and the loosest bound. A user's flag overrides these."""
    found = [prepared.calibration for _, prepared in contenders.values()]
    qps = min(each.server_qps for each in found if each.server_qps)
    bound_ns = max(each.server_bound_ns for each in found if each.server_bound_ns)
    levelled, declared = {}, dict(_declared_load([plan for plan, _ in contenders.values()]))
    for name, (plan, prepared) in contenders.items():
        calibration = replace(prepared.calibration, server_qps=qps, server_bound_ns=bound_ns)
        loadgen = plan.loadgen.copy()
        free = [field for field in declared if loadgen.sources[field] not in USER_SOURCES]
        loadgen.set("manifest", **{field: declared[field] for field in free})
        levelled[name] = replace(plan, loadgen=loadgen), replace(prepared, calibration=calibration)
    return levelled


def _declared_load(plans: Sequence[Plan]) -> Iterator[tuple[str, float]]:
    """Yield the lowest rate and the loosest bound in the manifests, since each may have its own."""
    for field, choose in (("server_target_qps", min), ("server_target_latency_ns", max)):
        loadgens = [plan.loadgen for plan in plans if plan.loadgen.sources[field] == "manifest"]
        if loadgens:
            yield field, choose(loadgen.values[field] for loadgen in loadgens)


def _affordable_samples(plan: Plan, prepared: Prepared) -> int:
    rate = prepared.calibration.samples_per_second
    if plan.loadgen.from_user("server_target_qps"):
        rate = min(rate, plan.loadgen.values["server_target_qps"])
    affordable = min(prepared.loaded_count, max(1, int(rate * ACCURACY_S)))
    return min(affordable, samples_within_limit(plan, prepared))


def _with_accuracy(plan: Plan, count: int) -> Plan:
    """Add an accuracy pass of `count` samples, if the data has a scorer and --mode is not set."""
    if plan.settings.is_given("mode") or plan.dataset not in registered("scorer"):
        return plan
    settings, loadgen = plan.settings.resolved("default", mode=Mode.BOTH), plan.loadgen.copy()
    loadgen.fill("default", accuracy_sample_count_override=count)
    return replace(plan, settings=settings, loadgen=loadgen)
