"""Find a model's chat template, and write a conversation as the text that the model expects."""

from functools import cached_property
from pathlib import Path
from typing import Any

from spanbench.conf.registry import require
from spanbench.conf.text_files import read_json
from spanbench.datasets.language.text_model import TOKENIZER_CONFIG_FILE
from spanbench.errors import InputError, one_line

_TEMPLATE_FILE = "chat_template.jinja"
CHAT_TEMPLATE_FILES = (TOKENIZER_CONFIG_FILE, _TEMPLATE_FILE, "special_tokens_map.json")
"""These files beside a tokenizer hold its template, and the tokens that the template names."""

Messages = list[dict[str, str]]
"""Each message has a `role` and a `content`."""


def has_chat_template(tokenizer_file: str) -> bool:
    folder = Path(tokenizer_file).parent
    if (folder / _TEMPLATE_FILE).is_file():
        return True
    path = folder / TOKENIZER_CONFIG_FILE
    config = read_json(path, limit_mb=20) if path.is_file() else None
    return isinstance(config, dict) and bool(config.get("chat_template"))


class ChatTemplate:
    def __init__(self, tokenizer_file: str) -> None:
        self._file = tokenizer_file

    def render(self, messages: Messages, where: str) -> str:
        """Return the text up to the start of the answer. It holds all of its special tokens."""
        renderer = self._renderer
        try:
            text: str = renderer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        # A template is a program, so it can raise anything.
        except Exception as error:
            raise InputError(
                f"the model's chat template refuses {where} ({one_line(error, 150)}); "
                "correct the messages, or use --option chat_template=false"
            ) from None
        return text

    @cached_property
    def _renderer(self) -> Any:
        """It is loaded late, because scoring a log does not need it."""
        require(["transformers", "jinja2"], extra="huggingface", needed_by="a chat template")
        from transformers import PreTrainedTokenizerFast

        folder = Path(self._file).parent
        try:
            return PreTrainedTokenizerFast.from_pretrained(
                folder, tokenizer_file=self._file, local_files_only=True
            )
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"Transformers cannot read the chat template in {folder} "
                f"({one_line(error, 150)}); correct it, or use --option chat_template=false"
            ) from None
