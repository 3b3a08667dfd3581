"""The floor: a LoadGen callback that only completes its query. Prints the scenario's figure."""

import sys
import tempfile
from pathlib import Path

import mlperf_loadgen as lg

from spanbench.store.detail_log import read_detail_log

FIGURES = {
    "SingleStream": (200_000, "result_50.00_percentile_latency_ns"),
    "Offline": (500_000, "result_samples_per_second"),
}


def complete(samples: list[lg.QuerySample]) -> None:
    lg.QuerySamplesComplete([lg.QuerySampleResponse(sample.id, 0, 0) for sample in samples])


def measure(scenario: str) -> float:
    settings = lg.TestSettings()
    settings.scenario = getattr(lg.TestScenario, scenario)
    settings.mode = lg.TestMode.PerformanceOnly
    settings.min_duration_ms = 0
    settings.min_query_count, key = FIGURES[scenario]
    sut = lg.ConstructSUT(complete, lambda: None)
    library = lg.ConstructQSL(1024, 1024, lambda _: None, lambda _: None)
    with tempfile.TemporaryDirectory() as folder:
        logging = lg.LogSettings()
        logging.log_output.outdir = folder
        logging.enable_trace = False
        lg.StartTestWithLogSettings(sut, library, settings, logging, "")
        return float(read_detail_log(Path(folder) / "mlperf_log_detail.txt").values[key])


if __name__ == "__main__":
    print(measure(sys.argv[1]))
