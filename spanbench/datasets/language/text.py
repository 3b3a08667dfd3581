"""Load a model's tokenizer, order its inputs and trim its generated tokens."""

from pathlib import Path
from typing import TYPE_CHECKING

from spanbench.conf.inputs import InputSpec
from spanbench.conf.text_files import read_text
from spanbench.datasets.base import Array
from spanbench.errors import InputError, one_line

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER_FILES = ("tokenizer.json", "vocab.txt")
CTC_VOCABULARY_FILE = "vocab.json"
IDS, MASK, SEGMENTS = range(3)


def tokenizer_in(folder: Path) -> Path | None:
    return next((folder / name for name in TOKENIZER_FILES if (folder / name).is_file()), None)


def load_tokenizer(
    path: str | Path | None, dataset: str, lowercase: bool | None = None
) -> "Tokenizer":
    """Load a tokenizer from a `tokenizer.json` or a BERT `vocab.txt`.

    If `lowercase` is None, a `vocab.txt` is taken to be uncased if it lacks the word "The".
    """
    if path is None:
        raise InputError(
            f"{dataset} needs the model's tokenizer: a hub repository, a tokenizer.json or a "
            "vocab.txt; give --tokenizer, or set preprocess.tokenizer in a manifest"
        )
    from tokenizers import BertWordPieceTokenizer, Tokenizer

    text = read_text(Path(path), limit_mb=200)
    try:
        if not text.lstrip().startswith("{"):
            ids = {word: number for number, word in enumerate(text.removesuffix("\n").split("\n"))}
            lowercase = "The" not in ids if lowercase is None else lowercase
            text = BertWordPieceTokenizer(ids, lowercase=lowercase).to_str()
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:
        raise InputError(
            f"{path} is not a tokenizer.json or a BERT vocab.txt ({one_line(error, 100)})"
        ) from None
    # A saved tokenizer can carry the limits that it was last used with.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def generated_tokens(tokens: Array, lengths: Array) -> list[Array]:
    """Return each row of a batch of generated token ids, without its padding."""
    return [row[:length] for row, length in zip(tokens, lengths, strict=True)]


def input_roles(inputs: tuple[InputSpec, ...], available: int) -> list[int]:
    """Return which of `IDS`, `MASK` and `SEGMENTS` each input takes, by name or else in order."""
    named = [_role(spec.name.lower()) for spec in inputs]
    if named and len(set(named)) == len(named) and max(named) < available:
        return named
    return list(range(min(len(inputs) or available, available)))


def _role(name: str) -> int:
    if "mask" in name:
        return MASK
    return SEGMENTS if "segment" in name or "type" in name else IDS
