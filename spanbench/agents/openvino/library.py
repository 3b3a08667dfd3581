"""OpenVINO, imported with its telemetry off. The rest of this package gets it from here."""

import os
import sys
from typing import Any

from spanbench.agents.openvino.properties import TELEMETRY_SWITCH
from spanbench.errors import InputError

# Importing OpenVINO or NNCF sends an event and writes a client id. Only recent versions of their
# telemetry package heed the variable, but both use a stub if that package cannot be imported.
os.environ[TELEMETRY_SWITCH] = "1"
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402

__all__ = ["cause_of", "ov", "read_model"]


def read_model(path: str) -> Any:
    try:
        return ov.Core().read_model(path)
    except Exception as error:
        raise InputError(f"OpenVINO cannot read {path}: {cause_of(error)}") from error


def cause_of(error: Exception) -> str:
    """Return an error's text, without the lines that only name OpenVINO's source files."""
    lines = (line.strip() for line in str(error).splitlines())
    told = [line for line in lines if line and not line.startswith(("Exception from", "Check '"))]
    return " ".join(told)[:300] or type(error).__name__
