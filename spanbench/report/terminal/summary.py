"""Print a run's summary and its findings."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table as Grid
from rich.text import Text

from spanbench.analysis.table import Table
from spanbench.report.findings.summary import (
    accuracy_sentence,
    describe_departures,
    describe_scores,
    describe_system,
    headline,
    performance_lines,
)
from spanbench.report.findings.trace_summary import trace_lines
from spanbench.report.terminal.console import TONE_STYLES, nearby, print_wrapped, printable
from spanbench.report.wording import SummaryLine
from spanbench.store.result import Accuracy, setting
from spanbench.store.run_folder import Run


def print_summary(console: Console, run: Run) -> None:
    grid = Grid.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")

    def add(line: SummaryLine) -> None:
        grid.add_row(line.label, Text(line.text, TONE_STYLES[line.tone]))

    if performance := run.performance:
        verdict = ("VALID", "bold green") if performance.valid else ("INVALID", "bold red")
        score, meaning = headline(run, performance)
        meaning = meaning and f" ({meaning})"
        grid.add_row("Result", Text.assemble(verdict, "  ", (score, "bold"), (meaning, "dim")))
        for line in performance_lines(run, performance):
            add(line)
    if run.accuracy:
        grid.add_row("Accuracy", describe_accuracy(run.accuracy))
    for line in trace_lines(run):
        add(line)
    load = ", ".join(filter(None, (setting(run, "scenario"), setting(run, "dataset"))))
    title = ": ".join(filter(None, (describe_system(run), load)))
    console.print()
    console.print(Text(title, "bold"))
    print_wrapped(console, Padding.indent(grid, 2))
    if departures := describe_departures(run):
        console.print(Text(f"  {departures}", "dim"))
    console.print(f"  Saved in {nearby(run.folder)}", soft_wrap=True)


def describe_accuracy(accuracy: Accuracy) -> Text:
    """Return the accuracy sentence, with its scores in bold and its verdict in colour."""
    text = Text(accuracy_sentence(accuracy))
    text.stylize("bold", 0, len(describe_scores(accuracy.metrics)))
    if target := accuracy.target:
        text.highlight_regex("(?<=; ).*", "green" if target.met else "bold red")
    return text


def print_findings(console: Console, table: Table) -> None:
    """Print the findings as a numbered list, because a table would cut their sentences short."""
    console.print()
    if table.rows:
        console.print(Text(table.title, "bold"))
        print_wrapped(console, Text(table.source, "dim"))
    for number, row in enumerate(table.rows, start=1):
        console.print()
        lines = Grid.grid(padding=(0, 1))
        lines.add_column(no_wrap=True)
        lines.add_column(overflow="fold")
        lines.add_row(f"  {number}.", Text(printable(row["finding"])))
        more = f" See --by {row['view']}." if row["view"] else ""
        lines.add_row("", Text(row["advice"] + more, "dim"))
        print_wrapped(console, lines)
        # A command is not wrapped, so that it can be copied whole.
        console.print(Text(f"     {printable(row['command'])}", "cyan"), soft_wrap=True)
    if table.rows and table.notes:
        console.print()
    for note in table.notes:
        print_wrapped(console, Text(note))
