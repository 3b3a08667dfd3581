"""The `spanbench tune` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spanbench.cli import options as opt
from spanbench.cli.exit_status import ExitStatus

if TYPE_CHECKING:
    from spanbench.store.tuning import Tuning

_SEARCH = "Search"

_MinAccuracy = Annotated[
    str | None,
    opt.option(
        _SEARCH,
        "PERCENT",
        "The share of the baseline's score to keep. With no labels, it is the share of answers "
        "that must agree with the baseline's. Default: 99%.",
    ),
]
_Budget = Annotated[
    str | None,
    opt.option(_SEARCH, "TIME", "The most time to take, such as 90s or 1h. Default: 10m."),
]
_Backends = Annotated[
    list[str] | None,
    opt.setting_option(
        "backend",
        "A backend to search. The first is the baseline's. Repeatable. Default: every installed "
        "one that can run the model.",
        _SEARCH,
    ),
]
_Out = Annotated[
    Path | None,
    opt.setting_option(
        "out", "A new folder, or a search to resume. Default: one inside `runs/`.", _SEARCH
    ),
]
_Ray = Annotated[
    str | None,
    opt.option(
        _SEARCH,
        "ADDRESS",
        "Run the first trials on a Ray cluster: HOST:PORT, ray://HOST:PORT or auto.",
    ),
]
_Duration = Annotated[
    float | None,
    opt.setting_option("duration", "The length of each round. Default: at most 2 seconds."),
]
_TraceLevel = Annotated[
    str | None,
    opt.setting_option(
        "trace_level", "How much the traces that explain the result hold. Default: library."
    ),
]


@opt.with_settings
def tune(
    model: opt.Model,
    min_accuracy: _MinAccuracy = None,
    budget: _Budget = None,
    backend: _Backends = None,
    out: _Out = None,
    ray: _Ray = None,
    duration: _Duration = None,
    trace_level: _TraceLevel = None,
    as_json: opt.JsonUnderOutput = False,
    **given: Any,
) -> None:
    """Find the fastest way to run a model that keeps its accuracy.

    A setting that you give is not searched. Run the same command again to resume.
    """
    from spanbench.report.terminal.tuning import TuneDisplay
    from spanbench.workflows.tune.job import Tune
    from spanbench.workflows.tune.request import read_request

    given |= {"out": out, "duration": duration, "trace_level": trace_level}
    job = Tune(read_request(model, backend or (), min_accuracy, budget, given))
    try:
        with TuneDisplay() as display:
            job.run(display, ray)
    except KeyboardInterrupt:
        if not job.has_begun:
            raise
        _show(job.tuning, job.folder, as_json)
        then = "run the same command again to resume"
        if job.tuning.is_finished:
            then = "the verdict holds, but the report may explain less"
        print(f"interrupted; {then}", file=sys.stderr)
        raise typer.Exit(ExitStatus.INTERRUPTED) from None
    _show(job.tuning, job.folder, as_json)


def _show(tuning: "Tuning", folder: Path, as_json: bool) -> None:
    from spanbench.report.findings.tuning import warnings
    from spanbench.report.terminal.console import make_console, printable
    from spanbench.report.terminal.tuning import print_tuning
    from spanbench.store.run_folder import result_json
    from spanbench.workflows.report import write_report_beside

    write_report_beside(folder)
    if not as_json:
        print_tuning(make_console(), tuning, folder)
        return
    print(result_json(tuning), end="")
    for warning in warnings(tuning):
        print(f"warning: {printable(warning)}", file=sys.stderr)
    print(printable(f"Saved in {folder}"), file=sys.stderr)
