"""Make seeded prompts of random words, with a chosen number of tokens."""

import numpy as np

from spanbench.conf.tasks import DEFAULT_INPUT_TOKENS
from spanbench.datasets.base import DatasetRequest
from spanbench.datasets.language.prompting import Prompt, PromptDataset, text_before
from spanbench.datasets.language.unique_words import UNIQUE_WORD_COUNT, WORDS, unique_words
from spanbench.errors import InputError

_MOST_PROMPTS = 1024
_FEWEST_PROMPTS = 8
_TOTAL_TOKENS = 500_000
"""Long prompts are fewer, so that they are all quick to make."""
_TRIES = 20
_PREFIX_SEED, _BODY_SEED = range(2)


class SyntheticPrompts(PromptDataset):
    """Each prompt is any shared prefix, then the unique words, then random words.

    Those spell the sample's index, unless a client replaces them to defeat a server's cache.
    """

    bucket_tokens = 1

    def __init__(self, request: DatasetRequest) -> None:
        super().__init__(request, "synthetic", may_cut=False)
        self._length = request.input_tokens or DEFAULT_INPUT_TOKENS
        shared = request.shared_prefix_tokens or 0
        # One word must follow the unique ones, or their last space would be a token of its own.
        own = UNIQUE_WORD_COUNT + 1 if request.served_text else 1
        if self._length < shared + own:
            beside = f" after the {shared:,} shared ones" if shared else ""
            raise InputError(
                f"a prompt of {self._length:,} tokens is too short, as it needs {own} of its own"
                f"{beside}; use --input-tokens {shared + own} or more"
            )
        self._prefix = self._filled("", shared, _PREFIX_SEED) + " " if shared else ""
        fitting = min(_MOST_PROMPTS, max(_FEWEST_PROMPTS, _TOTAL_TOKENS // self._length))
        self._count = request.count or fitting
        self._data_notes += self._notes_on_length()
        if shared and not request.served_text:
            self._data_notes.append("a model in process caches no prefix, so it computes each anew")

    def __len__(self) -> int:
        return self._count

    def prompt(self, index: int) -> Prompt:
        start = self._prefix + unique_words(index)
        text = self._filled(start, self._length, _BODY_SEED, index)
        if self._request.served_text:
            return Prompt(
                self._prefix + text[len(start) :],
                mark_at=len(self._prefix),
                own_words=unique_words(index),
            )
        return Prompt(text)

    def _filled(self, start: str, length: int, *seed: int) -> str:
        """Return `start` and then random words, cut to `length` tokens."""
        for attempt in range(_TRIES):
            drawn = np.random.default_rng([*seed, attempt]).integers(len(WORDS), size=length)
            text = start + " ".join(WORDS[number] for number in drawn.tolist())
            if self.tokenizer is None:
                return " ".join(text.split()[:length])
            text = text_before(text, self.tokenizer.encode(text, add_special_tokens=False), length)
            # A word that was cut can have other tokens than it had when it was whole.
            if self._count_tokens(text) == length:
                return text
        raise InputError(
            f"this tokenizer gives no text of exactly {length:,} tokens; choose another length"
        )

    def _count_tokens(self, text: str) -> int:
        assert self.tokenizer
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def _notes_on_length(self) -> list[str]:
        if self.tokenizer is None:
            return [
                f"prompts are {self._length:,} short words, which is about as many tokens; "
                "--tokenizer makes the length exact"
            ]
        if self._request.served_text and self._count_tokens(" ".join(WORDS)) != len(WORDS):
            return [
                "this tokenizer splits some of the words that make each request unique, "
                f"so a prompt may differ from {self._length:,} tokens by a few"
            ]
        return []
