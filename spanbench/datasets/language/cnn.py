"""Load CNN/DailyMail articles as prompts, from the files of MLPerf's Llama and GPT-J benchmarks."""

from typing import Any

from spanbench.conf.registry import require
from spanbench.conf.tasks import PROMPT_INPUT, PROMPT_INSTRUCTION
from spanbench.datasets.base import DatasetRequest
from spanbench.datasets.files import data_file, data_path, json_contents, text_field
from spanbench.datasets.language.prompting import Prompt, PromptDataset

CNN_FILE = "cnn_eval.json"
_EDGE_FILE = "sample_cnn_eval_5000.json"
_LAYOUT = (
    "a folder with cnn_eval.json, a list of objects with instruction, input and output "
    "(language/llama3.1-8b/download_cnndm.py in github.com/mlcommons/inference writes it)"
)


class CnnDailyMail(PromptDataset):
    """CNN/DailyMail articles for a language model to summarise; needs --data-dir"""

    needs_data_dir = True
    needs_tokenizer = True
    needs_generation = True
    serves_text = True

    def __init__(self, request: DatasetRequest) -> None:
        if not (path := data_path(request, "cnn", _LAYOUT)).is_file():
            is_edge = (path / _EDGE_FILE).is_file() and not (path / CNN_FILE).is_file()
            path = data_file(request, "cnn", _EDGE_FILE if is_edge else CNN_FILE, _LAYOUT)
        require(["tokenizers", "rouge_score"], extra="cnn", needed_by="cnn")
        super().__init__(request, "cnn")
        with json_contents(path, _LAYOUT) as entries:
            self._prompts = [self._prompt_around(entry) for entry in entries]
            self._articles = [text_field(entry, "input") for entry in entries]
            self.references = [text_field(entry, "output") for entry in entries]
            has_templates = any(isinstance(entry["instruction"], dict) for entry in entries)
            self._stored_ids = self._read_stored_ids(entries, path.name)
        if has_templates and PROMPT_INSTRUCTION in self._generation.prompt:
            self._data_notes.append(
                f"{path.name} holds a whole prompt, which replaces the model's own"
            )
        if self._is_embedded:
            self.unscorable = "embeddings have no answers to score"

    def __len__(self) -> int:
        return len(self._articles)

    def prompt(self, index: int) -> Prompt:
        before, after = self._prompts[index]
        return Prompt(before + self._articles[index], after)

    def token_ids(self, index: int) -> list[int]:
        return self._stored_ids[index] if self._stored_ids else super().token_ids(index)

    def _read_stored_ids(self, entries: list[Any], file: str) -> list[list[int]]:
        """Return each entry's `tok_input`, or nothing if the text must be split here."""
        if not (self._generation.stored_tokens and entries) or self._request.served_text:
            return []
        assert self.tokenizer
        stored = [entry.get("tok_input") for entry in entries]
        known = self.tokenizer.get_vocab_size()
        if self._template or self._limit:
            problem = "chat_template or max_input_tokens changes the prompts"
        elif not all(stored):
            problem = "some entries have none"
        elif not all(isinstance(token, int) for ids in stored for token in ids):
            raise TypeError("'tok_input' is not a list of token ids")
        elif not all(0 <= min(ids) <= max(ids) < known for ids in stored):
            problem = "it has ids that this tokenizer lacks"
        else:
            if stored[0] != super().token_ids(0):
                self._data_notes.append(
                    f"the prompts are the tok_input of {file}, which is not what this tokenizer "
                    "gives for the first text; if another one made it, set stored_tokens = false"
                )
            return stored
        self._data_notes.append(f"tok_input in {file} is not used, because {problem}")
        return []

    def _prompt_around(self, entry: Any) -> tuple[str, str]:
        """Return the text that comes before an entry's article, and the text that follows it."""
        prompt = self._generation.prompt
        if not isinstance(entry["instruction"], dict):
            instruction = text_field(entry, "instruction")
            before, after = prompt.split(PROMPT_INPUT)
            return (
                before.replace(PROMPT_INSTRUCTION, instruction),
                after.replace(PROMPT_INSTRUCTION, instruction),
            )
        # The Llama benchmark's instruction is a template for the whole prompt.
        if PROMPT_INSTRUCTION in prompt:
            prompt = text_field(entry["instruction"], "llama")
        if prompt.count(PROMPT_INPUT) != 1:
            raise ValueError(f"an instruction does not hold {PROMPT_INPUT} once")
        before, after = prompt.split(PROMPT_INPUT)
        return before, after
