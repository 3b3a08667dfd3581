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
    formats=(
        "definition",
        "factory",
        "huggingface",
        "pt2",
        "torchscript",
        "torch-pickle",
        "unet3d",
    ),
    requires=("torch",),
    extra="torch",
    options=("compile", "channels_last"),
    generates=True,
)
ONNXRUNTIME = Backend(
    _on_use("spanbench.agents.onnxruntime:OnnxRuntimeAgent"),
    formats=("onnx",),
    requires=("onnxruntime", "onnx"),
    extra="onnxruntime",
    options=("providers", "optimization"),
)
TENSORFLOW = Backend(
    _on_use("spanbench.agents.tensorflow:TensorFlowAgent"),
    formats=("definition", "factory", "savedmodel", "keras", "graphdef"),
    requires=("tensorflow", "keras"),
    extra="tensorflow",
    options=("xla", "outputs"),
)
JAX = Backend(
    _on_use("spanbench.agents.jax:JaxAgent"),
    formats=("definition", "factory", "jax-export"),
    requires=("jax", "jaxlib"),
    extra="jax",
    options=("outputs",),
)
NUMPY = Backend(_on_use("spanbench.agents.numpy:NumpyAgent"), formats=("definition", "factory"))
EXECUTORCH = Backend(
    _on_use("spanbench.agents.executorch:ExecuTorchAgent"),
    formats=("pte",),
    requires=("executorch", "torch"),
    extra="executorch",
    options=("delegate",),
)
MXNET = Backend(
    _on_use("spanbench.agents.mxnet:MxnetAgent"),
    formats=("definition", "factory", "mxnet"),
    requires=("mxnet",),
    how_to_get="run `make mxnet` for its own environment, and add --python .venv/mxnet",
)
