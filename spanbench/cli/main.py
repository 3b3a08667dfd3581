"""The `spanbench` command: its subcommands, and how errors and signals end it."""

import signal
import sys
from functools import partial
from typing import Annotated

import typer

from spanbench.cli.commands import (
    audit,
    cache,
    catalog,
    compare,
    doctor,
    export,
    import_trace,
    mlharness,
    profile,
    report,
    run,
    score,
    show,
    submission,
    sweep,
    tune,
)
from spanbench.cli.exit_status import ExitStatus, report_error
from spanbench.cli.help import PlainCommand, PlainGroup
from spanbench.cli.streams import protect_streams
from spanbench.cli.table_options import ViewCommand
from spanbench.errors import InputError, RunError, SpanbenchError, one_line

app = typer.Typer(
    cls=PlainGroup,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
_measure, _explain, _mlperf, _machine = (
    partial(app.command, cls=PlainCommand, rich_help_panel=heading)
    for heading in ("Measure", "Explain and share", "MLPerf", "This machine")
)
_measure("run")(run.run)
_measure("compare")(compare.compare)
_measure("sweep")(sweep.sweep)
_measure("tune")(tune.tune)
_measure("profile", cls=ViewCommand)(profile.profile)
_explain("show", cls=ViewCommand)(show.show)
_explain("report")(report.report)
_explain("export")(export.export)
_explain("import")(import_trace.import_trace)
_mlperf("score")(score.score)
_mlperf("audit")(audit.audit)
_mlperf("submission")(submission.submission)
# This command parses its own flags with argparse, as MLHarness does.
_mlperf(
    "mlharness",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)(mlharness.mlharness)
_machine("doctor")(doctor.doctor)
_machine("list")(catalog.list_available)
_machine("cache")(cache.cache)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"spanbench {version('spanbench')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Benchmark a model under MLPerf LoadGen's scenarios, and trace where the time goes."""


def main() -> None:
    # A job scheduler's SIGTERM or a closed terminal ends a run as cleanly as Ctrl-C does.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
    protect_streams()
    try:
        try:
            app(prog_name="spanbench")
        finally:
            sys.stdout.flush()
    except SpanbenchError as error:
        sys.exit(report_error(error))
    except OSError as error:
        # No command checks for every such error, such as a parent folder that cannot be read.
        if error.filename is None:
            sys.exit(report_error(RunError(one_line(error))))
        sys.exit(report_error(InputError(f"cannot use {error.filename}: {error.strerror}")))
    except KeyboardInterrupt:
        sys.exit(ExitStatus.INTERRUPTED)
