"""The properties with which a model is compiled. The agent and the printed lines share them."""

from spanbench.agents.base import ModelRequest
from spanbench.conf.choices import Dtype

PRECISIONS: dict[str, str] = {Dtype.FLOAT32: "f32", Dtype.BFLOAT16: "bf16", Dtype.FLOAT16: "f16"}
TELEMETRY_SWITCH = "OPENVINO_TELEMETRY_OPTOUT"


def compile_properties(request: ModelRequest) -> dict[str, object]:
    precision = PRECISIONS[request.dtype or Dtype.FLOAT32]
    return {
        # Left to itself, OpenVINO lowers the precision wherever the CPU allows that, and
        # quantizes some activations and caches.
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        "NUM_STREAMS": str(request.workers),
        "INFERENCE_NUM_THREADS": request.threads * request.workers,
        # It would also leave out hyper-threads and pin its threads, which no other backend does.
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
