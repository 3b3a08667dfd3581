"""`report`: writes one HTML page about runs, a comparison, a sweep or a search."""

import sys
from collections.abc import Sequence
from pathlib import Path

from spanbench.analysis.sweep import SweepResults
from spanbench.conf.paths import user_path
from spanbench.errors import InputError, RunError, SpanbenchError, one_line
from spanbench.report.html.comparison_page import comparison_page
from spanbench.report.html.page import Page, is_our_page, write_page
from spanbench.report.html.run_page import run_page, runs_page
from spanbench.report.html.sweep_page import page_for, sweep_page
from spanbench.report.html.tuning_page import tuning_page
from spanbench.report.tables.formats import table_csv
from spanbench.report.tables.sweep import cells_table
from spanbench.store import layout
from spanbench.store.atomic import replacing
from spanbench.store.comparison import is_comparison
from spanbench.store.run_folder import load
from spanbench.store.sweep import CSV, REPORT, is_sweep
from spanbench.store.tuning import is_tuning


def write_report(folders: Sequence[Path], out: Path | None = None) -> Path:
    """Write the page and return its path. It replaces an earlier report, but no other file."""
    folders = list({folder.resolve(): folder for folder in folders}.values())
    path = user_path(out) if out else (folders[0] if len(folders) == 1 else Path()) / layout.REPORT
    try:
        if path.is_dir():
            raise InputError(f"--out: {path} is a folder; name a file, as {path / layout.REPORT}")
        if path.exists() and not is_our_page(path):
            raise InputError(f"{path} exists and is not a report; choose another with --out")
        page = _page(folders)
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use {error.filename or path}: {error.strerror}") from None
    write_page(page, path)
    return path


def write_report_beside(folder: Path) -> None:
    """Write the `report.html` that a command leaves in the folder that it made.

    The measurements are already saved, so a failure here only prints a warning.
    """
    try:
        write_report([folder], folder / layout.REPORT)
    except Exception as error:
        cause = str(error) if isinstance(error, SpanbenchError) else one_line(error)
        print(f"warning: {layout.REPORT} was not written: {cause}", file=sys.stderr)


def write_sweep_files(sweep: SweepResults) -> None:
    """Write the `sweep.csv` and `report.html` that a sweep leaves in its folder."""
    path = sweep.folder / CSV
    try:
        with replacing(path) as partial:
            partial.write_bytes(table_csv(cells_table(sweep)).encode(errors="backslashreplace"))
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None
    write_page(page_for(sweep), sweep.folder / REPORT)


def _page(folders: Sequence[Path]) -> Page:
    for folder in folders:
        for is_one, page_of in (
            (is_comparison, comparison_page),
            (is_sweep, sweep_page),
            (is_tuning, tuning_page),
        ):
            if is_one(folder):
                if len(folders) > 1:
                    raise InputError(f"{folder} holds several runs; report on it by itself")
                return page_of(folder)
    runs = [load(folder) for folder in folders]
    return run_page(runs[0]) if len(runs) == 1 else runs_page(runs)
