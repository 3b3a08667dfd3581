"""The lines that load a model in the user's own program, as the agent loads it."""

from spanbench.agents.base import ModelRequest
from spanbench.agents.dtypes import allows_tf32
from spanbench.conf.inputs import BFLOAT16
from spanbench.conf.option_values import one_of

_OPTIMIZATION_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}


def optimization_level(request: ModelRequest) -> str:
    """Return the name of a member of ONNX Runtime's `GraphOptimizationLevel`."""
    level = one_of(request.options, "optimization", _OPTIMIZATION_LEVELS, "all")
    return _OPTIMIZATION_LEVELS[level]


def load_snippet(request: ModelRequest) -> str | None:
    model = request.model
    # NumPy cannot carry bfloat16, and each other provider has settings of its own.
    if BFLOAT16 in (model.dtype, model.input_dtype) or "providers" in request.options:
        return None
    kind, _, number = request.device.partition(":")
    provider: object = "CPUExecutionProvider"
    if kind == "cuda":
        use_tf32 = int(allows_tf32(request.dtype or model.dtype))
        provider = "CUDAExecutionProvider", {"device_id": int(number or 0), "use_tf32": use_tf32}
    names = [spec.name for spec in model.inputs]
    lines = (
        "import onnxruntime as ort",
        "",
        *["ort.preload_dlls()"] * (kind == "cuda"),
        "options = ort.SessionOptions()",
        f"options.intra_op_num_threads = {request.threads}",
        "options.graph_optimization_level = "
        f"ort.GraphOptimizationLevel.{optimization_level(request)}",
        f"session = ort.InferenceSession({model.path!r}, options, [{provider!r}])",
        "",
        "",
        "def predict(*inputs):",
        f"    return session.run(None, dict(zip({names!r}, inputs)))",
    )
    return "\n".join(lines) + "\n"
