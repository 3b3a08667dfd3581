"""The lines that load a model in the user's own program, as the agent loads it."""

from collections.abc import Iterator
from pathlib import Path

from spanbench.agents.base import ModelRequest
from spanbench.agents.pytorch.options import compile_mode
from spanbench.conf.choices import Dtype, storage_dtype
from spanbench.conf.inputs import BFLOAT16
from spanbench.conf.option_values import switch
from spanbench.datasets.vision.image_recipes import timm_settings
from spanbench.models.artifact import Artifact
from spanbench.models.factory import SEED
from spanbench.models.formats import CONFIG_FILE, read_config
from spanbench.models.user_imports import script_roots

_OUTPUTS = """\
def arrays(output):
    if isinstance(output, torch.Tensor):
        return [(output.float() if output.dtype is torch.bfloat16 else output).numpy(force=True)]
    if not isinstance(output, (list, tuple)):
        output = (output if hasattr(output, 'values') else getattr(output, '__dict__', {})).values()
    return [array for part in output for array in arrays(part)]
"""


def load_snippet(request: ModelRequest) -> str | None:
    model = request.model
    if model.generation or model.input_dtype == BFLOAT16 or not (loading := _loading(model)):
        return None
    lines = (*loading, *_setting_up(request), "", "", _OUTPUTS, "", *_predicting(request))
    return "\n".join(lines) + "\n"


def _loading(model: Artifact) -> list[str] | None:
    """Return the lines that make `model`, or None if only spanbench's own code can build it."""
    path, start = model.path, ["import inspect", "", "import torch", ""]
    if model.format == "torchscript":
        return [*start[2:], f"model = torch.jit.load({path!r}, map_location='cpu')"]
    if model.format == "torch-pickle":
        return [*start, f"model = torch.load({path!r}, map_location='cpu', weights_only=False)"]
    if model.format == "pt2":
        return ["import torch.export.passes", "", f"program = torch.export.load({path!r})"]
    if model.format == "huggingface" and (name := _transformers_class(Path(path))):
        return [
            "import torch",
            "import transformers",
            "",
            f"model = transformers.{name}.from_pretrained({path!r})",
            "model.config.use_cache = False",
        ]
    if model.format == "factory" and (roots := script_roots(Path(path))):
        return [
            *("import inspect", "import random", "import runpy", "import sys", ""),
            *("import numpy", "import torch", ""),
            f"sys.path += {list(map(str, roots))!r}",
            f"make = runpy.run_path({path!r})[{model.entry!r}]",
            "for seed in (random.seed, numpy.random.seed, torch.manual_seed):",
            f"    seed({SEED})",
            "model = make()",
        ]
    return None


def _transformers_class(folder: Path) -> str | None:
    """Return the class that loads the folder, unless spanbench builds the model from parts."""
    fields = read_config(folder / CONFIG_FILE)
    name = str(next(iter(fields.get("architectures") or ()), "AutoModel"))
    is_assembled = (
        timm_settings(fields)
        or fields.get("model_type") == "detr"
        or (folder / "modules.json").is_file()
    )
    return name if name.isidentifier() and not (is_assembled or "auto_map" in fields) else None


def _setting_up(request: ModelRequest) -> Iterator[str]:
    device = "cpu" if request.device == "auto" else request.device
    is_tf32 = request.dtype == Dtype.TF32
    yield f"device = torch.device({device!r})"
    yield f"torch.set_num_threads({request.threads})"
    if device != "cpu":
        yield f"torch.backends.cudnn.allow_tf32 = {is_tf32}"
        yield "torch.backends.cudnn.benchmark = True"
    yield f"torch.set_float32_matmul_precision({'high' if is_tf32 else 'highest'!r})"
    asked, changes = storage_dtype(request.dtype), "device"
    if request.model.format == "pt2":
        yield "model = torch.export.passes.move_to_device_pass(program, device).module()"
    else:
        changes += ", dtype" if asked else ""
        changes += ", memory_format=torch.channels_last" * switch(request.options, "channels_last")
        yield f"dtype = torch.{asked}" if asked else "dtype = None"
        yield "if isinstance(model, torch.nn.Module):"
        yield f"    model = model.eval().to({changes})"
        if not asked:
            yield "    floats = (p.dtype for p in model.parameters() if p.is_floating_point())"
            yield "    dtype = next(floats, None)"
    if request.model.format == "torchscript":
        yield "parameters = [each.name for each in model.forward.schema.arguments]"
    elif request.model.format in ("factory", "torch-pickle"):
        yield "plain = getattr(model, '_orig_mod', model)"
        yield "parameters = inspect.signature(getattr(plain, 'forward', plain)).parameters"
    if mode := compile_mode(request.options):
        yield f"model = torch.compile(model, mode={mode!r}, dynamic=False)"


def _predicting(request: ModelRequest) -> Iterator[str]:
    model_format, names = request.model.format, [spec.name for spec in request.model.inputs]
    yield "@torch.inference_mode()"
    yield "def predict(*inputs):"
    yield "    tensors = [torch.from_numpy(array).to(device) for array in inputs]"
    if model_format != "pt2":
        yield "    tensors = [t.to(dtype) if t.is_floating_point() else t for t in tensors]"
    if switch(request.options, "channels_last"):
        yield "    layout = {'memory_format': torch.channels_last}"
        yield "    tensors = [t.contiguous(**layout) if t.ndim == 4 else t for t in tensors]"
    yield f"    named = dict(zip({names!r}, tensors))"
    if model_format == "pt2":
        yield "    leaves = [named.get(leaf, leaf) for leaf in program.graph_signature.user_inputs]"
        yield "    unnamed, named = program.call_spec.in_spec.unflatten(leaves)"
    elif model_format != "huggingface":
        yield "    unnamed = [named.pop(name) for name in list(named) if name not in parameters]"
    arguments = "**named" if model_format == "huggingface" else "*unnamed, **named"
    yield f"    return arrays(model({arguments}))"
