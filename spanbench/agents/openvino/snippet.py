"""The lines that load a model in the user's own program, as the agent loads it."""

from spanbench.agents.base import ModelRequest
from spanbench.agents.openvino.properties import TELEMETRY_SWITCH, compile_properties

_BEFORE_THREADS = (
    "# OpenVINO can hang if two threads are the first to ask for a NumPy type.",
    "ov.Type.f32.to_dtype()",
)


def load_snippet(request: ModelRequest) -> str:
    properties = (f"    {key!r}: {value!r}," for key, value in compile_properties(request).items())
    names = [spec.name for spec in request.model.inputs]
    # A compiled model's own request serves only one thread.
    runner = "model" if request.workers == 1 else "model.create_infer_request().infer"
    lines = (
        "import os",
        "",
        f"os.environ[{TELEMETRY_SWITCH!r}] = '1'",
        "import openvino as ov",
        "",
        "properties = {",
        *properties,
        "}",
        f"model = ov.Core().compile_model({request.model.path!r}, 'CPU', properties)",
        *(_BEFORE_THREADS if request.workers > 1 else ()),
        "",
        "",
        "def predict(*inputs):",
        f"    return list({runner}(dict(zip({names!r}, inputs))).to_tuple())",
    )
    return "\n".join(lines) + "\n"
