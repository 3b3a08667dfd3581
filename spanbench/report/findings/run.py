"""Rank what is worth changing in a run. Each finding has evidence, a saving and a command."""

from contextlib import suppress
from pathlib import Path

from spanbench.analysis.table import Column, Table, Unit
from spanbench.analysis.views.base import describe_source
from spanbench.analysis.views.registry import RunViews
from spanbench.errors import InputError
from spanbench.report.findings import in_scored_pass, in_trace
from spanbench.report.findings.finding import TIME, Finding, repeats_run
from spanbench.store.result import is_served, setting
from spanbench.store.run_folder import Run

LEAST_SAVING = 0.05
NOTHING_STANDS_OUT = "Nothing stands out."
_MAX_FINDINGS = 5
_OTHER_WEIGHT = 0.5
"""A saving in the tail or in memory ranks like half as large a saving in every query's time."""
_SCORED_LOOKS = (
    in_scored_pass.short_of_cores,
    in_scored_pass.recompilation,
    in_scored_pass.waiting,
    in_scored_pass.unfilled_batches,
    in_scored_pass.padding,
    in_scored_pass.tail,
)
_TRACED_LOOKS = (
    in_trace.stages,
    in_trace.overhead,
    in_trace.copies,
    in_trace.below_limit,
    in_trace.idle_gpu,
    in_trace.dominant_part,
    in_trace.memory,
)
_SYMPTOMS = {
    "threads": ("tail", "queue", "overhead", "below_limit", "dominant"),
    "busy": ("below_limit",),
    "recompilation": ("tail", "queue"),
    "queue": ("tail",),
    "batch_delay": ("tail",),
    "overhead": ("dominant",),
}
"""Each fault's symptoms are left out beside it, because they would send the user elsewhere."""
_COLUMNS = (
    Column("finding", "Finding"),
    Column("advice", "Try"),
    Column("value", "Value", Unit.NUMBER),
    Column("unit", "Unit"),
    Column("view", "View"),
    Column("kind", "Kind"),
    Column("saving", "Saving", Unit.SHARE),
    Column("saving_of", "Saving of"),
    Column("command", "Command"),
)


def findings(views: RunViews) -> list[Finding]:
    """Return the findings that could save the most, the largest first."""
    found: list[Finding] = []
    for look in (*(_SCORED_LOOKS if views.run.performance else ()), *_TRACED_LOOKS):
        # Data that is missing or damaged costs only the findings that need it.
        with suppress(InputError):
            found += (each for each in look(views) if each.saving >= LEAST_SAVING)
    symptoms = {kind for each in found for kind in _SYMPTOMS.get(each.kind, ())}
    if views.run.trace and views.run.trace.competing_cores:
        symptoms.update(_SYMPTOMS["busy"])
    causes = [each for each in found if each.kind not in symptoms]
    causes.sort(key=lambda each: -each.saving * (1 if each.saving_of == TIME else _OTHER_WEIGHT))
    return causes[:_MAX_FINDINGS]


def findings_table(views: RunViews) -> Table:
    run, found = views.run, findings(views)
    rows = [
        {
            "finding": each.text,
            "advice": each.advice_with_saving,
            "value": each.saving if each.value is None else each.value,
            "unit": each.unit.value,
            "view": each.view,
            "kind": each.kind,
            "saving": each.saving,
            "saving_of": each.saving_of,
            "command": each.command,
        }
        for each in found
    ]
    notes = []
    if problem := _unread_scored_pass(views):
        notes.append(f"The scored pass is left out: {problem}.")
    elif not found and (run.performance or views.tree):
        notes.append(NOTHING_STANDS_OUT)
    if run.trace is None:
        level = "model" if is_served(run) else "library"
        notes.append(f"To see where the time goes, run it again with --trace-level {level}.")
    source = describe_source(run) if run.performance or run.trace else ""
    if run.performance and run.trace and not run.trace.scored:
        source = (
            "From the scored pass. Layers, operators and kernels are from a separate traced pass."
        )
        if run.trace.competing_cores:
            source += " The machine was busy then, so its times may blame the wrong part."
    return Table("findings", "Findings", _COLUMNS, rows, source, notes=notes)


def note_on_directory(run: Run, table: Table) -> str | None:
    """Say where to run the commands, if their paths may be relative to another folder."""
    directory = setting(run, "working_directory")
    repeats = any(repeats_run(row["command"]) for row in table.rows)
    if repeats and directory and Path(directory) != Path.cwd():
        return f"The run was made in {directory}, and its paths may be relative to that folder."
    return None


def _unread_scored_pass(views: RunViews) -> InputError | None:
    try:
        _ = views.run.performance and views.recorded
    except InputError as error:
        return error
    return None
