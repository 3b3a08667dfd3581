"""Decides what `--vary length` changes: the inputs of a model, or the length of its prompts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from spanbench.conf.inputs import InputSpec, with_lengths
from spanbench.conf.sweep import SweepRequest
from spanbench.conf.vary import INPUT, LENGTH, NO_INPUT_FOR_LENGTH
from spanbench.errors import InputError
from spanbench.models.definitions import DEFINITIONS
from spanbench.models.reference import resolve_reference
from spanbench.models.tokenizer import is_language_model
from spanbench.models.urls import TEXT_API, url_format


def with_declared_inputs(request: SweepRequest) -> SweepRequest:
    """Add the inputs that the model declares, so that `length` can be varied without --input."""
    varies_inputs = any(key == LENGTH or key.startswith(INPUT) for key in request.axes)
    if not varies_inputs or request.given.get("inputs") or "model" in request.axes:
        return request
    manifest = resolve_reference(request.given["model"])
    inputs: Sequence[InputSpec] = manifest.inputs
    for source in manifest.sources.values():
        if not inputs and source.definition:
            definition = DEFINITIONS[source.definition]
            inputs = [with_lengths(spec, definition.default_lengths) for spec in definition.inputs]
    return replace(request, given=request.given | {"inputs": [str(spec) for spec in inputs]})


def check_length(models: Sequence[str], keys: Collection[str], given: Mapping[str, Any]) -> None:
    """With no inputs, `length` sets `input_tokens`. Refuse that where it cannot be meant."""
    if LENGTH not in keys or given.get("inputs"):
        return
    if "input_tokens" in keys or given.get("input_tokens"):
        raise InputError("--vary: length and input_tokens both set the prompts' length; keep one")
    if not all(map(_takes_prompts, models)):
        raise InputError(f"--vary {LENGTH}: {NO_INPUT_FOR_LENGTH}")


def _takes_prompts(model: str) -> bool:
    manifest = resolve_reference(model)
    source = manifest.main_source
    if source.url:
        return url_format(source.url) == TEXT_API
    return manifest.generation is not None or is_language_model(source)
