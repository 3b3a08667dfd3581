"""A spanbench backend for ONNX's pure-Python reference evaluator."""

from collections.abc import Sequence
from typing import Any

from spanbench.plugin import Backend, ModelRequest


class ReferenceAgent:
    # spanbench compares these with what the user asked for, and refuses a mismatch.
    device = "cpu"
    dtype: str | None

    def __init__(self, request: ModelRequest) -> None:
        # Imported here, so that `spanbench list` stays quick.
        from onnx.reference import ReferenceEvaluator

        self.dtype = request.model.dtype
        self._names = [spec.name for spec in request.model.inputs]
        self._evaluator = ReferenceEvaluator(request.model.path)

    def predict(self, inputs: Sequence[Any]) -> Any:
        return self._evaluator.run(None, dict(zip(self._names, inputs, strict=True)))


# With "onnx" here, built-in models and PyTorch factories are converted for this backend too.
BACKEND = Backend(ReferenceAgent, formats=("onnx",), requires=("onnx",))
