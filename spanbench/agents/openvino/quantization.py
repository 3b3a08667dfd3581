"""Quantize a model to int8 with NNCF, and save it as IR."""

import json
from collections.abc import Iterator
from pathlib import Path

from spanbench.agents.openvino.layers import OUTLINE_KEY, read_outline
from spanbench.agents.openvino.library import ov, read_model
from spanbench.agents.openvino.reader import is_quantized
from spanbench.datasets.base import Array
from spanbench.models.artifact import Artifact
from spanbench.models.quantization import Quantization, may_saturate, nothing_quantized_error
from spanbench.store.cache import file_sha256


def recipe() -> tuple[object, ...]:
    return file_sha256(Path(__file__)), may_saturate()


def write_quantized(artifact: Artifact, quantization: Quantization, path: Path) -> None:
    # This must come after `library`, which turns its telemetry off.
    import nncf

    model = read_model(artifact.path)
    kinds = {node.get_type_name() for node in model.get_ops()}
    if not any("Convolution" in kind or kind == "MatMul" for kind in kinds):
        raise nothing_quantized_error(quantization.mode, "convolution or matrix product")
    # Layer norms mark a transformer, whose outliers NNCF first moves into the weights.
    is_transformer = "MVN" in kinds or {"Softmax", "ReduceMean", "Sqrt"} <= kinds
    fix = nncf.OverflowFix.ENABLE if may_saturate() else nncf.OverflowFix.DISABLE
    quantized = nncf.quantize(
        model,
        nncf.Dataset(_Calls(quantization)),
        subset_size=quantization.call_count,
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        preset=nncf.QuantizationPreset.MIXED,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
    )
    if not is_quantized(quantized):
        raise nothing_quantized_error(quantization.mode, "operator that NNCF knows how")
    quantized.set_rt_info(json.dumps(read_outline(artifact)), OUTLINE_KEY)
    ov.save_model(quantized, path, compress_to_fp16=False)


class _Calls:
    """The inputs of each calibration call. NNCF reads them several times."""

    def __init__(self, quantization: Quantization) -> None:
        self._quantization = quantization

    def __len__(self) -> int:
        return self._quantization.call_count

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return self._quantization.feeds()
