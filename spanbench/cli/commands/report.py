"""The `spanbench report` command."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...",
            help="Run folders, or the folder of one comparison, sweep or search.",
            show_default=False,
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The file to write. Default: report.html in the folder, or in the current "
            "directory if there are several folders.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Write the results as one HTML page that opens offline."""
    from spanbench.report.units import size_bytes
    from spanbench.workflows.report import write_report

    path = write_report(runs, out)
    print(f"Wrote {path} ({size_bytes(path.stat().st_size)})")
