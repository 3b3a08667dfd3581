"""Turn prompts into samples: token ids for a model in process, and text for a served one."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from spanbench.conf.registry import load_plugin, require
from spanbench.conf.tasks import Generation
from spanbench.datasets.base import Array, DatasetRequest
from spanbench.datasets.language.chat_template import ChatTemplate, Messages, has_chat_template
from spanbench.datasets.language.text import IDS, MASK, generated_tokens, load_tokenizer
from spanbench.datasets.language.unique_words import UNIQUE_MARK
from spanbench.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

TEXT_DTYPE = np.dtype(np.uint8)
"""A served model's response is its answer in UTF-8."""


@dataclass(frozen=True)
class Prompt:
    """A prompt that is one text, and not a list of messages."""

    text: str
    ending: str = ""
    """This follows `text`. If `truncate` is "input", it is kept when the prompt is cut."""
    mark_at: int = 0
    """The place in `text` for the words that make a request to a server unique."""
    own_words: str = ""
    """These stand in that place when a request need not be unique."""


class PromptDataset(ABC):
    """A data set of prompts. A subclass says what they are, and this says how a model gets them."""

    ignores_indices = True
    bucket_tokens = 128
    """Token ids are stored padded to a multiple of this, so that similar lengths share a batch."""
    references: Sequence[str | None] = ()
    """The answer that each prompt should get, if it has one."""

    def __init__(self, request: DatasetRequest, name: str, may_cut: bool = True) -> None:
        self._request, self._generation = request, request.generation or Generation()
        self._is_embedded = request.served_text and request.generation is None
        self._limit = self._generation.max_input_tokens if may_cut and not self._is_embedded else 0
        self._data_notes: list[str] = []
        self._token_counts: dict[int, int] = {}
        self._cut: set[int] = set()
        self.tokenizer: Tokenizer | None = None
        if request.tokenizer or not request.served_text:
            require(["tokenizers"], extra="text", needed_by=name)
            self.tokenizer = load_tokenizer(request.tokenizer, name)
        self._template = None if request.served_text else self._choose_template()
        self.response_dtype: np.dtype[Any] = np.dtype(self._generation.response_dtype or np.int64)
        if request.served_text:
            self.response_dtype = np.dtype(np.float32) if self._is_embedded else TEXT_DTYPE

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def prompt(self, index: int) -> Prompt | Messages: ...

    def where(self, index: int) -> str:
        return f"sample {index}"

    @property
    def notes(self) -> list[str]:
        """The lengths are those of the samples loaded so far, which include all that will run."""
        notes, counts = list(self._data_notes), list(self._token_counts.values())
        if self._limit and self.tokenizer is None:
            notes.append(
                f"with no --tokenizer, prompts are not cut to max_input_tokens ({self._limit:,})"
            )
        if self._cut:
            notes.append(
                f"max_input_tokens cuts {len(self._cut):,} of the prompts read "
                f"to {self._limit:,} tokens"
            )
        if counts and min(counts) < max(counts):
            notes.append(
                f"the model gets prompts of {min(counts):,} to {max(counts):,} tokens, "
                f"{fmean(counts):,.1f} on average; a batch of several is padded to its longest, "
                "and that padding is timed"
            )
        elif counts:
            notes.append(f"the model gets prompts of {counts[0]:,} tokens")
        return notes

    def load(self, index: int) -> Sequence[Array]:
        if self._request.served_text:
            return [np.array(json.dumps(self._marked(index), ensure_ascii=False), dtype=object)]
        if not (ids := self.token_ids(index)):
            raise InputError(f"{self.where(index)} gives no tokens; remove it")
        inputs = self._request.inputs
        if inputs and (known := inputs[0].high) and max(ids) >= known:
            raise InputError(
                f"{self.where(index)} gives token {max(ids):,}, but the model knows only "
                f"{known:,}; give the model's own tokenizer with --tokenizer"
            )
        count = self._token_counts[index] = len(ids)
        rows = np.zeros((2, count + -count % self.bucket_tokens), dtype=np.int64)
        rows[IDS, :count], rows[MASK, :count] = ids, 1
        return list(rows)

    def respond(self, outputs: Sequence[Array], indices: list[int]) -> Array | Sequence[Array]:
        if self._is_embedded:
            return outputs[0]
        return generated_tokens(outputs[0].astype(self.response_dtype, copy=False), outputs[1])

    def token_ids(self, index: int) -> list[int]:
        assert self.tokenizer
        content = self._content(index, takes_messages=self._template is not None)
        if isinstance(content, Prompt):
            if self._template is None:
                return self._cut_ids(content, index)
            content = [{"role": "user", "content": self._cut_text(content, index)}]
        assert self._template
        text = self._template.render(content, self.where(index))
        # The template writes the start token, which the tokenizer would add a second time.
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def _marked(self, index: int) -> str | Messages:
        """Return what a server is sent, with the place of the unique words marked."""
        is_chat = not self._is_embedded and self._generation.chat_template is not False
        content = self._content(index, takes_messages=is_chat)
        if isinstance(content, Prompt):
            text = self._cut_text(content, index).replace(UNIQUE_MARK, "")
            mark = UNIQUE_MARK + (content.own_words and content.own_words + UNIQUE_MARK)
            return text[: content.mark_at] + mark + text[content.mark_at :]
        first, *others = (
            each | {"content": each["content"].replace(UNIQUE_MARK, "")} for each in content
        )
        return [first | {"content": UNIQUE_MARK + first["content"]}, *others]

    def _content(self, index: int, takes_messages: bool) -> Prompt | Messages:
        if isinstance(content := self.prompt(index), Prompt):
            return content
        if not takes_messages:
            if len(content) == 1:
                return Prompt(content[0]["content"])
            raise InputError(
                f"{self.where(index)} has {len(content)} messages, but this run has no chat "
                "template to join them; use a chat model with its template, or give plain texts"
            )
        if self._limit and self.tokenizer:
            count = len(self.tokenizer.encode("\n".join(each["content"] for each in content)))
            if count > self._limit:
                raise InputError(
                    f"{self.where(index)} has {count:,} tokens, and messages are never cut; "
                    f"raise --option max_input_tokens from {self._limit:,}, or set it to 0"
                )
        return content

    def _choose_template(self) -> ChatTemplate | None:
        path, is_asked = self._request.tokenizer, self._generation.chat_template
        assert path
        assert self.tokenizer
        if is_asked is False:
            return None
        if not has_chat_template(path):
            if is_asked:
                raise InputError(f"there is no chat template beside {path}; drop chat_template")
            return None
        added = self.tokenizer.get_added_tokens_decoder().values()
        own_prompt = self._generation.prompt
        if not is_asked and any(each.special and each.content in own_prompt for each in added):
            self._data_notes.append(
                "the manifest's prompt has special tokens, so the chat template is not applied"
            )
            return None
        self._data_notes.append(
            "the model's chat template is applied; --option chat_template=false turns it off"
        )
        return ChatTemplate(path)

    def _cut_ids(self, prompt: Prompt, index: int) -> list[int]:
        assert self.tokenizer
        encoding = self.tokenizer.encode(prompt.text + prompt.ending)
        ids: list[int] = encoding.ids
        dropped = self._dropped(prompt, encoding, index)
        return ids[: dropped.start] + ids[dropped.stop :]

    def _cut_text(self, prompt: Prompt, index: int) -> str:
        text = prompt.text + prompt.ending
        if not (self._limit and self.tokenizer):
            return text
        encoding = self.tokenizer.encode(text)
        if not (dropped := self._dropped(prompt, encoding, index)):
            return text
        ending = prompt.ending if self._generation.truncate == "input" else ""
        return text_before(text, encoding, dropped.start) + ending

    def _dropped(self, prompt: Prompt, encoding: "Encoding", index: int) -> range:
        """Return the places of the tokens that `max_input_tokens` cuts.

        The cut keeps the special tokens at the end. If `truncate` is "input", it also keeps the
        prompt's ending.
        """
        if not self._limit or len(encoding) <= self._limit:
            return range(0)
        keeps_ending, kept = self._generation.truncate == "input", 0
        for sequence, (start, _) in zip(
            reversed(encoding.sequence_ids), reversed(encoding.offsets), strict=True
        ):
            # A token in no sequence is one that the tokenizer added, such as T5's end token.
            if sequence is not None and not (keeps_ending and start >= len(prompt.text)):
                break
            kept += 1
        if kept >= self._limit:
            raise InputError(
                f"max_input_tokens = {self._limit} leaves no room for the input; raise it"
            )
        self._cut.add(index)
        return range(self._limit - kept, len(encoding) - kept)


def require_prompts(dataset: str) -> None:
    """Refuse a data set that has nothing to send to a server that takes text."""
    if not getattr(load_plugin("dataset", dataset), "serves_text", False):
        raise InputError(
            f"this server takes text, which {dataset} does not give; "
            "use --dataset synthetic, text or cnn"
        )


def text_before(text: str, encoding: "Encoding", token: int) -> str:
    """Return the text of the tokens before one. A character that they split is left out."""
    offsets = encoding.offsets
    return text if token >= len(offsets) else text[: min(offsets[token - 1][1], offsets[token][0])]
