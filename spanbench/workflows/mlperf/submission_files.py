"""Writes one scenario's folder of a submission, from one run folder."""

import os
import shlex
import shutil
from pathlib import Path

from spanbench.analysis.commands import as_flags
from spanbench.conf.choices import Scenario
from spanbench.conf.declaration import Role
from spanbench.conf.settings import SETTINGS, flag_for, names_with
from spanbench.conf.user_conf import conf_text
from spanbench.store import layout
from spanbench.store.audit import TESTS, read_verdict
from spanbench.store.cache import file_sha256
from spanbench.store.run_folder import Run
from spanbench.workflows.mlperf.replay import stored_loadgen_values

_KEPT_BYTES = 4096
_SUMMARY_AND_DETAIL = (layout.SUMMARY_LOG, layout.DETAIL_LOG)
_FIRST_RUN = "performance/run_1"
_ACCURACY_TEXT = "accuracy.txt"
_NOT_COPIED_FLAGS = ("model", "out", "user_conf", *names_with(Role.NOT_STORED))
"""The README's command gives the first three itself, and repeats a single run."""


def write_scenario(run: Run, folder: Path) -> None:
    _copy(run.folder / layout.PERFORMANCE, folder / _FIRST_RUN, *_SUMMARY_AND_DETAIL)
    accuracy = run.folder / layout.ACCURACY
    _copy(accuracy, folder / layout.ACCURACY, *_SUMMARY_AND_DETAIL, _ACCURACY_TEXT)
    _write_truncated(accuracy / layout.ACCURACY_LOG, folder / layout.ACCURACY)
    (folder / "user.conf").write_text(_user_conf(run), encoding="utf-8")
    (folder / "README.md").write_text(_readme(run), encoding="utf-8")
    for test in TESTS:
        if read_verdict(run.folder, test):
            _write_test(run.folder / layout.AUDIT / test, folder / test)


def _write_test(audited: Path, folder: Path) -> None:
    _copy(audited, folder, *_present(audited, layout.VERIFY_ACCURACY, layout.VERIFY_PERFORMANCE))
    if (audited / layout.VERIFY_PERFORMANCE).is_file():
        _copy(audited, folder / _FIRST_RUN, *_SUMMARY_AND_DETAIL)
    if (audited / layout.VERIFY_ACCURACY).is_file():
        _copy(audited, folder / layout.ACCURACY, *_present(audited, *layout.ROUNDING_SCORES))
        _write_truncated(audited / layout.ACCURACY_LOG, folder / layout.ACCURACY)


def _present(folder: Path, *names: str) -> list[str]:
    return [name for name in names if (folder / name).is_file()]


def _copy(source: Path, folder: Path, *names: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copyfile(source / name, folder / name)


def _write_truncated(log: Path, folder: Path) -> None:
    """Copy the two ends of an accuracy log, and add the whole log's hash to `accuracy.txt`."""
    with log.open("rb") as file:
        kept = file.read(2 * _KEPT_BYTES)
        if file.read(1):
            file.seek(-_KEPT_BYTES, os.SEEK_END)
            kept = kept[:_KEPT_BYTES] + b"\n\n...\n\n" + file.read()
    (folder / layout.ACCURACY_LOG).write_bytes(kept)
    with (folder / _ACCURACY_TEXT).open("a", encoding="utf-8") as file:
        file.write(f"\nhash={file_sha256(log)}\n")


def _user_conf(run: Run) -> str:
    """Return a user.conf with each value that did not come from the rules, even if calibrated."""
    chosen = {
        name: value
        for name, value in stored_loadgen_values(run).items()
        if run.config[f"loadgen.{name}"].source != "rules"
    }
    scenario = Scenario(str(run.config["scenario"].value))
    return "# These settings of the run override LoadGen's rules.\n" + conf_text(chosen, scenario)


def _readme(run: Run) -> str:
    words = ["spanbench", "run", str(run.config["model"].value)]
    for name, setting in run.config.items():
        if name in SETTINGS and name not in _NOT_COPIED_FLAGS and setting.source == "flag":
            words += as_flags(flag_for(name), setting.value)
    command = shlex.join([*words, "--user-conf", "user.conf", "--out", "run"])
    return (
        f"Measured with spanbench {run.environment.versions['spanbench']}. To repeat it:\n\n"
        f"    {command}\n    spanbench audit run\n"
    )
