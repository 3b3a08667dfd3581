"""The Environment section, which says where a run ran and with which settings."""

from collections.abc import Mapping

from spanbench.analysis.table import Column, Table
from spanbench.report.html.page import Block, Facts, Section
from spanbench.report.html.run_sections.overview import pass_facts
from spanbench.report.units import setting_text, size_bytes
from spanbench.store.result import is_served
from spanbench.store.run_folder import Run

_SETTING_COLUMNS = (Column("name", "Setting"), Column("value", "Value"), Column("source", "From"))


def environment_section(run: Run) -> Section:
    found = run.environment
    machine = {
        "CPU": found.cpu,
        "Cores": found.cpu_count,
        "Threads": found.threads,
        "Memory": found.memory_bytes and size_bytes(found.memory_bytes),
        "GPU": found.gpu,
        "GPU driver": found.gpu_driver,
        "System": found.os,
        "Host": found.host,
        "Node": found.node,
    }
    fingerprints = {
        "model fingerprint": found.model_fingerprint,
        "data fingerprint": found.data_fingerprint,
    }
    blocks: list[Block] = [
        Facts(
            "The client's machine" if is_served(run) else "Machine",
            _known(machine),
            half_width=True,
        ),
        Facts("Versions", _known(found.versions | fingerprints), half_width=True),
        *pass_facts(run),
    ]
    if run.notes:
        blocks.append(Facts("Notes", [(f"{n}.", note) for n, note in enumerate(run.notes, 1)]))
    rows = [
        {"name": name, "value": setting_text(name, setting.value), "source": setting.source}
        for name, setting in run.config.items()
        if setting.value not in (None, [], {})
    ]
    # Show the settings that the user gave first.
    rows.sort(key=lambda row: row["source"] != "flag")
    return Section("Environment", [*blocks, Table("settings", "Settings", _SETTING_COLUMNS, rows)])


def _known(facts: Mapping[str, object]) -> list[tuple[str, str]]:
    return [(name, str(value)) for name, value in facts.items() if value and value != "unknown"]
