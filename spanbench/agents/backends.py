"""The built-in backends. Each imports its framework only when a model is loaded."""

from collections.abc import Callable
from pkgutil import resolve_name

from spanbench.agents.base import Agent, Backend, ModelRequest


def _on_use(agent_class: str) -> Callable[[ModelRequest], Agent]:
    def load(request: ModelRequest) -> Agent:
        agent: Agent = resolve_name(agent_class)(request)
        return agent

    return load


PYTORCH = Backend(
    _on_use("spanbench.agents.pytorch:PyTorchAgent"),
    formats=("definition", "factory"),
    requires=("torch",),
    extra="torch",
)
ONNXRUNTIME = Backend(
    _on_use("spanbench.agents.onnxruntime:OnnxRuntimeAgent"),
    formats=("onnx",),
    requires=("onnxruntime", "onnx"),
    extra="onnxruntime",
)
NUMPY = Backend(_on_use("spanbench.agents.numpy:NumpyAgent"), formats=("definition", "factory"))
