"""Builds `config` in `result.json`: each setting's effective value, and where it came from."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from spanbench.agents.served.exchange import REMOTE_DEVICE
from spanbench.conf.choices import Quantize
from spanbench.conf.settings import SETTINGS, RunSettings
from spanbench.harness.protocol.preparation import Prepared
from spanbench.harness.rules.load_settings import LoadGenSettings
from spanbench.store.result import Setting
from spanbench.workflows.run.plan import Plan


def describe_config(
    plan: Plan, prepared: Prepared | None, loadgen: LoadGenSettings
) -> dict[str, Setting]:
    """Describe a run as far as it is known. `prepared` is None until the model has been opened."""
    settings = _as_prepared(plan.settings, prepared) if prepared else plan.settings
    config = {
        name: Setting(value=_as_json(value), source=settings.source_of(name))
        for name, value in settings.items()
    }
    config["working_directory"] = Setting(value=str(Path.cwd()), source="default")
    config["sample_seed"] = Setting(value=plan.sample_seed, source="rules")
    config |= _from("manifest", _manifest_facts(plan))
    if prepared:
        config |= _from("model", _model_facts(prepared))
    if settings.is_given("tokenizer"):
        config["tokenizer"].source = "flag"
    return config | _loadgen_config(settings, loadgen)


def _as_prepared(settings: RunSettings, prepared: Prepared) -> RunSettings:
    """Add the values that could not be known before the model and the data were opened."""
    system = prepared.system
    layout = system.serving.layout
    constants = {spec.name: spec.constant for spec in layout.inputs if spec.constant is not None}
    # The data set does not know of an `--input` that describes a constant, but a replay needs it.
    inputs, given = system.data.inputs, {spec.name for spec in settings.inputs}
    if given & constants.keys():
        inputs = (*settings.inputs, *(spec for spec in inputs if spec.name not in given))
    if settings.quantize is not Quantize.NONE:
        # A `--dtype float32` was only the starting point, and int8 is no value for that flag.
        settings = settings.resolved("model", dtype=prepared.dtype)
    settings = (
        settings.refined("default", device=system.model.device)
        .refined("model", backend=system.backend, dtype=prepared.dtype, inputs=inputs)
        .refined("model", constants=constants, unbatched=layout.is_unbatched)
        .resolved("default", count=prepared.item_count)
    )
    if (batch_size := system.serving.max_batch_size) != settings.max_batch_size:
        settings = settings.resolved("model", max_batch_size=batch_size)
    return settings


def _manifest_facts(plan: Plan) -> dict[str, Any]:
    manifest = plan.manifest
    return {
        "model_name": manifest.name,
        "conf_name": manifest.name_in_rules,
        "benchmark": manifest.benchmark and manifest.benchmark.name,
        "source": {key: part for key, part in asdict(plan.source).items() if part},
        "recipe": manifest.preprocess.recipe,
        "label_offset": manifest.label_offset,
        **manifest.model_dump(
            mode="json", include={"generation", "detection", "text"}, exclude_none=True
        ),
    }


def _model_facts(prepared: Prepared) -> dict[str, Any]:
    system = prepared.system
    facts: dict[str, Any] = {
        "fixed_batch_size": system.model.model.batch_size,
        "padded_batch_sizes": list(system.serving.padded_sizes),
        "pads_lengths": bool(system.serving.pad_values),
        "drawn_from": prepared.sample_count if system.drawn else None,
        "copy_inputs": system.serving.copy_inputs,
    }
    if (generation := system.model.model.generation) and not generation.min_new_tokens:
        facts["generation"] = asdict(generation) | {"min_new_tokens": prepared.min_new_tokens}
    if system.model.device == REMOTE_DEVICE:
        facts["model_name"] = system.model.model.entry
    if prepared.held_out_items:
        facts["held_out_items"] = list(prepared.held_out_items)
    if prepared.calibration_fingerprint:
        facts["calibration_fingerprint"] = prepared.calibration_fingerprint
    if system.data.tokenizer:
        facts["tokenizer"] = system.data.tokenizer
    return facts


def _loadgen_config(settings: RunSettings, loadgen: LoadGenSettings) -> dict[str, Setting]:
    """Describe LoadGen's settings. One that has a flag is also given under the flag's name."""
    config = {}
    for name, field in settings.loadgen_fields().items():
        if (value := loadgen.values[field]) is not None:
            scale = SETTINGS[name].loadgen_scale
            in_flag_units = value / scale if scale else value
            config[name] = Setting(value=in_flag_units, source=loadgen.sources[field])
    for field, value in loadgen.values.items():
        config[f"loadgen.{field}"] = Setting(value=value, source=loadgen.sources[field])
    return config


def _from(source: str, values: dict[str, Any]) -> dict[str, Setting]:
    return {name: Setting(value=value, source=source) for name, value in values.items()}


def _as_json(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value.absolute())
    if isinstance(value, tuple):
        return [str(item) for item in value]
    # A `Choice` is a subclass of str, and is stored as a plain one.
    return str(value) if isinstance(value, str) else value
