"""The option `compile`, which is read with no framework."""

from collections.abc import Mapping

from spanbench.conf.option_values import one_of

CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")
_MODES = ("default", *CUDA_GRAPH_MODES, "max-autotune-no-cudagraphs")
_SWITCH = {"true": "default", "1": "default", "false": None, "0": None}


def compile_mode(options: Mapping[str, str]) -> str | None:
    """Return the mode that `--option compile` asks for, or None for no compilation."""
    text = one_of(options, "compile", [*_SWITCH, *_MODES], "false")
    return _SWITCH.get(text, text)
