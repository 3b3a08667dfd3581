"""The options of every command that prints a table. `report.tables.TableOutput` obeys them."""

from typing import Annotated, Any

import typer


def _option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(
        name, metavar=metavar, help=text, rich_help_panel="Table", show_default=False
    )


By = Annotated[
    str | None,
    _option("--by", "VIEW", "stage, block, layer, op, kernel, memory, tax, tail or gradient."),
]
Group = Annotated[
    str | None, _option("--group", "KEY", "What makes a row: name, type, shape, layer or op.")
]
Depth = Annotated[
    int | None, _option("--depth", "N", "Count what is nested deeper for the row above it.")
]
Top = Annotated[
    int | None,
    _option("--top", "N", "Rows to show; 0 for all. Default: 20, or all in JSON and CSV."),
]
Sort = Annotated[str | None, _option("--sort", "COLUMN", "Largest first, or as `COLUMN:asc`.")]
Json = Annotated[bool, _option("--json", None, "Print JSON, and nothing else, on stdout.")]
Csv = Annotated[bool, _option("--csv", None, "Print CSV, and nothing else, on stdout.")]
