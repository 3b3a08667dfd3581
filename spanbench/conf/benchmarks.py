"""The benchmarks of MLPerf Inference that spanbench can run, by their names in LoadGen's rules."""

from dataclasses import dataclass

from spanbench.conf.choices import Scenario

ROUND = "v6.1"
"""The round whose rules are compiled into the pinned LoadGen."""


@dataclass(frozen=True)
class Benchmark:
    dataset: str
    name: str | None = None
    """Its folder in a submission. None for one that this round no longer has."""
    samples: int = 0
    """Of the whole data set, as `accuracy.samples` counts them."""
    edge_scenarios: tuple[Scenario, ...] = ()
    tests: tuple[str, ...] = ()


BENCHMARKS = {
    "resnet50": Benchmark(
        "imagenet",
        "resnet",
        50_000,
        (Scenario.SINGLE_STREAM, Scenario.MULTI_STREAM, Scenario.OFFLINE),
        ("TEST01", "TEST04"),
    ),
    "bert": Benchmark(
        "squad", "bert-99", 10_570, (Scenario.SINGLE_STREAM, Scenario.OFFLINE), ("TEST01",)
    ),
    "gptj": Benchmark("cnn"),
    "ssd-mobilenet": Benchmark("coco"),
    # Today's 3d-unet is on KiTS19.
    "3d-unet": Benchmark("brats2019"),
}
