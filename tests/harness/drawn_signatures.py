"""Runs models of random signatures under LoadGen, and prints what each saw and what was counted.

It is a program of its own, because an error in one of LoadGen's callbacks ends the process.
"""

import json
import random
import sys
from functools import cache
from pathlib import Path

import numpy as np

from spanbench.agents.onnxruntime.agent import OnnxRuntimeAgent
from spanbench.conf.choices import Scenario
from spanbench.harness.passes import preparation
from spanbench.harness.protocol.loadgen_test import LoadGenTest
from spanbench.harness.protocol.timings import TIMING_COLUMNS
from spanbench.harness.sut.loadgen import Hooks, run_test
from tests.in_process import PreparedRun
from tests.onnx_files import from_text

SAMPLES = 40
PREDICT = OnnxRuntimeAgent.predict


class Drawn:
    """A model and its data. Every value of a sample is its number, so the model can tell them."""

    def __init__(self, seed):
        draw = random.Random(seed)
        self.shape = [draw.randint(1, 5) for _ in range(draw.randint(1, 3))]
        self.axis = draw.choice([None, *range(len(self.shape) + 1)])
        batch = draw.choice(["batch", "rows", draw.randint(1, 5)])
        self.lengths = [self.shape[0]] * SAMPLES
        own = list(self.shape)
        if is_ragged := draw.random() < 0.4:
            self.lengths, own[0] = [draw.randint(1, 6) for _ in range(SAMPLES)], "steps"
        self.settings = {"dataset": "arrays", "data_dir": "data.npz", "inputs": []}
        self.settings["unbatched"] = self.axis is None
        arrays = {"x": [self.sample(number) for number in range(SAMPLES)]}
        declared = [f"float[{self._written(own, self.axis, batch, ',')}] x"]
        is_marked = self.axis is not None and (batch != "batch" or draw.random() < 0.5)
        if is_marked:
            given = ["1-6", *own[1:]] if is_ragged else own
            self.settings["inputs"].append(f"x:{self._written(given, self.axis, 'B', 'x')}:float32")
        self.state_axis = None
        if draw.random() < 0.5:
            self.state_axis = None if self.axis is None else draw.randint(0, 2)
            declared.append(f"float[{self._written([2, 3], self.state_axis, batch, ',')}] state")
            arrays["state"] = [np.full((2, 3), n + 1, np.float32) for n in range(SAMPLES)]
            if is_marked:
                state = self._written([2, 3], self.state_axis, "B", "x")
                self.settings["inputs"].append(f"state:{state}:float32")
        if draw.random() < 0.5:
            constant = draw.choice([2.5, [1, 2], [1, 2, 3, 4]])
            axes = f"[{len(constant)}]" if isinstance(constant, list) else ""
            declared.insert(draw.randint(0, len(declared)), f"float{axes} k")
            self.settings["constants"] = {"k": constant}
        self.names = [each.split()[-1] for each in declared]
        self.declared = ", ".join(declared)
        self.scenario = draw.choice([each for each in Scenario if each is each.in_loadgen])
        self.settings |= {"scenario": self.scenario, "max_batch_size": draw.randint(1, 7)}
        self.settings["options"] = {"padding": is_ragged and draw.random() < 0.5}
        output = f"float[{self._written(own, self.axis, batch, ',')}] y"
        from_text("model.onnx", f"({self.declared}) => ({output}) {{ y = Identity(x) }}")
        rows = {f"{name}_{n}": row for name in arrays for n, row in enumerate(arrays[name])}
        np.savez("data.npz", **(rows if is_ragged else arrays))

    def sample(self, number):
        return np.full((self.lengths[number], *self.shape[1:]), number + 1, np.float32)

    def samples_in(self, inputs):
        """Return the number of each sample in a call, after checking that it is there whole."""
        named = dict(zip(self.names, inputs, strict=True))
        rows = [named["x"]] if self.axis is None else np.moveaxis(named["x"], self.axis, 0)
        numbers = [int(row.flat[0]) - 1 for row in rows]
        for number, row in zip(numbers, rows, strict=True):
            np.testing.assert_array_equal(row[: self.lengths[number]], self.sample(number))
            assert not row[self.lengths[number] :].any()
        if "state" in named:
            state = named["state"]
            states = [state] if self.axis is None else np.moveaxis(state, self.state_axis, 0)
            assert [each.tolist() for each in states] == [[[n + 1] * 3] * 2 for n in numbers]
        if "k" in named:
            assert named["k"].tolist() == self.settings["constants"]["k"]
        return numbers

    @staticmethod
    def _written(shape, axis, batch, separator):
        axes = shape if axis is None else [*shape[:axis], batch, *shape[axis:]]
        return separator.join(map(str, axes))


def counts(seed):
    drawn, seen = Drawn(seed), []
    print(seed, drawn.declared, drawn.settings, file=sys.stderr)

    def spy(agent, inputs):
        # No sample is asked for twice, so a repeated one is the padding of a short batch.
        seen.extend(set(drawn.samples_in(inputs)))
        return PREDICT(agent, inputs)

    OnnxRuntimeAgent.predict = PREDICT
    run = PreparedRun("model.onnx", **drawn.settings)
    OnnxRuntimeAgent.predict = spy
    settings = {"server_target_qps": 20_000, "multi_stream_samples_per_query": 8}
    test = LoadGenTest(drawn.scenario, settings, SAMPLES, SAMPLES, ".", accuracy=True)
    timings = run_test(test, run.load().pipeline, run.connection, Hooks()).table()
    answers = {}
    for entry in json.loads(Path("mlperf_log_accuracy.json").read_text()):
        answers[entry["qsl_idx"]] = np.frombuffer(bytes.fromhex(entry["data"]), np.float32)
    return {
        "seed": seed,
        "seen": sorted(seen),
        "counted": int(timings[:, TIMING_COLUMNS.index("size")].sum()),
        "answered": [n for n in sorted(answers) if set(answers[n]) - {0} == {n + 1}],
    }


if __name__ == "__main__":
    # Listing the installed packages would take most of the time.
    preparation._versions = cache(preparation._versions)
    print(json.dumps([counts(seed) for seed in range(int(sys.argv[1]))]))
