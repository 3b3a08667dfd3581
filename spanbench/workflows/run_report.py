"""The `report.html` that a command leaves in the folder that it made."""

import sys
from pathlib import Path

from spanbench.errors import SpanbenchError, one_line
from spanbench.store import layout


def write_report_beside(folder: Path) -> None:
    """The measurements are safe by now, so no failure here may cost them their exit status."""
    try:
        from spanbench.workflows.report import write_report

        write_report([folder], folder / layout.REPORT)
    except Exception as error:
        cause = str(error) if isinstance(error, SpanbenchError) else one_line(error)
        print(f"warning: {layout.REPORT} was not written: {cause}", file=sys.stderr)
