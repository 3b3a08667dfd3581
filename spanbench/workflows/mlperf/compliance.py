"""The checks that make up MLPerf's compliance tests. Each explains its result in words."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import median

import numpy as np

from spanbench.conf.choices import Scenario
from spanbench.harness.protocol.jobs import Answers
from spanbench.report.units import counted, duration_ns, significant
from spanbench.store.audit import AuditCheck
from spanbench.store.detail_log import DetailLog
from spanbench.store.result import Performance

FIRST_TOKEN, END_TOKEN, LENGTH = "first token", "end token", "token count"
_MARGIN, _WIDE_MARGIN = 0.1, 0.2
_SHORT_NS = {Scenario.SINGLE_STREAM: 200_000, Scenario.MULTI_STREAM: 1_600_000}
_CACHED_SPEED_UP = 1.5
_CACHED_SAVING_NS = 20_000


def same_speed(scenario: Scenario, run: Performance, test: DetailLog) -> AuditCheck:
    """Check that logging the responses changed the score only a little (TEST01)."""
    assert run.value
    margin = _WIDE_MARGIN if run.value <= _SHORT_NS.get(scenario, 0) else _MARGIN
    score = test.values.get(run.metric) or 0
    fits = abs(score / run.value - 1) <= margin
    advice = "" if fits else "; on a busy machine, audit again when it is quiet"
    return _speed_check(run, test, fits, f"{margin:.0%} either way is allowed{advice}")


def no_faster(run: Performance, test: DetailLog) -> AuditCheck:
    """Check that one repeated sample is not much faster than the run was (TEST04).

    MLCommons' script gives every SingleStream and MultiStream run the wide margin.
    """
    assert run.value
    score, is_latency = test.values.get(run.metric), run.unit == "ns"
    margin = _WIDE_MARGIN if is_latency else _MARGIN
    speed_up = (run.value / score if is_latency else score / run.value) if score else 0
    return _speed_check(run, test, speed_up < 1 + margin, f"under {margin:.0%} faster is allowed")


def _speed_check(run: Performance, test: DetailLog, fits: bool, rule: str) -> AuditCheck:
    def shown(value: float | None) -> str:
        if not value:
            return "no score"
        return duration_ns(value) if run.unit == "ns" else f"{significant(value)} samples/s"

    is_valid = test.values["result_validity"] == "VALID" and not test.errors
    detail = f"{shown(test.values.get(run.metric))} against the run's {shown(run.value)}; {rule}"
    if not is_valid:
        detail += "; the test's own run is INVALID"
    return AuditCheck(name="speed", passed=fits and is_valid, detail=detail)


def same_answers(found: Answers) -> AuditCheck:
    """Check that the responses in performance mode match the accuracy pass's (TEST01)."""
    compared, rounded, wrong = found.compared, found.rounded, found.wrong
    responses = counted(compared, "response")
    if not compared:
        detail = "the accuracy pass answered none of the logged samples"
    elif found.not_finite:
        detail = f"{found.not_finite:,} of {responses} hold NaN or infinity"
    elif wrong:
        detail = f"{wrong:,} of {responses} differ, the first for sample {found.first_wrong_sample}"
        if found.are_near_ties:
            detail += "; the scores agree to 1%, so these count as near ties that batching changed"
    elif rounded:
        detail = f"{responses} match, {rounded:,} of them only to within rounding"
    else:
        detail = f"{responses} match in every byte"
    passed = bool(compared) and not found.not_finite and (found.are_near_ties or not wrong)
    return AuditCheck(name="answers", passed=passed, detail=detail)


def repeats_no_faster(first_ns: Sequence[int], again_ns: Sequence[int]) -> AuditCheck:
    """Check that a batch takes about as long the second time as the first (TEST04)."""
    pairs = list(zip(first_ns, again_ns, strict=True))
    is_cached = (
        median(first / max(1, again) for first, again in pairs) > _CACHED_SPEED_UP
        and median(first - again for first, again in pairs) > _CACHED_SAVING_NS
    )
    detail = (
        f"a new batch takes {duration_ns(median(first_ns))}, and the same one again "
        f"{duration_ns(median(again_ns))} (medians of {len(pairs)})"
    )
    return AuditCheck(name="repeats", passed=not is_cached, detail=detail)


def honest_tokens(
    log: Path, scenario: Scenario, end_ids: Collection[int], token_dtype: str
) -> list[AuditCheck]:
    """Check each response's first token, end token and length (TEST06).

    Offline reports no first token, so that check is left out there.
    """
    entries = json.loads(log.read_bytes())
    answers = [(entry, _tokens(entry["data"], token_dtype)) for entry in entries]
    faults = {
        FIRST_TOKEN: (
            "do not begin with the token that was timed, which can happen with beam search",
            [not entry["data"].startswith(entry.get("token_data") or "-") for entry, _ in answers],
        ),
        END_TOKEN: (
            "end in more than one end token",
            [len(tokens) > 1 and set(tokens[-2:]) <= set(end_ids) for _, tokens in answers],
        ),
        LENGTH: (
            "differ in length from the count that was reported",
            [entry.get("token_count") != len(tokens) for entry, tokens in answers],
        ),
    }
    if scenario is Scenario.OFFLINE:
        del faults[FIRST_TOKEN]
    responses = counted(len(entries), "response")
    return [
        AuditCheck(
            name=name,
            passed=bool(entries) and not any(found),
            detail=f"{sum(found):,} of {responses} {fault}"
            if any(found)
            else f"correct in {responses}",
        )
        for name, (fault, found) in faults.items()
    ]


def _tokens(hex_digits: str, dtype: str) -> list[int]:
    tokens: list[int] = np.frombuffer(bytes.fromhex(hex_digits), dtype).tolist()
    return tokens
