import os
from pathlib import Path

import pytest

from tests.support import result_in, write_images

MANIFEST = """
dataset = "folder"
name = "café"

[sources.default]
factory = "mon modèle.py:make"
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["é [1] *, $x 'q' \"w\" 模型", pytest.param(os.fsdecode(b"caf\xe9"), marks=pytest.mark.full)],
    ids=["accents", "not UTF-8"],
)
def test_a_run_with_every_file_in_an_odd_folder_and_saved_on_windows(cli, monkeypatch, name):
    write_images((folder := Path(name)) / "dätä set", 6)
    monkeypatch.setenv("SPANBENCH_CACHE", str(folder.absolute() / "cache"))
    (folder / "mon modèle.py").write_text("def make():\n    return lambda x: x[:, [2, 0], 9, 9]")
    (folder / "M.TOML").write_text(MANIFEST, encoding="utf-16", newline="\r\n")
    (folder / "u.conf").write_text("\n\nCAFÉ.singlestream.MIN_DURATION=70", "cp1252", newline="\r")
    done = cli(
        *("run", folder / "M.TOML", "--data-dir", folder / "dätä set", "--mode", "Both"),
        *("--user-conf", folder / "u.conf", "--out", folder / "ré sultat"),
    )
    result = result_in(out := folder / "ré sultat")
    assert (done.status, result["accuracy"]["metrics"]) == (0, {"top1": 100})
    assert result["config"]["duration"] == {"value": 0.07, "source": "user.conf"}
    assert "café" in (out / "report.html").read_text()
    assert cli("show", out).status == 0
