"""Reads the values of `--option`, and names the options that every backend takes."""

from collections.abc import Iterable, Mapping

from spanbench.errors import InputError, unknown_name

DECODING_OPTIONS = ("max_input_tokens", "min_new_tokens", "max_new_tokens", "num_beams")
GENERATION_OPTIONS = (*DECODING_OPTIONS, "chat_template")
PROMPT_COLUMN_OPTIONS = ("text_column", "label_column")
TEXT_COLUMN_OPTIONS = ("text_column", "text_pair_column", "label_column")
TEXT_TABLE_OPTIONS = (*TEXT_COLUMN_OPTIONS, "label_names", "threshold", "max_length")
TEXT_OPTIONS = (*TEXT_TABLE_OPTIONS, "language")
MODEL_OPTIONS = ("weights", "use_inv_map", "padding", *TEXT_OPTIONS, *GENERATION_OPTIONS)
"""The keys that change a model's manifest, whatever the backend."""
_SWITCH = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}


def switch(options: Mapping[str, str], key: str) -> bool:
    text = options.get(key, "false").lower()
    if text not in _SWITCH:
        raise InputError(f"--option {key} takes true or false, not '{options[key]}'")
    return _SWITCH[text]


def one_of(options: Mapping[str, str], key: str, choices: Iterable[str], default: str) -> str:
    text = options.get(key, default).lower()
    if text not in (choices := list(choices)):
        raise InputError(f"--option {key}: {unknown_name('value', text, choices)}")
    return text


def listed(options: Mapping[str, str], key: str) -> list[str]:
    """Return the items of a comma-separated value."""
    return [part.strip() for part in options.get(key, "").split(",") if part.strip()]
