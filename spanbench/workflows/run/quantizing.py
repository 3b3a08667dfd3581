"""Checks the settings of quantization, and keeps quantized and plain runs on equal terms."""

from collections.abc import Sequence
from contextlib import suppress

from spanbench.agents.choice import choose_backend
from spanbench.conf.choices import Dtype, Quantize
from spanbench.conf.registry import load_plugin
from spanbench.conf.settings import DEFAULT_CALIBRATION_COUNT, RunSettings
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.errors import InputError
from spanbench.models.reference import declared_settings, resolve_reference


def with_quantization(settings: RunSettings) -> RunSettings:
    """Refuse what cannot go with quantization, and fill in what it implies."""
    if folder := settings.calibration_dir:
        name = settings.dataset or SYNTHETIC
        if name == SYNTHETIC or not getattr(load_plugin("dataset", name), "needs_data_dir", True):
            raise InputError(
                f"--calibration-dir has the format of --data-dir, and {name} reads no files; "
                "give --data-dir too, or drop the flag"
            )
        if not folder.exists():
            raise InputError(f"--calibration-dir: {folder} does not exist")
    if settings.quantize is Quantize.NONE:
        return settings
    flag = f"--quantize {settings.quantize}"
    if settings.dtype not in (None, Dtype.FLOAT32):
        raise InputError(f"{flag} starts from float32; drop --dtype {settings.dtype}")
    if settings.device not in ("auto", "cpu"):
        raise InputError(f"{flag} makes a model for the CPU; drop --device {settings.device}")
    settings = settings.refined("default", device="cpu")
    if settings.quantize is Quantize.INT8_STATIC and not settings.calibration_count:
        return settings.resolved("default", calibration_count=DEFAULT_CALIBRATION_COUNT)
    return settings


def on_shared_terms(asked: Sequence[RunSettings]) -> list[RunSettings]:
    """Give runs that will be compared the same held-out items.

    If they vary `quantize` and name no backend, they also get one backend for each model, so that
    quantization is all that differs.
    """
    declared = {each.model: declared_settings(each.model) for each in asked}
    whole = [each.filled("manifest", **declared[each.model]) for each in asked]
    counts = (
        each.calibration_count or DEFAULT_CALIBRATION_COUNT
        for each in whole
        if not each.calibration_dir
        if each.calibration_count or each.quantize is Quantize.INT8_STATIC
    )
    count = next(counts, None)
    modes = {each.quantize for each in asked} - {Quantize.NONE}
    shared = []
    for settings, full in zip(asked, whole, strict=True):
        values: dict[str, object] = {}
        if count and not full.calibration_count:
            values["calibration_count"] = count
        if modes and not full.backend:
            # Planning reports a model that no backend can quantize.
            with suppress(InputError):
                manifest = resolve_reference(settings.model)
                values["backend"] = choose_backend(manifest, None, min(modes))[0]
        shared.append(settings.resolved("flag", **values))
    return shared
