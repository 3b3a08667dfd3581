import json
import shutil

import pytest

from spanbench.report.html.comparison_page import comparison_page
from spanbench.report.html.page import write_page
from tests.support import ROOT


@pytest.mark.slow
def test_block_times_sort_by_value_and_sizes_have_units(tmp_path, open_page):
    folder = shutil.copytree(ROOT / "tests/fixtures/comparison-format-1", tmp_path / "compared")
    stored = json.loads((path := folder / "comparison.json").read_text())
    first, second = (each["name"] for each in stored["contenders"])
    stored["environment"]["memory_bytes"] = 25_276_116_992
    stored["blocks"] = [
        {"path": name, "times_ns": {first: before_ns, second: after_ns}}
        for name, before_ns, after_ns in (("a", 523, 2e6), ("b", 16_900, 900), ("c", 3000, 3700))
    ]
    path.write_text(json.dumps(stored))
    write_page(comparison_page(folder), tmp_path / "page.html")
    opened, title = open_page(tmp_path / "page.html"), "Where the difference is"

    for heading, order in ((first, "bca"), (second, "acb"), ("Change", "acb")):
        opened.card(title).get_by_role("button", name=heading, exact=True).click()
        assert "".join(row["Block"] for row in opened.rows(title)) == order
    assert "25.3 GB" in opened.text
    assert opened.clipped_labels() == []
