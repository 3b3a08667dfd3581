"""The running of one LoadGen test, from warm-up to a check that its logs are whole."""

import gc
import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from time import perf_counter_ns
from typing import Any, ParamSpec

import mlperf_loadgen as lg

from spanbench.errors import RunError
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.loadgen_test import WARM_UP_CALLS, LoadGenTest
from spanbench.harness.protocol.timings import Timings
from spanbench.harness.sut.batching import batches_to_warm
from spanbench.harness.sut.executor import Executor, Pipeline
from spanbench.harness.sut.os_counters import LEAST_INTERVAL_NS, CounterReaders
from spanbench.harness.sut.scenarios import Sut, build_sut
from spanbench.store import layout
from spanbench.store.atomic import replacing

WARM_UP_NS = 300_000_000
_TAIL_BYTES = 100
_LOGGED_INDEX = re.compile(rb'(?<="qsl_idx" : )\d+')
_LOG_ENDINGS = {
    layout.SUMMARY_LOG: rb"(No errors|ERRORS?) encountered.*\n\Z",
    layout.DETAIL_LOG: rb"\}\}\n\Z",
    layout.ACCURACY_LOG: rb"\]\n\Z",
}

_Params = ParamSpec("_Params")


class Hooks:
    """Callbacks for the moments before and after the timed window. These ones add nothing."""

    warm_up_ns = 0
    """The least time for which warm-up repeats its batches, after it has run each once."""

    def load(self, load_samples: Callable[[], None]) -> None:
        load_samples()

    def warming_up(self) -> None:
        pass

    def starting(self) -> None:
        pass

    def unloading(self) -> None:
        pass


def run_test(
    test: LoadGenTest, pipeline: Pipeline, connection: SupervisorConnection, hooks: Hooks
) -> Timings:
    """Run the test, and return its batches' timings."""
    timings, watching = _empty_timings(test, pipeline), ExitStack()
    if pipeline.served:
        # A model in this process should not pay for importing an event loop.
        from spanbench.harness.sut.served import ServedSut

        sut: Sut = ServedSut(test, pipeline, connection, timings)
    else:
        sut = build_sut(test.scenario, pipeline, connection, timings)

    def load(indices: list[int]) -> None:
        hooks.load(lambda: pipeline.pool.load(indices))
        if not test.accuracy:
            hooks.warming_up()
            batches = batches_to_warm(
                pipeline.pool, pipeline.serving, test.scenario, test.samples_per_query()
            )
            readers = CounterReaders(timings.counters)
            sut.on_each_worker(lambda executor: _warm_up(executor, batches, hooks.warm_up_ns))
            # Otherwise the collector would walk the framework's objects during timed queries.
            gc.collect()
            gc.freeze()
            if not pipeline.served:
                timings.sample_sizes = pipeline.pool.sizes()
                watching.callback(readers.close)
                _start_reading(sut, readers)
        hooks.starting()
        sut.start()

    def unload(indices: list[int]) -> None:
        watching.close()
        hooks.unloading()
        pipeline.pool.unload()

    # The fast SUT gets plain lists, which saves an object for each sample.
    sut_handle = lg.ConstructFastSUT(sut.callback, _guarded(sut.flush, connection))
    library = lg.ConstructQSL(
        test.sample_count,
        test.loaded_count,
        _guarded(load, connection),
        _guarded(unload, connection),
    )
    _make_log_folder(Path(test.log_dir))
    logging = lg.LogSettings()
    # LoadGen refuses a path that is not UTF-8, unless it is given as bytes.
    logging.log_output.outdir = os.fsencode(test.log_dir)
    logging.enable_trace = False
    lg.StartTestWithLogSettings(
        sut_handle, library, _test_settings(test), logging, os.fsencode(test.audit_config)
    )
    lg.DestroyQSL(library)
    lg.DestroyFastSUT(sut_handle)
    sut.close()
    require_whole_logs(Path(test.log_dir), test.accuracy)
    if timings.client and timings.client.failures:
        _warn_in_summary(Path(test.log_dir), sum(each.count for each in timings.client.failures))
    return timings


