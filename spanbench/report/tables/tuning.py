"""The tables of a search, for the terminal and the page."""

import math

from spanbench.analysis.table import Column, Row, Table, Unit
from spanbench.analysis.tuning import standings
from spanbench.report.findings import tuning as words
from spanbench.report.units import counted
from spanbench.store.tuning import AGREEMENT, Explanation, Tried, Tuning


def candidates_table(tuning: Tuning) -> Table:
    is_server = tuning.scenario == "Server"
    speed = Column("time_ns", tuning.metric or "Time", Unit.NS)
    if is_server:
        speed = Column("peak_qps", "Peak queries/s", Unit.NUMBER)
    metric = next((each.accuracy.metric for each in tuning.candidates if each.accuracy), AGREEMENT)
    columns = [
        Column("name", "Candidate"),
        speed,
        Column("speedup", "Speed-up", Unit.NUMBER),
        Column("kept", "Agreement" if metric == AGREEMENT else "Accuracy kept", Unit.SHARE),
        Column("outcome", "Outcome"),
        Column("evidence", "Timed in", optional=True),
    ]
    in_order = sorted(tuning.candidates, key=lambda each: each.time_ns or math.inf)
    notes = ["Only the fresh rounds support a claim. The best of the other trials is partly luck."]
    if any(each.time_ns and not each.accuracy for each in tuning.candidates):
        notes.append("Accuracy is blank where it was not checked with exactly those settings.")
    return Table(
        "candidates", "Candidates", columns, [_row(tuning, e) for e in in_order], notes=notes
    )


def _row(tuning: Tuning, candidate: Tried) -> Row:
    time_ns = candidate.time_ns
    return {
        "name": candidate.name,
        "time_ns": time_ns,
        "peak_qps": time_ns and 1e9 / time_ns,
        "speedup": standings.speedup_of(tuning, candidate),
        # This is rounded down, as it is in the verdict.
        "kept": candidate.accuracy and int(1000 * candidate.accuracy.kept + 1e-9) / 1000,
        "outcome": words.outcome(tuning, candidate),
        "evidence": _evidence(tuning, candidate),
    }


def _evidence(tuning: Tuning, candidate: Tried) -> str | None:
    if valid := sum(map(bool, candidate.final_ns)):
        return counted(valid, "fresh round")
    is_server = tuning.scenario == "Server"
    if count := len(candidate.race_ns):
        return counted(count, "search", "searches") if is_server else counted(count, "race trial")
    return ("an estimate" if is_server else "1 short trial") if candidate.first_ns else None


def blocks_table(explanation: Explanation) -> Table:
    names = explanation.reference, explanation.candidate
    rows = []
    for block in explanation.blocks:
        before, after = (block.times_ns[name] for name in names)
        change = (after or 0) - (before or 0)
        rows.append(
            {"path": block.path, "before_ns": before, "after_ns": after, "change_ns": change}
        )
    columns = [
        Column("path", "Block"),
        Column("before_ns", names[0], Unit.NS),
        Column("after_ns", names[1], Unit.NS),
        Column("change_ns", "Change", Unit.NS),
    ]
    note = "Times are for one sample. Each is split by one traced pass, so it has no interval."
    return Table("blocks", "By block", columns, rows, notes=[note])


def operators_table(explanation: Explanation) -> Table:
    rows = [
        {"candidate": name, "name": each.name, "share": each.share}
        for name, operators in explanation.operators.items()
        for each in operators
    ]
    columns = [
        Column("candidate", "Candidate"),
        Column("name", "Operator"),
        Column("share", "Share of the model's time", Unit.SHARE),
    ]
    return Table("operators", "The slowest operators", columns, rows)
