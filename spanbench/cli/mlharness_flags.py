"""The flags of MLHarness's `mlharness_main.py`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import NoReturn

from spanbench.conf.paths import user_path
from spanbench.errors import InputError


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `spanbench mlharness --help`")


def _switch(text: str) -> bool:
    if (word := text.strip().lower()) not in ("true", "false", "1", "0", ""):
        raise ArgumentTypeError(f"takes true or false, not '{text}'")
    return word in ("true", "1")


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ArgumentTypeError(f"takes a whole number from 0, not '{text}'")
    return int(text)


def parse_flags(arguments: list[str]) -> Namespace:
    parser = _Parser(
        prog="spanbench mlharness",
        description="Take a command line of MLHarness, print the same `spanbench run`, and run it.",
        epilog="DATA_DIR is the data set's folder. Traces go to tracer_HOST:tracer_PORT, if set.",
    )
    for name, kind, default, text in (
        ("model_name", str, "gpt_j", "any MODEL of `spanbench run`, or an MLPerf model's name"),
        ("backend", str, None, "default: what the model implies"),
        ("dataset", str, None, "default: the model's"),
        ("task", str, None, "accepted; the data set decides the task"),
        ("scenario", str, "SingleStream", "SingleStream, MultiStream, Server or Offline"),
        ("max_batchsize", int, 1, "default: 1"),
        ("qps", float, None, "Server's rate, or Offline's expected one; default: calibrated"),
        ("time", float, None, "seconds to run for, under quick rules; default: MLPerf's rules"),
        ("count", _count, 0, "use the first N items; default: all"),
        ("max_latency", float, None, "Server's bound, in seconds"),
        ("samples_per_query", int, None, "MultiStream's query size"),
        ("mlperf_conf", user_path, None, "its changes to LoadGen's built-in rules are applied"),
        ("user_conf", user_path, None, "LoadGen settings"),
        (
            "log_dir",
            user_path,
            Path("logs"),
            "for LoadGen's logs and the run folder; default: logs",
        ),
        ("use_gpu", _switch, None, "1 or 0; default: a GPU if there is one"),
        ("gpu_id", _count, None, "which GPU"),
        ("python", user_path, None, "not MLHarness's: another environment, as MXNet needs"),
        ("trace_level", str, "NO_TRACE", "such as FRAMEWORK_TRACE"),
        (
            "save_trace_result_path",
            user_path,
            Path("trace_result.txt"),
            "default: trace_result.txt",
        ),
        ("config_file_path", user_path, Path("config.json"), "default: config.json"),
    ):
        parser.add_argument(f"--{name}", type=kind, default=default, help=text, metavar="X")
    for name, text in (
        ("accuracy", "score accuracy, which is the default; false measures performance"),
        ("find_peak_performance", "search for Server's highest VALID rate"),
        ("gpu_trace", "record kernels, from SYSTEM_LIBRARY_TRACE on"),
        ("save_trace_result", "write the trace as the OpenTelemetry SDK's JSON"),
        ("security_check", "refuse a model that needs code to be run or unpickled"),
        ("config_file", "read the model's options from a JSON file"),
        ("use_inv_map", "COCO labels count the categories in order"),
    ):
        parser.add_argument(
            f"--{name}", type=_switch, nargs="?", const=True, help=text, metavar="true|false"
        )
    return parser.parse_args(arguments)
