"""Load the user's own prompts, as texts or chat messages, with any reference answers."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from spanbench.conf.registry import require
from spanbench.conf.tasks import (
    PROMPT_INPUT,
    PROMPT_INSTRUCTION,
    Generation,
    TextOptions,
)
from spanbench.datasets.base import DatasetRequest
from spanbench.datasets.files import only_file, wrong_layout
from spanbench.datasets.language.chat_template import Messages
from spanbench.datasets.language.prompting import Prompt, PromptDataset
from spanbench.datasets.tables import read_table
from spanbench.errors import InputError

_LAYOUT = "a file with a prompt on each line, or a table with a column named messages or prompt"
_PROMPT_NAMES = ("messages", "prompt", "text", "sentence")
_REFERENCE_NAMES = ("reference", "completion", "output", "answer", "response", "summary", "target")
_ROLES = ("system", "developer", "user", "assistant")
_EXAMPLE = '[{"role": "user", "content": "Hello"}]'


class OwnPrompts(PromptDataset):
    def __init__(self, request: DatasetRequest) -> None:
        super().__init__(request, "text")
        options = request.text or TextOptions()
        path = only_file(request, "text", _LAYOUT)
        name, cells, reference_cells = self._read_columns(path, options)
        self._prompts: list[str | Messages] = []
        references: list[str | None] = []
        for row, cell in enumerate(cells):
            prompt, answer = _prompt_and_answer(cell, name, self.where(row))
            self._prompts.append(prompt)
            references.append(_reference(reference_cells[row], self.where(row)) or answer)
        self.references = references
        template = self._generation.prompt
        if template == Generation().prompt:
            template = PROMPT_INPUT
        elif any(isinstance(prompt, str) for prompt in self._prompts):
            self._data_notes.append(f"each text goes into the manifest's prompt, {template!r:.80}")
        self._before, self._after = template.replace(PROMPT_INSTRUCTION, "").split(PROMPT_INPUT)
        try:
            self._require_scorable(path)
        except InputError as problem:
            self.unscorable = str(problem)

    def __len__(self) -> int:
        return len(self._prompts)

    def prompt(self, index: int) -> Prompt | Messages:
        found = self._prompts[index]
        return Prompt(self._before + found, self._after) if isinstance(found, str) else found

    def where(self, index: int) -> str:
        return self._table.where(index)

    def _read_columns(self, path: Path, options: TextOptions) -> tuple[str, list[Any], list[Any]]:
        """Return the name of the column of prompts, its cells, and each row's reference."""
        names = (options.text_column,) if options.text_column else _PROMPT_NAMES
        # Plain lines take the first name, and they are texts.
        table = self._table = read_table(path, names[::-1], bare_column=names[0])
        if not table.columns:
            raise wrong_layout(f"{path} is empty", _LAYOUT)
        if (prompts := table.find(names)) is None:
            raise table.no_column(" or ".join(names[:3]), "text_column")
        if not prompts[1]:
            raise wrong_layout(f"{path} has no prompts", _LAYOUT)
        references = table.choose(options.label_column, "label_column", _REFERENCE_NAMES)
        used = [column[0] for column in (prompts, references) if column]
        if unused := [name for name in table.names if name and name not in used]:
            self._data_notes.append(
                f"the columns used are {', '.join(used)}; the others ({', '.join(unused):.100}) "
                "are not, unless --option text_column or label_column names one"
            )
        return *prompts, references[1] if references else [None] * len(prompts[1])

    def _require_scorable(self, path: Path) -> None:
        if self._is_embedded:
            raise InputError("embeddings have no answers to score")
        if not any(self.references):
            raise InputError(
                f"{path} has no reference answers (a column named reference, "
                "or a last message from the assistant)"
            )
        require(["rouge_score", "nltk"], extra="cnn", needed_by="ROUGE")


def _prompt_and_answer(cell: Any, column: str, where: str) -> tuple[str | Messages, str | None]:
    """Return what is sent, and the assistant's last message if the cell ends with one."""
    if isinstance(cell, str) and column.lower() == "messages" and re.match(r"\s*\[\s*\{", cell):
        # A CSV file holds the list as JSON.
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
        if isinstance(cell, str):
            raise InputError(f"{where}: the messages are not valid JSON; write them as {_EXAMPLE}")
    if not isinstance(cell, list):
        if not (text := _text(cell, where)).strip():
            raise InputError(f"{where} has an empty prompt; correct or remove it")
        return text, None
    messages = [_message(each, where) for each in cell]
    has_answer = messages and messages[-1]["role"] == "assistant"
    answer = messages.pop()["content"] if has_answer else ""
    if not any(each["role"] == "user" and each["content"].strip() for each in messages):
        raise InputError(f"{where} has no message from the user; write it as {_EXAMPLE}")
    return messages, answer.strip() or None


def _message(message: Any, where: str) -> dict[str, str]:
    if not (isinstance(message, dict) and {"role", "content"} <= message.keys()):
        raise InputError(f"{where} has {message!r:.60}, not a message; write them as {_EXAMPLE}")
    role, content = str(message["role"]).strip().lower(), message["content"]
    if role not in _ROLES or message.get("tool_calls"):
        found = "a tool call" if role in _ROLES else f"the role {role!r:.20}"
        raise InputError(f"{where} has {found}; keep only texts from {', '.join(_ROLES)}")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise InputError(f"{where} has a part that is not text, such as an image; remove it")
        content = "\n".join(_text(part.get("text"), where) for part in content)
    return {"role": role, "content": _text(content, where)}


def _reference(cell: Any, where: str) -> str | None:
    return None if cell is None or cell != cell else _text(cell, where).strip() or None


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str | int | float) or value != value:
        found = "no value" if value is None else f"{value!r:.40}"
        raise InputError(f"{where} has {found} in place of a text; correct or remove it")
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} has half of a Unicode character; remove it") from None
    return str(value)
