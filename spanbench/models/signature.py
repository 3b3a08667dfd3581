"""Reconciling what a model takes, what the user says it takes, and what the data set gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from spanbench.conf.inputs import (
    ANY_SHAPE,
    FLOAT_DTYPES,
    INTEGER_LIMITS,
    Axis,
    InputSpec,
    format_shape,
)
from spanbench.datasets.base import Array
from spanbench.errors import InputError, unknown_name
from spanbench.models.artifact import Artifact

Inputs = tuple[InputSpec, ...]


@dataclass(frozen=True)
class BatchedInput:
    """An input as a model file declares it, batch axis included."""

    name: str
    shape: tuple[Axis, ...] | None
    dtype: str


def with_signature(unread: Artifact, found: Sequence[BatchedInput], dtype: str | None) -> Artifact:
    """The artefact with one sample's inputs, and the batch size if the file fixes it."""
    path = unread.path
    if not found:
        raise InputError(f"{path} takes no inputs, so there is nothing to feed it")
    for each in found:
        if each.shape == ():
            raise InputError(
                f"{path}: input '{each.name}' is a scalar; every input needs a first, batch axis, "
                "so export it with one or make it a constant"
            )
        if each.dtype not in FLOAT_DTYPES and each.dtype not in INTEGER_LIMITS:
            raise InputError(
                f"{path}: input '{each.name}' has type {each.dtype}, which cannot be fed; "
                "export it with float32 or integer inputs"
            )
    fixed = {each.shape[0] for each in found if each.shape and isinstance(each.shape[0], int)}
    if len(fixed) > 1:
        raise InputError(
            f"{path}: the inputs' first axes differ ({' and '.join(map(str, sorted(fixed)))}), "
            "but it must be the batch axis of each; export it that way"
        )
    inputs = tuple(
        InputSpec(each.name, each.shape[1:] if each.shape else ANY_SHAPE, each.dtype)
        for each in found
    )
    artifact = replace(unread, inputs=inputs, batch_size=fixed.pop() if fixed else None)
    return replace(artifact, dtype=dtype or artifact.input_dtype)


def apply_given_inputs(declared: Inputs, given: Inputs) -> Inputs:
    """The model's inputs, with the lengths and bounds that the user gave filled in."""
    if len({spec.name for spec in given}) < len(given):
        raise InputError("two inputs have the same name; give each its own")
    if not declared or not given:
        return declared or given
    names = [spec.name for spec in declared]
    chosen = {spec.name: spec for spec in given}
    if unknown := [name for name in chosen if name not in names]:
        if len(given) != len(declared) or len(unknown) != len(given):
            raise InputError(unknown_name("input", unknown[0], names))
        chosen = dict(zip(names, given, strict=True))
    lengths: dict[Any, Axis] = {}
    for spec in declared:
        if (choice := chosen.get(spec.name)) is None:
            continue
        if choice.dtype != spec.dtype or not _fits(choice.shape, spec.shape):
            raise InputError(
                f"the model takes {spec}, not {choice}; correct the input, "
                "which describes one sample with no batch axis"
            )
        if spec.high and (choice.high or 0) > spec.high:
            raise InputError(
                f"input '{spec.name}' takes integers below {spec.high}; lower its HIGH"
            )
        if spec.shape != ANY_SHAPE:
            lengths |= zip(spec.shape, choice.shape, strict=True)
    return tuple(
        replace(chosen[spec.name], name=spec.name, high=chosen[spec.name].high or spec.high)
        if spec.name in chosen
        else with_lengths(spec, lengths)
        for spec in declared
    )


def with_lengths(spec: InputSpec, lengths: Mapping[Any, Axis]) -> InputSpec:
    return replace(spec, shape=tuple(lengths.get(axis, axis) for axis in spec.shape))


def as_sampled(inputs: Inputs, samples: Sequence[Sequence[Array]]) -> Inputs:
    """The inputs with no axis left open: each is the length or range that the samples have."""
    settled = []
    for number, spec in enumerate(inputs):
        by_axis = zip(*(sample[number].shape for sample in samples), strict=True)
        ranges = [(min(lengths), max(lengths)) for lengths in by_axis]
        settled.append(replace(spec, shape=tuple(r if r[0] < r[1] else r[0] for r in ranges)))
    return tuple(settled)


def check_sample(inputs: Inputs, sample: Sequence[Array], dataset: str) -> None:
    """Refuse a sample that the model cannot take. A wider or narrower number type is converted."""
    if len(sample) != len(inputs):
        raise InputError(
            f"the model takes {len(inputs)} inputs, but {dataset} gives {len(sample)}; "
            "choose another --dataset"
        )
    for spec, array in zip(inputs, sample, strict=True):
        if not _fits(array.shape, spec.shape) or array.dtype.kind != np.dtype(spec.dtype).kind:
            raise InputError(
                f"the model takes {spec}, but {dataset} gives "
                f"{format_shape(array.shape)}:{array.dtype}; choose another --dataset"
            )


def inputs_like(sample: Sequence[Array]) -> Inputs:
    """For a model with no signature: whatever the data set gives, in order and of any length."""
    return tuple(
        InputSpec(
            f"input_{number}",
            tuple(f"input_{number}[{axis + 1}]" for axis in range(array.ndim)),
            array.dtype.name,
        )
        for number, array in enumerate(sample)
    )


def _fits(shape: tuple[Axis, ...], wanted: tuple[Axis, ...]) -> bool:
    return wanted == ANY_SHAPE or (
        len(shape) == len(wanted)
        and all(
            not isinstance(axis, int) or axis == given
            for given, axis in zip(shape, wanted, strict=True)
        )
    )
