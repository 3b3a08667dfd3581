"""Find a model's tokenizer and configuration files, without fetching the model."""

import re
from pathlib import Path

from spanbench.conf.paths import user_path
from spanbench.conf.source import Source
from spanbench.datasets.language.chat_template import CHAT_TEMPLATE_FILES
from spanbench.datasets.language.text import CTC_VOCABULARY_FILE, TOKENIZER_FILES, tokenizer_in
from spanbench.datasets.language.text_model import TOKENIZER_CONFIG_FILE
from spanbench.errors import InputError
from spanbench.models.formats import CONFIG_FILE, read_config
from spanbench.models.hub import open_repository

_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def find_tokenizer(
    reference: str | None, source: Source | None, with_chat_template: bool = False
) -> str | None:
    """Return the path of the tokenizer that `reference` names, or else of the model's own.

    `reference` is a file, a folder or `[hf:]ORG/NAME[@REVISION]`.
    """
    found, others = None, CHAT_TEMPLATE_FILES if with_chat_template else ()
    if reference:
        found = _from_reference(reference, others)
    elif source and source.hub:
        found = _from_hub(source.hub, source.revision, others)
    elif source and source.file:
        found = next(filter(None, map(tokenizer_in, _folders_of(Path(source.file)))), None)
    return str(found.absolute()) if found else None


def find_model_config(source: Source) -> str | None:
    """Return the path of the model's `config.json`, and fetch its tokenizer's configuration too."""
    found = None
    if source.hub:
        repository = open_repository(source.hub, source.revision)
        repository.download_if_present(TOKENIZER_CONFIG_FILE)
        found = repository.download_if_present(CONFIG_FILE)
        if found and b"ForCTC" in found.read_bytes():
            repository.download_if_present(CTC_VOCABULARY_FILE)
    elif source.file:
        files = (folder / CONFIG_FILE for folder in _folders_of(Path(source.file)))
        found = next(filter(Path.is_file, files), None)
    return str(found.absolute()) if found else None


def is_encoder_decoder(source: Source) -> bool:
    path = find_model_config(source)
    return bool(path and read_config(Path(path)).get("is_encoder_decoder"))


def is_language_model(source: Source) -> bool:
    """Return whether the model's configuration names a class that generates text from text."""
    config = read_config(Path(path)) if (path := find_model_config(source)) else {}
    names = config.get("architectures")
    is_for_speech = "num_mel_bins" in config
    return not is_for_speech and any(
        str(name).endswith(_GENERATING_CLASSES)
        for name in (names if isinstance(names, list) else ())
    )


def _folders_of(model: Path) -> list[Path]:
    """Return the folders that may hold a model's other files. Exports are often in `onnx/`."""
    folder = (model if model.is_dir() else model.parent).absolute()
    return [folder, folder.parent] if folder.name == model.suffix[1:] else [folder]


def _from_reference(reference: str, other_files: tuple[str, ...]) -> Path:
    path = user_path(reference)
    on_hub = re.fullmatch(r"(?:hf:)?(\w[\w.-]*(?:/[\w.-]+)?)(?:@(.+))?", reference)
    if path.exists():
        found = tokenizer_in(path) if path.is_dir() else path
    elif on_hub and path.suffix not in (".json", ".txt"):
        found = _from_hub(on_hub[1], on_hub[2], other_files)
    else:
        raise InputError(f"the tokenizer {reference} does not exist")
    if found is None:
        raise InputError(f"{reference} has no {' or '.join(TOKENIZER_FILES)}; check the name")
    return found


def _from_hub(name: str, revision: str | None, other_files: tuple[str, ...]) -> Path | None:
    repository = open_repository(name, revision)
    found = next(filter(None, map(repository.download_if_present, TOKENIZER_FILES)), None)
    if found is None and repository.unlisted_because:
        # The repository may have one, so the error says why it cannot be downloaded.
        return repository.download(TOKENIZER_FILES[0])
    for file in other_files if found else ():
        repository.download_if_present(file)
    return found
