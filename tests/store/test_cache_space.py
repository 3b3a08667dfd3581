import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from spanbench.datasets.sample_cache import cached_sample
from spanbench.store.cache import cached_folder, fingerprint
from tests.support import COMMAND, factory, result_in, write_images

pytestmark = pytest.mark.slow


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def model(name, unused_days=0):
    folder = cached_folder(
        name, fingerprint(name), lambda new: (new / "w").write_bytes(bytes(1000))
    )
    if unused_days:
        os.utime(folder, (time.time() - unused_days * 86400,) * 2)
    return folder


def test_samples_keep_to_the_limit_and_a_second_pass_still_finds_some(empty_cache, monkeypatch):
    monkeypatch.setenv("SPANBENCH_CACHE_GB", "0.002")
    made = []
    for number in [*range(2500)] * 2:
        sample = np.full(1000, number % 256, np.uint8)
        found = cached_sample(fingerprint(number), lambda s=sample: made.append(1) or s)
        assert (found == sample).all()
    assert 1_500_000 < size_of(empty_cache) <= 2_000_000
    assert 2500 < len(made) < 4500


def test_a_limit_of_0_stores_no_sample(empty_cache, monkeypatch):
    monkeypatch.setenv("SPANBENCH_CACHE_GB", "0")
    assert cached_sample(fingerprint(1), lambda: np.ones(3)).sum() == 3
    assert size_of(empty_cache) == 0


def test_the_longest_unused_models_go_but_never_one_that_a_run_may_need(empty_cache, monkeypatch):
    oldest, old, used_again = model("a", 9), model("b", 5), model("c", 30)
    model("c")
    monkeypatch.setenv("SPANBENCH_CACHE_GB", "3e-6")
    new = model("d")
    assert [each.exists() for each in (oldest, old, used_again, new)] == [False, True, True, True]
    monkeypatch.setenv("SPANBENCH_CACHE_GB", "0")
    model("e")
    assert [each.exists() for each in (old, used_again, new)] == [False, True, True]


def test_the_command_states_the_size_and_clears_only_what_is_ours(cli, empty_cache):
    model("a")
    cached_sample(fingerprint(1), lambda: np.zeros(872, np.uint8))
    theirs = ["models/bert-0123456789abcdef/w", "models/mine.onnx", "samples/ab/notes.npy"]
    for path in (empty_cache / name for name in theirs):
        path.parent.mkdir(exist_ok=True)
        path.write_text("precious")
    assert json.loads(cli("cache", "--json").out) == {
        "folder": str(empty_cache),
        "limit_bytes": 10**10,
        "freed_bytes": None,
        "models_bytes": 1000,
        # A .npy file has a header of 128 bytes.
        "samples_bytes": 872 + 128,
    }
    assert "2.00 kB" in cli("cache", "--clear").out
    assert size_of(empty_cache) == len("precious") * len(theirs)


@pytest.mark.parametrize("limit", ["10GB", "-1", "nan", "1e400"])
def test_a_wrong_limit_is_refused_before_a_run(cli, monkeypatch, limit):
    monkeypatch.setenv("SPANBENCH_CACHE_GB", limit)
    done = cli("run", "digits-mlp", "--backend", "numpy")
    assert (done.status, list(Path().iterdir())) == (2, [])
    assert "SPANBENCH_CACHE_GB" in done.error
    assert limit in done.error


@pytest.mark.parametrize(
    "limit_gb", [pytest.param("10", marks=pytest.mark.full), "0.04"], ids=["roomy", "evicting"]
)
def test_jobs_that_share_an_empty_cache_all_get_the_right_score(empty_cache, monkeypatch, limit_gb):
    monkeypatch.setenv("SPANBENCH_CACHE_GB", limit_gb)
    write_images(Path("data"), 200)
    images = [factory("redder_or_bluer"), "--dataset", "folder", "--data-dir", "data"]
    digits = ["digits-mlp", "--backend", "numpy"]
    jobs = [
        subprocess.Popen([COMMAND, "run", *flags, "--mode", "accuracy", "--out", str(number)])
        for number, flags in enumerate([images, images, *[digits] * 2 * (limit_gb == "10")])
    ]
    assert {job.wait() for job in jobs} == {0}
    scores = [result_in(str(n))["accuracy"]["metrics"]["top1"] for n in range(len(jobs))]
    assert scores[:2] == [100, 100]
    assert all(score > 95 for score in scores)
    assert not list(empty_cache.rglob(".partial-*"))
