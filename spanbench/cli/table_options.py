"""The options of every command that prints a table. `report.tables.TableOutput` obeys them."""

from typing import Annotated

import typer

_PANEL = "Table"

Top = Annotated[
    int | None,
    typer.Option(
        "--top",
        metavar="N",
        help="Rows to show; 0 for all. Default: 20 in the terminal, all in JSON and CSV.",
        rich_help_panel=_PANEL,
        show_default=False,
    ),
]
Sort = Annotated[
    str | None,
    typer.Option(
        "--sort",
        metavar="COLUMN",
        help="Largest first, or as `COLUMN:asc`.",
        rich_help_panel=_PANEL,
        show_default=False,
    ),
]
Json = Annotated[
    bool,
    typer.Option("--json", help="Print JSON, and nothing else, on stdout.", rich_help_panel=_PANEL),
]
Csv = Annotated[
    bool,
    typer.Option("--csv", help="Print CSV, and nothing else, on stdout.", rich_help_panel=_PANEL),
]