def _warn_in_summary(log_dir: Path, failed: int) -> None:
    """LoadGen cannot be told of a failure, and people quote its summary."""
    warning = (
        f"spanbench: this pass is INVALID, because {failed:,} of its requests failed.\n"
        "LoadGen counted them as answers, so what follows is wrong. Read result.json instead.\n\n"
    )
    summary = log_dir / layout.SUMMARY_LOG
    summary.write_bytes(warning.encode() + summary.read_bytes())


def _empty_timings(test: LoadGenTest, pipeline: Pipeline) -> Timings:
    queries, workers = test.scheduled_queries(), pipeline.serving.workers
    if pipeline.served:
        return Timings(queries)
    intervals = test.settings.get("min_duration_ms", 0) * 1_000_000 // LEAST_INTERVAL_NS
    timings = Timings(queries, workers, expected_readings=min(queries, workers * int(intervals)))
    if not test.accuracy:
        timings.counters_path = Path(test.log_dir) / Path(layout.COUNTERS).name
    return timings


def _start_reading(sut: Sut, readers: CounterReaders) -> None:
    readers.exclude_this_thread()
    sut.on_each_worker(lambda _: readers.exclude_this_thread())
    readers.start()
    sut.on_each_worker(lambda executor: executor.read_counters_with(readers))


def require_a_success(timings: Timings) -> None:
    if timings.client and not len(timings.table()):
        raise RunError(f"no request succeeded: {timings.client.describe_failures()}")


def log_dataset_indices(log_dir: Path, drawn: Sequence[int]) -> None:
    """Replace LoadGen's indices in its accuracy log with the data set's, which scorers expect."""
    if not drawn:
        return
    log = log_dir / layout.ACCURACY_LOG
    with replacing(log) as partial, log.open("rb") as lines, partial.open("wb") as file:
        for line in lines:
            file.write(_LOGGED_INDEX.sub(lambda old: b"%d" % drawn[int(old[0])], line, count=1))


def _test_settings(test: LoadGenTest) -> Any:
    settings = lg.TestSettings()
    settings.scenario = getattr(lg.TestScenario, test.scenario.value)
    settings.mode = lg.TestMode.AccuracyOnly if test.accuracy else lg.TestMode.PerformanceOnly
    for name, value in test.settings.items():
        setattr(settings, name, value)
    return settings


def _warm_up(executor: Executor, batches: list[list[int]], at_least_ns: int) -> None:
    for batch in batches:
        executor.warm_up(batch)
    deadline_ns = perf_counter_ns() + at_least_ns
    calls = 1
    while calls < WARM_UP_CALLS or perf_counter_ns() < deadline_ns:
        for batch in batches:
            executor.warm_up(batch)
        calls += 1


def _guarded(
    callback: Callable[_Params, None], connection: SupervisorConnection
) -> Callable[_Params, None]:
    """Return `callback`, made to end the process on an exception, which would crash LoadGen."""

    @wraps(callback)
    def guarded(*args: _Params.args, **kwargs: _Params.kwargs) -> None:
        try:
            callback(*args, **kwargs)
        except BaseException as error:
            connection.fail(error)

    return guarded


def _make_log_folder(folder: Path) -> None:
    """Create the log files now, so that an unwritable folder raises an error.

    If LoadGen cannot open its logs, it returns as if it had run, and the process crashes.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for name in _LOG_ENDINGS:
        (folder / name).write_bytes(b"")


def require_whole_logs(folder: Path, accuracy: bool) -> None:
    """Raise if a log is cut off.

    LoadGen ignores a write that fails, so on a full disk its logs just stop, and may say VALID.
    """
    cut = [name for name, end in _LOG_ENDINGS.items() if not re.search(end, _tail(folder / name))]
    last_key = "power_end" if accuracy else "num_errors"
    if not cut and f'"key": "{last_key}"'.encode() not in (folder / layout.DETAIL_LOG).read_bytes():
        cut = [layout.DETAIL_LOG]
    if cut:
        raise RunError(f"LoadGen could not write all of {cut[0]}; the disk may be full")


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return file.read()
