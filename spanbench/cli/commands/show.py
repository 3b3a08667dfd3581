"""The `spanbench show` command."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanbench.cli import table_options
from spanbench.errors import InputError

if TYPE_CHECKING:
    from spanbench.report.terminal.tables import TableOutput
    from spanbench.store.run_folder import Run


def show(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)],
    by: table_options.By = None,
    group: table_options.Group = None,
    depth: table_options.Depth = None,
    top: table_options.Top = None,
    sort: table_options.Sort = None,
    as_json: table_options.Json = False,
    as_csv: table_options.Csv = False,
) -> None:
    """Explain where a run's time and memory go. Without --by, show its result and findings."""
    from spanbench.analysis.views.registry import RunViews
    from spanbench.report.terminal.tables import TableOutput
    from spanbench.store.run_folder import load

    output = TableOutput(top, sort, as_json, as_csv)
    if by is not None:
        output.write(RunViews(load(run)).table(by, group, depth))
    elif group is not None or depth is not None:
        raise InputError("--group and --depth need a view; add one, such as --by layer")
    else:
        _show_result(load(run), output)


def _show_result(run: "Run", output: "TableOutput") -> None:
    from spanbench.analysis.views.registry import RunViews
    from spanbench.report.findings.run import findings_table, note_on_directory
    from spanbench.report.tables.formats import table_json
    from spanbench.report.terminal.console import make_console, printable
    from spanbench.report.terminal.summary import print_findings, print_summary

    views = RunViews(run)
    table = findings_table(views)
    if problem := views.trace_problem:
        table = replace(table, notes=[*table.notes, f"The trace is left out: {problem}."])
    if note := note_on_directory(run, table):
        table = replace(table, notes=[*table.notes, note])
    if output.as_csv:
        output.write(table)
        return
    table = output.arranged(table)
    if output.as_json:
        print(json.dumps(table_json(table) | {"result": run.model_dump()}, indent=2))
        return
    console = make_console()
    if has_result := bool(run.performance or run.accuracy or run.trace):
        print_summary(console, run)
    shown_reasons = run.performance.reasons if run.performance else []
    if run.status in ("failed", "interrupted"):
        ending = "failed" if run.status == "failed" else "was interrupted"
        console.print(printable(f"The run {ending}: {run.error}"), style="red")
    # With several passes, the invalid one may not be the one that the summary shows.
    elif run.status == "invalid" and run.error != "; ".join(shown_reasons):
        console.print(printable(f"The run is INVALID: {run.error}"), style="red")
    if has_result:
        print_findings(console, table)
