"""Operator and delegate events from ExecuTorch's ETDump."""

import json
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter_ns
from typing import Any, NamedTuple

from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

from spanbench.agents.base import LevelUnavailableError, Predict
from spanbench.agents.executorch.program import LoadedProgram
from spanbench.agents.executorch.reader import layers_file
from spanbench.datasets.base import Array
from spanbench.models.artifact import Artifact
from spanbench.tracer.clocks import offset_within_calls_ns, wall_clock_offset_ns
from spanbench.tracer.operators import Capture, Operator
from spanbench.tracer.recording import HAS_BODY, Attributes

_EXECUTE = "Method::execute"
_KERNEL_PREFIX = "native_call_"
_DELEGATE = "DELEGATE_CALL"


class _Call(NamedTuple):
    thread: int
    start_ns: int
    end_ns: int


class EtDumpProfiler:
    """Loads a second copy of the program, as event tracing can be turned on only at loading."""

    def __init__(self, model: Artifact, scratch: Path) -> None:
        path = Path(model.path)
        self._loaded = LoadedProgram(model, enable_etdump=True, debug_buffer_size=0)
        self._dump_path = scratch / "etdump"
        self._calls: list[_Call] = []
        self._layers: dict[str, list[str]] = {}
        if layers_file(path).is_file():
            self._layers = json.loads(layers_file(path).read_bytes())

    @contextmanager
    def capture(self) -> Iterator[Predict]:
        yield self._predict

    def results(self) -> Capture:
        calls, self._calls = self._calls, []
        runs = self._read_runs()
        if len(runs) != len(calls):
            raise LevelUnavailableError(f"ETDump holds {len(runs)} of {len(calls)} calls")
        whole = [next(event for event in run if event.name == _EXECUTE) for run in runs]
        shift_ns = wall_clock_offset_ns() + offset_within_calls_ns(
            ((call.start_ns, call.end_ns), (run.start_time, run.end_time))
            for call, run in zip(calls, whole, strict=True)
        )
        return Capture(
            [
                operator
                for call, run in zip(calls, runs, strict=True)
                for operator in self._operators(run, call, shift_ns)
            ]
        )

    def _predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        start_ns = perf_counter_ns()
        outputs = self._loaded.predict(inputs)
        self._calls.append(_Call(threading.get_native_id(), start_ns, perf_counter_ns()))
        return outputs

    def _read_runs(self) -> list[list[Any]]:
        """Return the events of each call since the last reading. Writing the dump empties it."""
        try:
            self._loaded.program.write_etdump_result_to_file(
                str(self._dump_path), f"{self._dump_path}.debug"
            )
        except RuntimeError:
            raise LevelUnavailableError("this build of ExecuTorch has no event tracer") from None
        dump = deserialize_from_etdump_flatcc(self._dump_path.read_bytes())
        self._dump_path.unlink()
        return [
            [event.profile_event for event in run.events if event.profile_event]
            for run in dump.run_data
            if run.name == "Execute"
        ]

    def _operators(self, run: list[Any], call: _Call, shift_ns: int) -> Iterator[Operator]:
        """Yield a call's operators. Those of a delegate have no layer, and are its body."""
        call_ns = call.start_ns + wall_clock_offset_ns()
        for event in run:
            start_ns, end_ns = event.start_time + shift_ns, event.end_time + shift_ns
            node = event.delegate_debug_id_str
            if node or event.name == _DELEGATE:
                name = re.sub(r" #\d+$", "", node) if node else _DELEGATE
                details: Attributes = (("op.type", name), ("op.node", node) if node else HAS_BODY)
                yield Operator(name, call.thread, start_ns, end_ns, call_ns, (), details)
            elif (event.name or "").startswith(_KERNEL_PREFIX):
                name = event.name.removeprefix(_KERNEL_PREFIX)
                layers = tuple(self._layers.get(str(event.instruction_id), ()))
                details = (("op.type", name),)
                yield Operator(name, call.thread, start_ns, end_ns, call_ns, layers, details)
