"""Print a search's progress on stderr, and then its result."""

from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from spanbench.report.findings import tuning as words
from spanbench.report.tables.tuning import candidates_table
from spanbench.report.terminal.console import TONE_STYLES, print_wrapped, printable
from spanbench.report.terminal.progress import ProgressDisplay
from spanbench.report.terminal.tables import print_table
from spanbench.store import layout
from spanbench.store.result import Result
from spanbench.store.tuning import AGREEMENT, BEST, LOADER, Tried, Tuning


class TuneDisplay(ProgressDisplay):
    """Shows a line for each result, after the time that has been spent."""

    def cell_started(self, values: dict[str, str], node: str | None) -> None:
        """Print nothing, because the line with the result names the node."""

    def planned(self, result: Result, estimates_s: dict[str, float]) -> None:
        """Print nothing, because the budget is the only estimate."""

    def measured(self, tuning: Tuning, candidate: Tried, stage: str) -> None:
        clock = "/".join(
            f"{s // 60:.0f}:{int(s % 60):02}" for s in (tuning.spent_s, tuning.budget_s)
        )
        where = f" on {candidate.node}" if candidate.node and stage == "first trial" else ""
        line = Text.assemble(
            (f"[{clock}] ", "dim"), printable(f"{candidate.name}, {stage}{where}: ")
        )
        self._console.print(line + _result(tuning, candidate, stage), soft_wrap=True)


def _result(tuning: Tuning, candidate: Tried, stage: str) -> Text:
    if candidate.error:
        return Text(printable(candidate.error), "red" if candidate.status == "failed" else "yellow")
    if stage == "accuracy" and (accuracy := candidate.accuracy):
        text = f"{words.kept_text(accuracy)} of {accuracy.samples:,} answers agree"
        if accuracy.metric != AGREEMENT:
            text = f"{accuracy.metric} {accuracy.value:.2f}, {words.kept_text(accuracy)} kept"
        return (
            Text(text)
            if accuracy.met
            else Text(f"{text}; {accuracy.why or 'too little'}", "yellow")
        )
    if candidate.final_ns:
        latest_ns = (each.final_ns[-1] for each in (candidate, tuning.candidates[0]))
        return Text(" against ".join(words.speed_text(tuning, each) for each in latest_ns))
    about = "about " if tuning.scenario == "Server" and not candidate.race_ns else ""
    return Text(about + words.speed_text(tuning, [candidate.first_ns, *candidate.race_ns][-1]))


def print_tuning(console: Console, tuning: Tuning, folder: Path) -> None:
    if tuning.candidates:
        print_table(console, candidates_table(tuning))
    for name, cause in words.failures(tuning):
        console.print(
            Text.assemble((printable(f"{name}: "), "bold"), printable(cause)), soft_wrap=True
        )
    console.print()
    console.print(Text(printable(words.title(tuning)), "bold"), soft_wrap=True)
    for each in words.statements(tuning):
        console.print()
        _print_indented(console, Text(printable(each.title), f"bold {TONE_STYLES[each.tone]}"))
        _print_indented(console, Text(printable(each.text)))
    for explanation in tuning.explanations:
        console.print()
        _print_indented(
            console, Text(printable(words.explanation_title(tuning, explanation)), "bold")
        )
        _print_indented(console, Text(printable(words.explanation_text(explanation))))
    for warning in words.warnings(tuning):
        console.print()
        _print_indented(console, Text.assemble(("warning: ", "yellow"), printable(warning)))
    for step in words.next_steps(tuning, folder):
        console.print()
        console.print(Text.assemble((f"{step.title}:", "bold"), f" {step.text}".rstrip()))
        # These lines are not indented, so that Python accepts them when they are pasted.
        for line in step.command.splitlines():
            console.print(printable(line), soft_wrap=True)
    files = [BEST, *tuning.model_files, LOADER, layout.REPORT] if tuning.is_finished else []
    console.print()
    console.print(
        printable(f"Saved in {folder}{': ' * bool(files)}{', '.join(files)}"), soft_wrap=True
    )


def _print_indented(console: Console, text: Text) -> None:
    print_wrapped(console, Padding(text, (0, 0, 0, 2)))
