"""Apply the `--option` keys that change a model's manifest and not its backend."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from spanbench.conf.manifest import ANY_BACKEND, Manifest
from spanbench.conf.option_values import (
    DECODING_OPTIONS,
    GENERATION_OPTIONS,
    TEXT_COLUMN_OPTIONS,
    TEXT_OPTIONS,
    listed,
    switch,
)
from spanbench.conf.paths import user_path
from spanbench.conf.source import Source
from spanbench.conf.tasks import Detection, TextOptions
from spanbench.errors import InputError
from spanbench.models.formats import file_format, file_formats


def with_options(manifest: Manifest, options: Mapping[str, str]) -> Manifest:
    if "weights" in options:
        source = _source_with(user_path(options["weights"]).absolute(), manifest)
        manifest = manifest.model_copy(update={"sources": {ANY_BACKEND: source}})
    if "use_inv_map" in options:
        chosen = switch(options, "use_inv_map")
        detection = replace(manifest.detection or Detection(), use_inv_map=chosen)
        manifest = manifest.model_copy(update={"detection": detection})
    if "padding" in options:
        preprocess = manifest.preprocess.model_copy(update={"padding": switch(options, "padding")})
        manifest = manifest.model_copy(update={"preprocess": preprocess})
    if options.keys() & set(TEXT_OPTIONS):
        text_options = _text_with(manifest.text or TextOptions(), options)
        manifest = manifest.model_copy(update={"text": text_options})
    return manifest


def with_generation_options(
    manifest: Manifest, options: Mapping[str, str], output_tokens: int | None
) -> Manifest:
    given = [f"--option {key}" for key in GENERATION_OPTIONS if key in options]
    if not (given or output_tokens):
        return manifest
    if manifest.generation is None:
        raise InputError(f"{[*given, '--output-tokens'][0]} is for a model that generates text")
    values: dict[str, Any] = {}
    for key in filter(options.__contains__, DECODING_OPTIONS):
        if not ((text := options[key]).isascii() and text.isdigit() and len(text) < 10):
            raise InputError(f"--option {key} takes a whole number, not '{text}'")
        values[key] = int(text)
    if "chat_template" in options:
        values["chat_template"] = switch(options, "chat_template")
    for key in ("min_new_tokens", "max_new_tokens") if output_tokens else ():
        if values.setdefault(key, output_tokens) != output_tokens:
            raise InputError(f"--output-tokens sets {key} too; drop --option {key}")
    try:
        generation = replace(manifest.generation, **values)
    except ValueError as problem:
        raise InputError(f"--option: {problem}") from None
    return manifest.model_copy(update={"generation": generation})


def _text_with(text: TextOptions, options: Mapping[str, str]) -> TextOptions:
    values: dict[str, Any] = {key: options[key] for key in TEXT_COLUMN_OPTIONS if key in options}
    if "language" in options:
        values["language"] = options["language"]
    if "label_names" in options:
        values["label_names"] = tuple(listed(options, "label_names"))
    for key, kind, wanted in (("threshold", float, "number"), ("max_length", int, "whole number")):
        if key in options:
            try:
                values[key] = kind(options[key])
            except ValueError:
                raise InputError(f"--option {key} takes a {wanted}, not '{options[key]}'") from None
    try:
        return replace(text, **values)
    except ValueError as problem:
        raise InputError(f"--option: {problem}") from None


def _source_with(path: Path, manifest: Manifest) -> Source:
    """Return the source for `--option weights`.

    Bare weights are loaded into the manifest's network. A complete model replaces that network.
    """
    if not path.exists():
        raise InputError(f"--option weights: {path} does not exist")
    own = manifest.sources.get(ANY_BACKEND)
    if own and own.definition and path.is_file():
        known = file_formats().get(file_format(path))
        if known is None or known.may_hold_only_weights:
            return Source(definition=own.definition, file=str(path))
    return Source(file=str(path))
