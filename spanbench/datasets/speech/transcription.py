"""Prompt a speech model, and turn its outputs into text."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from spanbench.conf.inputs import format_shape
from spanbench.conf.text_files import read_json
from spanbench.datasets.base import Array, DatasetRequest
from spanbench.datasets.language.text import CTC_VOCABULARY_FILE, generated_tokens, load_tokenizer
from spanbench.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_MULTILINGUAL_WHISPER_TOKENS = 51_865
"""A Whisper model with a smaller vocabulary knows only English, and takes no language token."""
_WORD_BREAKS = str.maketrans("|▁", "  ")


class Transcription:
    """Reads the answers of a model that generates tokens, or of a CTC model.

    The model's files are opened on first use, because scoring a log needs none of them.
    """

    def __init__(self, request: DatasetRequest, language: str) -> None:
        self._request, self._language = request, language

    @cached_property
    def prompt(self) -> Array:
        """The decoder's first tokens. They ask Whisper for a transcript with no timestamps."""
        if "decoder_start_token_id" not in self._config:
            raise InputError(
                "generating from speech needs an encoder-decoder's config.json; give the model as "
                "hf:ORG/NAME or as its folder"
            )
        names = []
        if self._config.get("model_type") == "whisper":
            names = ["notimestamps"]
            if self._config["vocab_size"] >= _MULTILINGUAL_WHISPER_TOKENS:
                names = [self._language, "transcribe", *names]
        ids = [self._tokenizer.token_to_id(f"<|{name}|>") for name in names]
        if None in ids:
            raise InputError(
                f"the model's tokenizer has no token <|{names[ids.index(None)]}|>; give --option "
                "language a code that Whisper knows, such as de"
            )
        return np.array([self._config["decoder_start_token_id"], *ids], np.int64)

    def texts(self, outputs: Sequence[Array]) -> list[str]:
        first = outputs[0]
        if self._request.generation:
            rows = generated_tokens(first, outputs[1])
            return [self._tokenizer.decode(row.tolist()) for row in rows]
        if first.ndim != 3 or first.shape[2] <= self._last_symbol:
            raise InputError(
                f"the model's first output is {format_shape(first.shape[1:])} for a clip, which is "
                "not a score for each frame and symbol; choose a speech recogniser"
            )
        return [self._ctc_text(scores) for scores in first]

    def _ctc_text(self, scores: Array) -> str:
        """Return the best symbol of each frame, with repeats merged and then blanks removed."""
        if np.isnan(scores).any():
            # The best of NaN scores would be the first symbol. With no text, every word is wrong.
            return ""
        best = scores.argmax(axis=1)
        merged = best[np.diff(best, prepend=-1) != 0]
        return "".join(self._ctc_symbols.get(symbol, "") for symbol in merged.tolist())

    @cached_property
    def _last_symbol(self) -> int:
        return max(self._ctc_symbols)

    @cached_property
    def _ctc_symbols(self) -> dict[int, str]:
        """The text of each symbol. The blank and markers such as `<unk>` have none."""
        config = self._request.config_file
        if not (config and (path := Path(config).with_name(CTC_VOCABULARY_FILE)).is_file()):
            raise InputError(
                "reading the model's scores as text needs its config.json and "
                f"{CTC_VOCABULARY_FILE}; put them beside the model, or give hf:ORG/NAME"
            )
        ids = read_json(path)
        if not all(isinstance(number, int) for number in ids.values()):
            raise InputError(f"{path} has a vocabulary for each language, which is not supported")
        return {
            number: symbol.translate(_WORD_BREAKS)
            for symbol, number in ids.items()
            if number != self._config.get("pad_token_id")
            if symbol[:1] + symbol[-1:] not in ("<>", "[]")
        }

    @cached_property
    def _config(self) -> dict[str, Any]:
        return read_json(Path(path)) if (path := self._request.config_file) else {}

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        return load_tokenizer(self._request.tokenizer, "speech recognition")
