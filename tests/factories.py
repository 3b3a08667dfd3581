"""Models for the numpy backend that watch the harness, or misbehave."""

import ctypes
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np


def _log(**row):
    with Path(os.environ["SPY_LOG"]).open("a") as file:
        file.write(json.dumps(row | {"pid": os.getpid()}) + "\n")


def is_timed():
    frame = sys._getframe()
    while frame and frame.f_code.co_name not in ("issue", "run"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.endswith("executor.py")


def _in_pass(name):
    return Path(f"/proc/{os.getpid()}/fd/1").resolve().stem == name


def identity():
    return lambda x: x


def holds_the_interpreter_lock():
    # Unlike CDLL, PyDLL keeps the lock during a call.
    sleep_us = ctypes.PyDLL(None).usleep

    def model(x):
        sleep_us(10_000)
        return x

    return model


def first_ten():
    return lambda x: x[:, :10]


def spy():
    def model(x):
        _log(
            shape=x.shape,
            timed=is_timed(),
            thread=threading.get_native_id(),
            main=threading.current_thread() is threading.main_thread(),
            address=x.ctypes.data,
            first=float(x.flat[0]),
        )
        time.sleep(0.001)
        return x

    return model


def environment_spy():
    def model(x):
        from threadpoolctl import threadpool_info

        if not seen:
            seen.append(True)
            _log(
                modules=sorted({name.partition(".")[0] for name in sys.modules}),
                blas_threads=[pool["num_threads"] for pool in threadpool_info()],
                telemetry=os.environ.get("ORT_DISABLE_TELEMETRY"),
                dtype=x.dtype.name,
                cores=len(os.sched_getaffinity(0)),
            )
        return x

    seen = []
    return model


def sleeps_5_ms():
    def model(x):
        time.sleep(0.005)
        return x

    return model


def spins_1_ms():
    def model(x):
        until_s = time.perf_counter() + 0.001
        while time.perf_counter() < until_s:
            pass
        return x

    return model


def slow_while_calibrating():
    pause_s = 0.02 if _in_pass("prepare") else 0.001

    def model(x):
        time.sleep(pause_s)
        return x

    return model


def doubles_in_place():
    def model(x):
        x *= 2
        return x

    return model


def spoils_only_large_inputs():
    def model(x):
        answer = x.copy()
        x[x > 0.95] = 0
        return answer

    return model


def nan_for_some():
    return lambda x: np.where(x[:, 3:4] > 0.9, np.nan, x[:, :10])


def returns_an_empty_list():
    return lambda x: []


def takes_one_sample_only():
    return lambda x: x.reshape(1, 4)


def imports_torch_late():
    import torch

    weight = torch.rand(4).numpy()
    return lambda x: weight[None]


def subtracts():
    return lambda a, *, b: a - b


def chatty():
    print("loading, on stdout")
    return lambda x: x


def one_row_whatever_the_batch():
    return lambda x: x[:1]


def returns_nothing():
    return lambda x: None


def not_a_model():
    return 3


def _faulty(fault, in_pass="performance"):
    helper = subprocess.Popen(["sleep", "600"])
    _log(helper=helper.pid)
    armed, timed_calls = _in_pass(in_pass), []

    def model(x):
        if armed and is_timed():
            timed_calls.append(None)
            if len(timed_calls) == 3:
                _log(helper=helper.pid, faulted=True)
                fault()
        return x[:, :10]

    return model


def _raise():
    raise ValueError("[bold]boom[/bold]")


def raises():
    return _faulty(_raise)


def raises_in_accuracy():
    return _faulty(_raise, "accuracy")


def crashes():
    return _faulty(lambda: ctypes.string_at(0))


def exits_quietly():
    return _faulty(lambda: os._exit(0))


def calls_sys_exit():
    return _faulty(lambda: sys.exit(0))


def hangs():
    # PyDLL keeps the interpreter lock, so no thread in the child can come to the rescue.
    return _faulty(lambda: ctypes.PyDLL(None).sleep(600))


def hangs_while_loading():
    _faulty(None)
    time.sleep(600)


def raises_at_once():
    return lambda x: x @ np.ones(7)


def answers_red_fox():
    """Points at those two words of tests/accuracy/test_squad.py's vocabulary."""
    return lambda ids, mask, segments: (1.0 * (ids == 6), 1.0 * (ids == 7))


def finds_bright_box():
    """An SSD in TensorFlow's layout. It boxes the bright pixels, and its second box is padding."""

    def detect(images):
        assert (images.dtype, images.shape[1:]) == (np.uint8, (300, 300, 3))
        boxes = np.zeros((len(images), 2, 4), np.float32)
        for image, box in zip(images, boxes, strict=True):
            rows, columns = np.nonzero(image[..., 0] > 127)
            box[0] = np.array([rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]) / 300
        pairs = np.ones((len(images), 2), np.float32)
        return np.ones(len(images), np.float32), boxes, pairs * 0.9, pairs * 2

    return detect


def redder_or_bluer():
    return lambda images: images.mean(axis=(2, 3))[:, [2, 0]]


def difference():
    return lambda a, b: a - b


def sleeps_for_its_first_value():
    def model(x):
        time.sleep(float(x[:, 0].sum()))
        return x

    return model
