"""Quantize an ONNX file to int8 with ONNX Runtime's own tools."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from spanbench.agents.onnxruntime.layers import copy_layers, load_graph
from spanbench.agents.onnxruntime.reader import is_quantized
from spanbench.agents.onnxruntime.sessions import quantization_tools
from spanbench.conf.choices import Quantize
from spanbench.datasets.base import Array
from spanbench.errors import InputError
from spanbench.models.artifact import Artifact
from spanbench.models.quantization import Quantization, may_saturate, nothing_quantized_error
from spanbench.store.cache import file_sha256

_PRODUCTS = ("MatMul", "Gemm")
_LARGEST_WHOLE_FILE_BYTES = 1_500_000_000
"""A larger model keeps its weights in a second file, because an ONNX file ends at 2 GB."""


def recipe() -> tuple[object, ...]:
    return file_sha256(Path(__file__)), may_saturate()


def write_quantized(artifact: Artifact, quantization: Quantization, path: Path) -> None:
    if artifact.format != "onnx":
        raise InputError(f"--quantize: {artifact.path} is optimised already; give its .onnx file")
    tools = quantization_tools()
    size_bytes = sum(Path(file).stat().st_size for file in (artifact.path, *artifact.data_files))
    is_large = size_bytes > _LARGEST_WHOLE_FILE_BYTES
    with TemporaryDirectory(dir=path.parent) as scratch:
        # This folds batch norms and constants. Symbolic shapes would need SymPy, and fail on
        # recent operators.
        tools.quant_pre_process(
            artifact.path,
            folded := Path(scratch, "folded.onnx"),
            skip_symbolic_shape=True,
            # Without this, the folded graph looks for its external weights in the wrong folder.
            save_as_external_data=is_large or bool(artifact.data_files),
            all_tensors_to_one_file=True,
        )
        shared = {
            "per_channel": True,
            "weight_type": tools.QuantType.QInt8,
            "reduce_range": may_saturate(),
            "use_external_data_format": is_large,
        }
        if quantization.mode == Quantize.INT8_DYNAMIC:
            # A dynamic int8 convolution is several times slower than a float32 one.
            wanted = "matrix product with weights"
            tools.quantize_dynamic(folded, path, op_types_to_quantize=list(_PRODUCTS), **shared)
        else:
            wanted = "convolution or matrix product with weights"
            tools.quantize_static(
                folded,
                path,
                _Reader(quantization.feeds()),
                quant_format=tools.QuantFormat.QDQ,
                activation_type=tools.QuantType.QUInt8,
                **_static_scope(load_graph(folded)),
                **shared,
            )
    model = onnx.load(path, load_external_data=False)
    if not is_quantized(model.graph):
        raise nothing_quantized_error(quantization.mode, wanted)
    copy_layers(load_graph(Path(artifact.path)), model.graph)
    path.write_bytes(model.SerializeToString())


def _static_scope(graph: onnx.GraphProto) -> dict[str, object]:
    """Choose the operators to quantize."""
    kinds = {node.op_type for node in graph.node}
    if "Conv" in kinds and "LayerNormalization" not in kinds:
        # The operators between convolutions are included, so that their tensors stay in int8.
        return {}
    # Attention, normalisation and the products' outputs lose too much in 8 bits.
    weights = {tensor.name for tensor in graph.initializer}
    return {
        "op_types_to_quantize": list(_PRODUCTS),
        "nodes_to_exclude": [
            node.name
            for node in graph.node
            if node.op_type in _PRODUCTS and node.input[1] not in weights
        ],
        "extra_options": {
            "OpTypesToExcludeOutputQuantization": list(_PRODUCTS),
            # A range is the mean of the calls' ranges, so that one outlier does not widen it.
            "CalibMovingAverage": True,
        },
    }


class _Reader:
    """Gives ONNX Runtime's calibrator the inputs of one call at a time."""

    def __init__(self, feeds: Iterator[dict[str, Array]]) -> None:
        self._feeds = feeds

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)
