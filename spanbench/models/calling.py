"""Calling a Python model: which argument each input goes to, and finding the arrays it returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from spanbench.errors import InputError, unknown_name

_Tensor = TypeVar("_Tensor")


def bind_inputs(
    model: Callable[..., Any], names: Sequence[str], signature_of: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """`model`, taking its inputs in the order of `names`.

    An input goes by keyword where its name is a parameter of the model, else in order.
    """
    try:
        signature = inspect.signature(signature_of or model)
    except (TypeError, ValueError):
        return model
    parameters = signature.parameters
    keywords = [
        name
        for name in names
        if name in parameters
        and parameters[name].kind
        in (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    ]
    try:
        bound = signature.bind(
            *(name for name in names if name not in keywords), **{name: name for name in keywords}
        )
    except TypeError as problem:
        raise InputError(
            f"the model takes ({', '.join(parameters)}) but its inputs are ({', '.join(names)}): "
            f"{problem}; give one --input for each, in the model's order or under its names"
        ) from None
    if list(bound.args) == list(names):
        return model
    positional = [names.index(name) for name in bound.args]
    by_keyword = {name: names.index(name) for name in bound.kwargs}

    def call(*inputs: Any) -> Any:
        return model(
            *[inputs[position] for position in positional],
            **{name: inputs[position] for name, position in by_keyword.items()},
        )

    return call


def find_tensors(output: object, tensor_type: type[_Tensor]) -> list[_Tensor]:
    """The tensors in nested tuples, lists and mappings, in order. Anything else is left out."""
    if isinstance(output, tensor_type):
        return [output]
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return [tensor for part in output for tensor in find_tensors(part, tensor_type)]
    return []


def output_names(result: object, asked: Sequence[str]) -> list[str]:
    """Of a model that answers with a dictionary, in the order in which data sets get them."""
    known = list(result) if isinstance(result, Mapping) else []
    for name in set(asked) - set(known):
        raise InputError(f"--option outputs: {unknown_name('named output', name, known)}")
    if sorted(known) == ["end_logits", "start_logits"]:
        # Exporters sort the keys, which would swap each answer's two ends.
        known = ["start_logits", "end_logits"]
    return list(asked) or known


def notes_on_outputs(names: Sequence[str]) -> list[str]:
    if len(names) < 2:
        return []
    return [f"the answer is the first of {', '.join(names)}; --option outputs chooses"]
