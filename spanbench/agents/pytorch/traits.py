"""What this backend can do. The parent reads this module, so it imports no framework."""

from spanbench.agents.base import Backend, load_on_use
from spanbench.agents.pytorch.snippet import load_snippet
from spanbench.models.conversion import Converter
from spanbench.models.formats import FileFormat
from spanbench.tracer.operators import TraceTraits

MODULE_FORMATS = ("factory", "huggingface", "torch-pickle", "unet3d")
"""The formats, apart from `definition`, that load as a module which can be exported."""

_READERS = "spanbench.agents.pytorch.readers"
_FILE_FORMATS = (
    FileFormat(
        "pt2",
        load_on_use(f"{_READERS}.torch_files:read_exported"),
        requires=("torch",),
        extra="torch",
        runs_code="a torch.export file holds pickles",
    ),
    FileFormat(
        "torchscript",
        load_on_use(f"{_READERS}.torch_files:read_module"),
        requires=("torch",),
        extra="torch",
        runs_code="TorchScript runs code as it loads",
    ),
    FileFormat(
        "torch-pickle",
        load_on_use(f"{_READERS}.torch_files:read_module"),
        requires=("torch",),
        extra="torch",
        runs_code="it is a pickle",
        may_hold_only_weights=True,
    ),
    FileFormat(
        "huggingface",
        load_on_use(f"{_READERS}.huggingface:read_folder"),
        requires=("transformers", "torch"),
        extra="huggingface",
    ),
    FileFormat(
        "unet3d",
        load_on_use(f"{_READERS}.unet3d:read_weights"),
        requires=("torch",),
        extra="torch",
        is_definition=True,
    ),
)

BACKEND = Backend(
    load_on_use("spanbench.agents.pytorch.agent:PyTorchAgent"),
    formats=("definition", "factory", *(each.name for each in _FILE_FORMATS)),
    requires=("torch",),
    extra="torch",
    options=("compile", "channels_last", "kernel_source"),
    generates=True,
    default_rank=1,
    gives_gradients=True,
    trace_traits=TraceTraits(
        overhead_advice="Try --option compile=true, larger batches, or --backend onnxruntime."
    ),
    file_formats=_FILE_FORMATS,
    converters=(
        Converter(
            "export to ONNX",
            sources=MODULE_FORMATS,
            target="onnx",
            convert=load_on_use("spanbench.agents.pytorch.onnx_export:export_to_onnx"),
            requires=("torch", "onnx", "onnxscript"),
            extra="torch",
            unsupported_dtypes=("bfloat16",),
        ),
    ),
    seed=lambda torch, seed: torch.manual_seed(seed),
    model_class="torch.nn.Module",
    watch=load_on_use("spanbench.agents.pytorch.live:LivePyTorch"),
    selftest_model="spanbench.agents.pytorch.planted_gpt2:planted",
    training_fault=load_on_use("spanbench.agents.pytorch.module:training_fault"),
    load_snippet=load_snippet,
    faster_dtypes=("tf32", "float16", "bfloat16"),
    faster_options=({"channels_last": "true"}, {"compile": "true"}),
    image_options=("channels_last",),
    roof_probe=load_on_use("spanbench.agents.pytorch.roof_probe:PyTorchProbe"),
    why_random=(
        "A PyTorch module that a function wraps stays in training mode: call its .eval(), or "
        "return the module itself. F.dropout needs training=False."
    ),
)
