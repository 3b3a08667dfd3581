"""What this backend can do. The parent reads this module, so it imports no framework."""

from pathlib import Path

from spanbench.agents.base import Backend, load_on_use
from spanbench.agents.onnxruntime.snippet import load_snippet
from spanbench.conf.choices import Quantize
from spanbench.conf.registry import missing_modules
from spanbench.models.conversion import Converter
from spanbench.models.formats import FileFormat
from spanbench.models.quantization import Quantizer
from spanbench.tracer.operators import TraceTraits

_READER = "spanbench.agents.onnxruntime.reader"
_QUANTIZATION = "spanbench.agents.onnxruntime.quantization"


def _external_data_files(path: Path) -> list[Path]:
    if path.suffix.lower() != ".onnx" or missing_modules(["onnx"]):
        return []
    return list(load_on_use(f"{_READER}:external_data_files")(path))


BACKEND = Backend(
    load_on_use("spanbench.agents.onnxruntime.agent:OnnxRuntimeAgent"),
    formats=("onnx", "ort"),
    requires=("onnxruntime", "onnx"),
    extra="onnxruntime",
    options=("providers", "optimization"),
    default_rank=2,
    trace_traits=TraceTraits(fuses_into_products=True),
    file_formats=(
        FileFormat(
            "onnx",
            load_on_use(f"{_READER}:read_onnx"),
            requires=("onnx",),
            extra="onnxruntime",
            weight_files=_external_data_files,
        ),
        FileFormat(
            "ort",
            load_on_use("spanbench.agents.onnxruntime.ort_format:read_ort"),
            requires=("onnxruntime", "onnx"),
            extra="onnxruntime",
        ),
    ),
    converters=(
        Converter(
            "conversion to ONNX",
            sources=("definition",),
            target="onnx",
            convert=load_on_use("spanbench.agents.onnxruntime.conversion:definition_to_onnx"),
            requires=("onnx",),
            extra="onnxruntime",
            unsupported_dtypes=("bfloat16",),
        ),
    ),
    quantizes=(Quantize.INT8_DYNAMIC, Quantize.INT8_STATIC),
    quantizer=Quantizer(
        load_on_use(f"{_QUANTIZATION}:write_quantized"),
        format="onnx",
        file_name="model.onnx",
        recipe=load_on_use(f"{_QUANTIZATION}:recipe"),
        requires=("onnxruntime", "onnx"),
        extra="onnxruntime",
        notes=load_on_use(f"{_READER}:notes_on_quantized"),
    ),
    load_snippet=load_snippet,
    faster_dtypes=("tf32", "float16"),
    roof_probe=load_on_use("spanbench.agents.onnxruntime.roof_probe:OnnxRuntimeProbe"),
    why_random="An ONNX graph may have been exported in training mode, or have a Random operator.",
)
