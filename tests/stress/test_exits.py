import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import ROOT


@pytest.mark.full
def test_a_program_that_ends_right_after_reading_a_table_exits_cleanly():
    """It is a race with Arrow's threads, which a busy machine loses about one time in 15."""
    script = f"import spanbench; spanbench.load('{ROOT}/tests/fixtures/run-format-1').batches()"
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(subprocess.call, [[sys.executable, "-c", script]] * 100)) == {0}
