"""Decides what a model is to do, such as generate text, from its data set and the flags."""

from spanbench.conf.manifest import Manifest
from spanbench.conf.option_values import TEXT_OPTIONS
from spanbench.conf.registry import load_plugin
from spanbench.conf.settings import RunSettings
from spanbench.conf.tasks import Generation
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.errors import InputError
from spanbench.models.manifest_overrides import with_options
from spanbench.models.tokenizer import is_encoder_decoder


def complete_manifest(manifest: Manifest, settings: RunSettings) -> Manifest:
    """Add to the manifest what the data set needs and what `--option` changes."""
    dataset = load_plugin("dataset", settings.dataset or SYNTHETIC)
    if getattr(dataset, "needs_generation", False) and manifest.generation is None:
        manifest = manifest.model_copy(update={"generation": Generation()})
    generation = getattr(dataset, "generation_for_encoder_decoders", None)
    if generation and manifest.generation is None and is_encoder_decoder(manifest.main_source):
        manifest = manifest.model_copy(update={"generation": generation})
    for key in set(TEXT_OPTIONS) & set(settings.options) - {*getattr(dataset, "text_options", ())}:
        reader = "audio" if key == "language" else "text"
        raise InputError(f"--option {key} is for --dataset {reader}; add that, or drop the option")
    return with_options(manifest, settings.options)
