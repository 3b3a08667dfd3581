"""What this backend can do. The parent reads this module, so it imports no framework."""

from pathlib import Path

from spanbench.agents.base import Backend, load_on_use
from spanbench.agents.openvino.snippet import load_snippet
from spanbench.conf.choices import Quantize
from spanbench.models.formats import FileFormat
from spanbench.models.quantization import Quantizer
from spanbench.tracer.operators import TraceTraits

_QUANTIZATION = "spanbench.agents.openvino.quantization"


def _weight_files(path: Path) -> list[Path]:
    return [path.with_suffix(".bin")] if path.suffix.lower() == ".xml" else []


BACKEND = Backend(
    load_on_use("spanbench.agents.openvino.agent:OpenVinoAgent"),
    formats=("onnx", "openvino-ir"),
    requires=("openvino", "onnx"),
    extra="openvino",
    start_up_s=2.0,
    trace_traits=TraceTraits(
        fuses_into_products=True,
        caveat="OpenVINO gives only each operator's mean time over the calls, in whole µs. Each "
        "call is divided in those proportions, so operators' totals are measured, but their start "
        "times and their changes from call to call are not.",
    ),
    file_formats=(
        FileFormat(
            "openvino-ir",
            load_on_use("spanbench.agents.openvino.reader:read_ir"),
            requires=("openvino",),
            extra="openvino",
            weight_files=_weight_files,
        ),
    ),
    quantizes=(Quantize.INT8_STATIC,),
    quantizer=Quantizer(
        load_on_use(f"{_QUANTIZATION}:write_quantized"),
        format="openvino-ir",
        file_name="model.xml",
        recipe=load_on_use(f"{_QUANTIZATION}:recipe"),
        requires=("openvino", "nncf"),
        extra="openvino",
    ),
    casts_on_load=True,
    load_snippet=load_snippet,
    faster_dtypes=("bfloat16",),
)
