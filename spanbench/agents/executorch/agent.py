"""The agent that runs an ExecuTorch program on the CPU."""

from pathlib import Path

from executorch.extension.pybindings import portable_lib

from spanbench.agents.base import ModelRequest, OperatorProfiler
from spanbench.agents.devices import require_cpu
from spanbench.agents.executorch.program import LoadedProgram
from spanbench.agents.executorch.reader import execution_plan, layers_file
from spanbench.errors import InputError


class ExecuTorchAgent:
    device = "cpu"

    def __init__(self, request: ModelRequest) -> None:
        self._model, path = request.model, Path(request.model.path)
        require_cpu(request.device, "executorch")
        if request.workers > 1:
            raise InputError(
                "an ExecuTorch program has one set of buffers, and so runs one batch at a time; "
                "drop --workers"
            )
        if "delegate" in request.options and not layers_file(path).is_file():
            raise InputError(f"--option delegate: {path} is lowered already; drop the option")
        portable_lib._unsafe_reset_threadpool(request.threads)
        self.dtype = request.model.dtype
        self._program = LoadedProgram(request.model)
        self.predict = self._program.predict

    def planned_memory_bytes(self) -> int:
        # The first entry is reserved for the constants, which are not activations.
        return int(sum(execution_plan(Path(self._model.path)).non_const_buffer_sizes[1:]))

    def operator_profiler(self, scratch: Path) -> OperatorProfiler:
        from spanbench.agents.executorch.operators import EtDumpProfiler

        return EtDumpProfiler(self._model, scratch)
