"""Print a sweep's progress on stderr, and then its results."""

from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from spanbench.analysis.sweep import NOT_POSSIBLE, SweepResults, open_cell
from spanbench.analysis.table import Table
from spanbench.conf.vary import describe_values
from spanbench.report.findings.capacity import capacity_notices, describe_speed
from spanbench.report.tables.sweep import (
    best_table,
    cautions,
    count_statuses,
    describe_status,
    errors_in,
)
from spanbench.report.terminal.console import TONE_STYLES, print_wrapped, printable
from spanbench.report.terminal.progress import ProgressDisplay
from spanbench.report.terminal.tables import print_table
from spanbench.report.units import counted, rough_duration
from spanbench.store.result import Result
from spanbench.store.sweep import CellRecord, SweepState

_STYLES = {"ok": "green", "invalid": "yellow", NOT_POSSIBLE: "yellow"}


class SweepDisplay(ProgressDisplay):
    """Shows a line for each finished cell, and a progress bar for the running one."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()
        self._folder, self._total, self._running = Path(), 0, ""
        self._state: SweepState | None = None

    def began(self, folder: Path, state: SweepState, waiting: int, estimate_s: float) -> None:
        self._folder, self._state, self._total = folder, state, len(state.grid())
        scenario = f" in {state.settings['scenario']}" if "scenario" in state.settings else ""
        self._say(
            f"Sweeping {state.model_name}{scenario} over {' and '.join(state.axes)}: "
            f"{counted(self._total, 'cell')}, into {folder}"
        )
        estimate = f"about {rough_duration(estimate_s)}"
        if not waiting:
            self._say("All of them finished earlier. To measure them again, give a new --out")
        elif waiting < self._total:
            self._say(f"{self._total - waiting} finished earlier; the other {waiting}: {estimate}")
        else:
            self._say(f"Estimate: {estimate}, or longer if the model is slow to load or to answer")

    def cell_started(self, values: dict[str, str], node: str | None) -> None:
        self._running = describe_values(values)
        if node:
            self._say(Text(printable(f"{self._running}: started on {node}"), "dim"))

    def cell_finished(self, record: CellRecord, waiting: int, estimate_s: float) -> None:
        line = Text(f"[{self._total - waiting}/{self._total}] ")
        line.append(printable(f"{describe_values(record.values)}: "))
        assert self._state
        cell = open_cell(self._folder, self._state, record.values, record)
        line.append(describe_status(cell), _STYLES.get(cell.status, "red"))
        if speed := cell.speed or cell.speed_over_bound:
            line.append(f", {describe_speed(speed)}")
        if cell.error and not cell.speed_over_bound:
            line.append(printable(f": {cell.error}"))
        if waiting:
            line.append(f" (about {rough_duration(estimate_s)} left)", "dim")
        self._say(line)

    def note(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            super().note(text)

    def say(self, text: str) -> None:
        super().say(printable(f"{self._running}  {text}"))

    def planned(self, result: Result, estimates_s: dict[str, float]) -> None:
        """Print nothing, because the sweep gives one estimate for all its cells."""

    def progress(self, label: str, fraction: float | None, detail: str) -> None:
        super().progress(label, fraction, printable(f"{self._running}  {detail}"))

    def _say(self, line: str | Text) -> None:
        self._console.print(printable(line) if isinstance(line, str) else line, soft_wrap=True)


def print_sweep(console: Console, sweep: SweepResults, cells: Table) -> None:
    print_table(console, cells)
    if sweep.has_settings_to_rank and (best := best_table(sweep)):
        print_table(console, best)
    console.print()
    for error, names in errors_in(sweep).items():
        console.print(
            Text.assemble((printable(f"{names}: "), "bold"), printable(error)), soft_wrap=True
        )
    for caution in cautions(sweep):
        console.print(Text(printable(caution), "dim"), soft_wrap=True)
    console.print(count_statuses(sweep))


def print_capacity(console: Console, sweep: SweepResults) -> None:
    """Print how much load was within the bounds, if the sweep varied the load."""
    for each in capacity_notices(sweep):
        title, detail = f"{printable(each.title)}.", printable(each.text)
        if each.tone:
            console.print()
            print_wrapped(console, Text(title, f"bold {TONE_STYLES[each.tone]}"))
        body = detail if each.tone else f"{title} {detail}".strip()
        print_wrapped(console, Padding.indent(Text(body), 2))
