"""Operator events from JAX's profiler: the compiled program's HLO instructions."""

import re
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from spanbench.agents.base import LevelUnavailableError, Predict
from spanbench.datasets.base import Array
from spanbench.tracer.operators import Capture, Operator, scopes_of
from spanbench.tracer.recording import Attributes

_INSTRUCTION = re.compile(
    r"\s*(?:ROOT )?%?(?P<name>[\w.\-]+) = (?P<result>.*?) (?P<code>[\w\-]+)\("
)
_Described = tuple[str, tuple[str, ...], Attributes]


class XlaProfiler:
    """Events name their program but not the thread that ran it.

    So each thread gets its own copy of each program, whose name then identifies the thread.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: Any,
        run: Callable[[Callable[..., Any], Sequence[Array]], Sequence[Array]],
        scratch: Path,
    ) -> None:
        self._function, self._parameters, self._run = function, parameters, run
        self._folder = scratch / "xla"
        self._programs: dict[tuple[int, object], Any] = {}
        self._by_name: dict[str, tuple[int, Any]] = {}
        self._compiling = threading.Lock()

    @contextmanager
    def capture(self) -> Iterator[Predict]:
        shutil.rmtree(self._folder, ignore_errors=True)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(self._folder, profiler_options=options):
            yield self._predict

    def results(self) -> Capture:
        profile = jax.profiler.ProfileData.from_file(str(next(self._folder.rglob("*.xplane.pb"))))
        origins = [dict(plane.stats).get("profile_start_time") for plane in profile.planes]
        if (origin_ns := next(filter(None, origins), None)) is None:
            raise LevelUnavailableError(f"JAX {jax.__version__}'s profile has no start time")
        events, ends_ns = [], {}
        for plane in profile.planes:
            for event in (event for line in plane.lines for event in line.events):
                if event.name.startswith("ThreadpoolListener"):
                    continue
                stats, end_ns = dict(event.stats), int(event.start_ns + event.duration_ns)
                if event.name.startswith("end: "):
                    # A parallel operator's first event closes as soon as its work is handed out.
                    ends_ns[stats.get("_c")] = end_ns
                elif stats.get("hlo_module") in self._by_name and "hlo_op" in stats:
                    events.append((stats, int(event.start_ns), end_ns))
        described = {
            name: _describe(program.as_text()) for name, (_, program) in self._by_name.items()
        }
        operators = []
        for stats, start_ns, end_ns in events:
            module, instruction = stats["hlo_module"], stats["hlo_op"]
            name, scopes, attributes = described[module].get(instruction, (instruction, (), ()))
            start_ns, end_ns = (
                origin_ns + start_ns,
                origin_ns + max(end_ns, ends_ns.get(stats.get("_p"), 0)),
            )
            thread, middle_ns = self._by_name[module][0], (start_ns + end_ns) // 2
            operators.append(
                Operator(name, thread, start_ns, end_ns, middle_ns, scopes, attributes)
            )
        return Capture(operators)

    def _predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        key = (threading.get_native_id(), tuple(array.shape for array in inputs))
        if key not in self._programs:
            with self._compiling:
                self._programs[key] = self._compile(key[0], inputs)
        return self._run(self._programs[key], inputs)

    def _compile(self, thread: int, inputs: Sequence[Array]) -> Any:
        def copy(*arguments: Any) -> Any:
            return self._function(*arguments)

        copy.__name__ = f"spanbench_{len(self._by_name)}"
        program = jax.jit(copy).lower(self._parameters, *inputs).compile()
        self._by_name[f"jit_{copy.__name__}"] = (thread, program)
        return program


def _describe(hlo: str) -> dict[str, _Described]:
    """Each instruction's type, scopes and attributes. A fusion has those of one of its members."""
    described: dict[str, _Described] = {}
    # For a fusion with no origin of its own: the last one in the computation that it calls.
    computation, last_origin = "", {}
    for line in hlo.splitlines():
        if line.endswith("{"):
            computation = line.split()[0]
        elif instruction := _INSTRUCTION.match(line):
            if found := re.search(r'op_name="([^"]*/[^"]*)"', line):
                origin = last_origin[computation] = found[1]
            else:
                called = re.search(r"calls=([^\s,]+)", line)
                origin = last_origin.get(called[1], "") if called else ""
            *scopes, primitive = origin.split("/")
            kind = primitive if scopes else instruction["code"]
            shapes = re.findall(r"\[([\d,]*)\]", instruction["result"])
            attributes = (
                ("op.type", kind),
                ("op.node", instruction["name"]),
                ("op.output_shapes", ", ".join(s.replace(",", "x") or "scalar" for s in shapes)),
            )
            described[instruction["name"]] = (kind, scopes_of(scopes), attributes)
    return described
