"""The `spanbench sweep` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spanbench.cli import options as opt
from spanbench.cli import table_options
from spanbench.cli.exit_status import ExitStatus, report_error
from spanbench.conf.paths import built_in_manifests
from spanbench.errors import InputError, SpanbenchError

if TYPE_CHECKING:
    from spanbench.analysis.sweep import SweepResults
    from spanbench.report.terminal.tables import TableOutput

_SWEEP = "Sweep"

_Model = Annotated[
    str,
    opt.argument(
        "MODEL",
        "A model, as for `run`, or a sweep file: a .toml with `model` and a `vary` table.",
        built_in_manifests,
    ),
]
_Vary = Annotated[
    list[str] | None,
    opt.option(
        _SWEEP,
        "KEY=V1,V2",
        "The values of one axis of the grid. KEY is an option of `run`, or `batch`, `length`, "
        "`option.NAME` or `input.NAME`. Repeatable.",
    ),
]
_Bound = Annotated[
    float | None,
    opt.setting_option(
        "max_latency_ms",
        "Pick the best cell among those whose p99 latency is under this. In Server and Concurrent "
        "it is also each run's bound.",
        _SWEEP,
    ),
]
_Out = Annotated[
    Path | None,
    opt.setting_option(
        "out",
        "A new folder, or a sweep to resume. Default: this sweep's own folder inside `runs/`.",
        _SWEEP,
    ),
]
_Retry = Annotated[
    bool, opt.option(_SWEEP, None, "Rerun the cells that were INVALID or failed.", "--retry")
]
_Ray = Annotated[
    str | None,
    opt.option(
        _SWEEP, "ADDRESS", "Run the cells on a Ray cluster: HOST:PORT, ray://HOST:PORT or auto."
    ),
]
_TraceLevel = Annotated[
    str | None,
    opt.setting_option(
        "trace_level",
        "How much to trace, as for `run`. Default: library, which gives the top operators. "
        "Choose none to save a pass in each cell; that is the default for a URL.",
    ),
]


@opt.with_settings
def sweep(
    model: _Model,
    vary: _Vary = None,
    max_latency_ms: _Bound = None,
    out: _Out = None,
    retry: _Retry = False,
    ray: _Ray = None,
    trace_level: _TraceLevel = None,
    sort: table_options.Sort = None,
    as_json: table_options.Json = False,
    as_csv: table_options.Csv = False,
    **given: Any,
) -> None:
    """Run a model over a grid of settings. Run the same command again to resume."""
    from spanbench.analysis.sweep import NOT_POSSIBLE
    from spanbench.conf.sweep import read_request
    from spanbench.report.terminal.sweep import SweepDisplay
    from spanbench.report.terminal.tables import TableOutput
    from spanbench.workflows.sweep.grid import Sweep

    output = TableOutput(0, sort, as_json, as_csv)
    given |= {"max_latency_ms": max_latency_ms, "out": out, "trace_level": trace_level}
    job = Sweep(read_request(model, vary or (), given))
    try:
        with SweepDisplay() as display:
            job.run(display, retry=retry, ray_address=ray)
    except (KeyboardInterrupt, SpanbenchError) as stop:
        if not job.has_begun:
            raise
        _show(job.folder, output)
        if isinstance(stop, SpanbenchError):
            raise typer.Exit(report_error(stop)) from None
        print("interrupted; run the same command again to resume", file=sys.stderr)
        raise typer.Exit(ExitStatus.INTERRUPTED) from None
    results = _show(job.folder, output)
    cells = results.cells
    if all(c.status == NOT_POSSIBLE or (c.record and c.record.bad_input) for c in cells):
        raise InputError(f"no cell could run: {cells[0].error}")
    if faults := {c.status for c in cells if not c.speed_over_bound} - {"ok", NOT_POSSIBLE}:
        print("add --retry to rerun the cells that are not ok", file=sys.stderr)
        raise typer.Exit(ExitStatus.FAILED if faults - {"invalid"} else ExitStatus.INVALID)
    if not _has_its_answer(results):
        raise typer.Exit(ExitStatus.INVALID)


def _has_its_answer(results: "SweepResults") -> bool:
    """A sweep over the load looks for cells over a bound, and needs only one within them all."""
    from spanbench.analysis.load_curves import load_curves
    from spanbench.analysis.served import is_served

    state = results.state
    has_token_bound = state.ttft_bound_ms or state.tpot_bound_ms
    if results.load_key == "qps" and not (has_token_bound or any(map(is_served, results.runs))):
        # Scripts rely on status 3 for any INVALID rate of a model in process.
        return not any(cell.speed_over_bound for cell in results.cells)
    measured = [curve for curve in load_curves(results) if curve.measured]
    return not measured or any(curve.highest_within for curve in measured)


def _show(folder: Path, output: "TableOutput") -> "SweepResults":
    from spanbench.analysis.sweep import open_sweep
    from spanbench.report.tables.sweep import cells_table, readable_cells_table
    from spanbench.report.terminal.console import make_console, printable
    from spanbench.report.terminal.sweep import print_capacity, print_sweep
    from spanbench.store.sweep import CSV, REPORT
    from spanbench.workflows.report import write_sweep_files

    results = open_sweep(folder)
    try:
        write_sweep_files(results)
        saved = f"Saved in {folder}: {CSV}, {REPORT}"
    except SpanbenchError as problem:
        print(f"warning: {problem}", file=sys.stderr)
        saved = f"Saved in {folder}"
    if output.as_json or output.as_csv:
        output.write(cells_table(results))
        print(printable(saved), file=sys.stderr)
    else:
        print_sweep(make_console(), results, output.arranged(readable_cells_table(results)))
        print(printable(saved))
        print_capacity(make_console(), results)
    return results
