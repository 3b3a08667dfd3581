"""The README's four questions about one's own model, typed as the README has them."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.test_docs import blocks

NET = """
import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.small = torch.nn.Conv2d(3, 16, 1)
        self.big = torch.nn.Conv2d(16, 64, 7)

    def forward(self, x):
        return torch.relu(self.big(torch.relu(self.small(x)))).mean((2, 3))


if __name__ == "__main__":
    torch.save((net := Net()).state_dict(), "weights.pt")
    torch.onnx.export(net.eval(), (torch.rand(1, 3, 64, 64),), "model.onnx")
"""


@pytest.mark.full
@pytest.mark.alone
def test_the_readme_answers_them(cli):
    Path("net.py").write_text(NET)
    subprocess.run([sys.executable, "net.py"], check=True, capture_output=True)
    ((_, code),) = blocks(ROOT / "README.md", "python")
    Path("model.py").write_text(code)
    commands = re.findall(
        r"spanbench (\w+ [^`\n]*model\.onnx[^`\n]*)", (ROOT / "README.md").read_text()
    )
    # The tests of served models compare a file with a URL.
    commands = [command for command in commands if not command.endswith(" URL")]
    compared, peak, profiled = done = [cli(*shlex.split(command)) for command in commands]
    print(*(each.out for each in done))
    assert [each.status for each in done] == [0, 0, 0]
    assert re.search(r"as fast as|Inconclusive", compared.out)
    assert "Their answers agree" in compared.out
    assert re.search(r"Peak: [\d,]+ queries/s under the 50.0 ms bound", peak.out)
    assert re.search(r"^Layer .*\nbig ", profiled.out, re.MULTILINE)
