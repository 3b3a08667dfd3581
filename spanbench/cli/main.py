"""The `spanbench` command. Commands import their workflow on use, so that `--help` is quick."""

import signal
import sys
from typing import Annotated

import typer

from spanbench.cli import (
    audit_command,
    cache_command,
    compare_command,
    doctor_command,
    export_command,
    import_command,
    list_command,
    mlharness_command,
    profile_command,
    report_command,
    run_command,
    score_command,
    show_command,
    submission_command,
    sweep_command,
)
from spanbench.cli.exit_status import ExitStatus, report_error
from spanbench.cli.streams import protect_streams
from spanbench.errors import InputError, RunError, SpanbenchError, one_line

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(run_command.run)
app.command("compare")(compare_command.compare)
app.command("sweep")(sweep_command.sweep)
app.command("profile")(profile_command.profile)
app.command("show")(show_command.show)
app.command("report")(report_command.report)
app.command("score")(score_command.score)
app.command("export")(export_command.export)
app.command("import")(import_command.import_trace)
app.command("audit")(audit_command.audit)
app.command("submission")(submission_command.submission)
# Its flags follow argparse's rules, as MLHarness's do.
app.command(
    "mlharness",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)(mlharness_command.mlharness)
app.command("doctor")(doctor_command.doctor)
app.command("list")(list_command.list_available)
app.command("cache")(cache_command.cache)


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
    # A job scheduler's stop, or a closed terminal, ends a run as cleanly as Ctrl-C does.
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
        # One that no command foresaw, such as a folder on the way that may not be read.
        if error.filename is None:
            sys.exit(report_error(RunError(one_line(error))))
        sys.exit(report_error(InputError(f"cannot use {error.filename}: {error.strerror}")))
    except KeyboardInterrupt:
        sys.exit(ExitStatus.INTERRUPTED)
