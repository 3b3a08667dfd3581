"""The page of a search."""

import math
from pathlib import Path
from typing import Any

from spanbench.analysis.tuning import standings
from spanbench.report.findings import tuning as words
from spanbench.report.html.charts import (
    BAD,
    GOOD,
    NEUTRAL,
    SERIES,
    TEXT,
    Chart,
    axis,
    bar_chart,
    log_axis,
    reference_line,
    time_unit,
)
from spanbench.report.html.page import Block, Facts, Page, Paragraph, Section
from spanbench.report.tables.tuning import blocks_table, candidates_table, operators_table
from spanbench.report.units import setting_text
from spanbench.report.wording import Notice
from spanbench.store.tuning import AGREEMENT, Explanation, KeptAccuracy, Tried, Tuning, load_tuning

_MARKERS = {
    "winner": (GOOD, "star", 18),
    "baseline": (TEXT, "square", 12),
    "keeps accuracy": (SERIES[0], "circle", 10),
    "loses accuracy": (BAD, "diamond", 10),
    "not checked": (NEUTRAL, "triangle-up", 10),
}
_SHOWN_BELOW_PERCENT = 3
_TICKS = 6


def tuning_page(folder: Path) -> Page:
    tuning = load_tuning(folder)
    verdict = words.statements(tuning)
    verdict += [Notice("Warning", each, "warn") for each in words.warnings(tuning)]
    candidates: list[Block] = [_accuracy_against_speed(tuning), candidates_table(tuning)]
    candidates += [Notice(name, cause, "bad") for name, cause in words.failures(tuning)]
    given = [(name, setting_text(name, value)) for name, value in tuning.settings.items()]
    machine = [
        (name, setting_text(name, value))
        for name, value in tuning.environment.items()
        if value and not name.endswith("_fingerprint")
    ]
    notes = dict.fromkeys([*tuning.notes, *(tuning.winner.notes if tuning.winner else ())])
    facts: list[Block] = [Facts("Settings", given, True), Facts("Environment", machine, True)]
    sections = [
        Section("Verdict", verdict),
        Section("Candidates", candidates),
        *(
            Section(words.explanation_title(tuning, e), _explanation(e))
            for e in tuning.explanations
        ),
        Section("Use it", words.next_steps(tuning, folder)),
        Section("Settings and notes", [*facts, *(Paragraph(note, "muted") for note in notes)]),
    ]
    return Page(
        f"Tuning {tuning.model_name}",
        sections,
        subtitle=words.title(tuning),
        badge="" if tuning.is_finished else "UNFINISHED",
        tone="" if tuning.is_finished else "bad",
    )


def _accuracy_against_speed(tuning: Tuning) -> Chart:
    points = [
        (
            each,
            speedup,
            check.accuracy if (check := standings.closest_check(tuning, each)) else None,
        )
        for each in tuning.candidates
        if (speedup := standings.speedup_of(tuning, each))
    ]
    if not points:
        return Chart("", [])
    scale = _AccuracyScale(tuning.min_accuracy, [found for *_, found in points])
    traces = []
    for group, (colour, symbol, size) in _MARKERS.items():
        members = [point for point in points if _group(tuning, point[0]) == group]
        traces += [
            {
                "type": "scatter",
                "mode": "markers",
                "name": group,
                "x": [speedup for _, speedup, _ in members],
                "y": [scale.place(found) for *_, found in members],
                "marker": {
                    "color": colour,
                    "size": size,
                    "symbol": [
                        symbol + "-open" * bool(found and not each.accuracy)
                        for each, _, found in members
                    ],
                },
                "customdata": [
                    [each.name, words.kept_text(found) if found else "not checked"]
                    for each, _, found in members
                ],
                "hovertemplate": "<b>%{customdata[0]}</b><br>%{x:.2f} times as fast<br>"
                "accuracy: %{customdata[1]}<extra></extra>",
            }
        ] * bool(members)
    is_agreement = any(found and found.metric == AGREEMENT for *_, found in points)
    title = "answers that agree (%)" if is_agreement else "accuracy kept (%)"
    note = "The dashed line is the accuracy to keep. A hollow marker has the accuracy of the same "
    note += "backend and precision with other threads or batches."
    layout: dict[str, Any] = {
        "xaxis": log_axis("speed-up over the baseline", [speedup for _, speedup, _ in points]),
        "yaxis": scale.axis(title),
        "shapes": [reference_line("y", 100 * tuning.min_accuracy, NEUTRAL)],
    }
    return Chart("Accuracy against speed", traces, layout, note, height_px=420)


class _AccuracyScale:
    """A scale around the minimum, above a band for far lower scores and one for unknown ones.

    On a plain scale, one broken candidate would squeeze all the others onto one line.
    """

    def __init__(self, minimum: float, checks: list[KeptAccuracy | None]) -> None:
        self._floor = math.floor(100 * minimum) - _SHOWN_BELOW_PERCENT
        top = math.ceil(max(100, *(100 * each.kept for each in checks if each), 0))
        self._step = math.ceil((top - self._floor) / _TICKS)
        self._labels = {at: str(at) for at in range(self._floor, top + self._step, self._step)}
        for each in checks:
            if (at := self.place(each)) < self._floor:
                self._labels[round(at)] = f"under {self._floor}" if each else "not checked"

    def place(self, check: KeptAccuracy | None) -> float:
        if check and 100 * check.kept >= self._floor:
            return 100 * check.kept
        return self._floor - self._step * (1 if check else 2)

    def axis(self, title: str) -> dict[str, Any]:
        ticks = sorted(self._labels)
        extent = [ticks[0] - self._step / 2, ticks[-1] + self._step / 2]
        return axis(
            title, range=extent, tickvals=ticks, ticktext=[self._labels[at] for at in ticks]
        )


def _group(tuning: Tuning, candidate: Tried) -> str:
    if (outcome := words.outcome(tuning, candidate)) in _MARKERS:
        return outcome
    return "keeps accuracy" if standings.closest_check(tuning, candidate) else "not checked"


def _explanation(explanation: Explanation) -> list[Block]:
    blocks: list[Block] = [Paragraph(words.explanation_text(explanation))]
    if rows := explanation.blocks:
        unit, unit_ns = time_unit(max(ns or 0 for row in rows for ns in row.times_ns.values()))
        series = {
            name: [(ns := row.times_ns[name]) and ns / unit_ns for row in rows]
            for name in rows[0].times_ns
        }
        paths = [row.path for row in rows]
        blocks.append(
            bar_chart("Time by block", paths, series, f"{unit} per sample", stacked=False)
        )
    return [*blocks, blocks_table(explanation), operators_table(explanation)]
