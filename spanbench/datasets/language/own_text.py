"""Load the user's own texts or pairs of texts, with any labels, through the model's tokenizer."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from spanbench.conf.inputs import InputSpec, format_shape
from spanbench.conf.option_values import TEXT_TABLE_OPTIONS
from spanbench.conf.registry import require
from spanbench.conf.tasks import TextOptions
from spanbench.datasets.base import Array, DatasetRequest, without_padding
from spanbench.datasets.classification import RESPONSE_DTYPE, MayClassify, best_classes
from spanbench.datasets.files import only_file, wrong_layout
from spanbench.datasets.language.own_prompts import OwnPrompts
from spanbench.datasets.language.text import IDS, MASK, SEGMENTS, input_roles, load_tokenizer
from spanbench.datasets.language.text_labels import NAMES_FIX, Labels, read_labels
from spanbench.datasets.language.text_model import read_text_model
from spanbench.datasets.tables import Table, read_table
from spanbench.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_LAYOUT = "a CSV, TSV, JSON Lines or Parquet file with a column named text, or a text on each line"
_TEXT_NAMES = ("text", "sentence")
_POSITIONS = SEGMENTS + 1
_ONE_SCORE_FIX = (
    "give the score above which a sample is class 1 with --option threshold=0 for a logit, "
    "or 0.5 for a probability"
)


class OwnText(MayClassify):
    """Your own texts or prompts in CSV, TSV, JSON Lines, Parquet or lines; needs --data-dir"""

    needs_data_dir = True
    needs_tokenizer = True
    needs_model_config = True
    needs_batch_first = True
    text_options = TEXT_TABLE_OPTIONS
    counts_nan_as_wrong = True
    serves_text = True
    response_dtype = RESPONSE_DTYPE

    def __new__(cls, request: DatasetRequest) -> Any:
        """A model that generates, or that is served, takes the texts as prompts."""
        takes_prompts = request.generation or request.served_text
        return OwnPrompts(request) if takes_prompts else super().__new__(cls)

    def __init__(self, request: DatasetRequest) -> None:
        super().__init__()
        self._request, self._options = request, request.text or TextOptions()
        self._model = read_text_model(request.config_file, request.tokenizer)
        self._file_notes: list[str] = []
        self._table, label_cells = self._read_columns(only_file(request, "text", _LAYOUT))
        self._roles = _roles(request.inputs, has_pairs=self._pairs is not None)
        self._shortest, self._max_length = self._length_limits()
        self._token_counts: dict[int, int] = {}
        self._cut: set[int] = set()
        self._labels: Labels | None = None
        try:
            self._labels = self._read_labels(label_cells)
        except InputError as problem:
            # Labels that cannot be scored do not stand in the way of timing.
            self.unscorable = str(problem)
        else:
            self.labels = self._labels.classes
            self._fewest_scores = max(2, int(self.labels.max()) + 1)

    def __len__(self) -> int:
        return len(self._texts)

    @property
    def pad_values(self) -> tuple[int, ...]:
        """Without a mask, padding would change the answers, so it must be asked for."""
        pads = MASK in self._roles if self._request.padding is None else self._request.padding
        return tuple(self._pad_id if role == IDS else 0 for role in self._roles) if pads else ()

    @property
    def notes(self) -> list[str]:
        """The lengths are those of the samples loaded so far, which include all that will run."""
        counts = list(self._token_counts.values())
        notes = [*self._file_notes, *(self._labels.notes if self._labels else ())]
        if counts:
            notes.append(
                f"the {len(counts):,} samples read have {np.mean(counts):,.1f} tokens on average, "
                f"and the longest has {max(counts):,}"
            )
        if self._cut:
            notes.append(
                f"{len(self._cut):,} of {len(counts):,} samples are cut to "
                f"{self._max_length:,} tokens"
            )
        if counts and min(counts) < self._shortest:
            unmasked = "" if MASK in self._roles else "; it takes no mask, so answers may change"
            notes.append(f"samples are padded to the model's {self._shortest:,} tokens{unmasked}")
        if self._pairs and self._model.has_segments and SEGMENTS not in self._roles:
            notes.append(
                "the model has no input for token type ids, so it cannot tell a pair's texts "
                "apart as it was trained to; export it with token_type_ids"
            )
        return notes

    def load(self, index: int) -> Sequence[Array]:
        try:
            encoding = self._tokenizer.encode(
                self._texts[index], self._pairs and self._pairs[index]
            )
        except TypeError:
            raise InputError(
                f"{self._table.where(index)} has half of a Unicode character; remove it"
            ) from None
        ids, inputs = encoding.ids, self._request.inputs
        if not ids:
            raise InputError(f"{self._table.where(index)} gives no tokens; remove that row")
        if inputs and max(ids) >= (words := inputs[self._roles.index(IDS)].high or math.inf):
            raise InputError(
                f"{self._table.where(index)} gives token {max(ids):,}, but the model knows only "
                f"{words:,}; set the model's own tokenizer as preprocess.tokenizer in a manifest"
            )
        count = self._token_counts[index] = len(ids)
        if encoding.overflowing:
            self._cut.add(index)
        rows = np.zeros((_POSITIONS + 1, max(count, self._shortest)), dtype=np.int64)
        rows[:, :count] = ids, encoding.attention_mask, encoding.type_ids, range(count)
        rows[IDS, count:] = self._pad_id
        dtypes = [spec.dtype for spec in inputs] or ["int64"] * len(self._roles)
        return [rows[role].astype(dtype) for role, dtype in zip(self._roles, dtypes, strict=True)]

    def _check_and_respond(self, output: Array, indices: list[int]) -> Array | Sequence[Array]:
        size = len(indices)
        if self._labels is None:
            lengths = [max(self._token_counts[index], self._shortest) for index in indices]
            return without_padding(output.astype(RESPONSE_DTYPE, copy=False), lengths)
        scores = output.shape[1] if output.ndim == 2 else 0
        wanted, threshold = self._labels.class_count, self._options.threshold
        if threshold is None and scores >= self._fewest_scores and wanted in (None, scores):
            return self._best_classes(output, len(output), 0)
        if output.size == size and threshold is not None:
            pairs = np.stack([np.full(size, threshold), output.reshape(size)], axis=1)
            return best_classes(pairs, 0)
        if output.size == size and output.dtype.kind in "biu":
            return output.reshape(size).astype(RESPONSE_DTYPE)
        needed = f"{wanted or f'at least {self._fewest_scores}'} scores"
        fix = _ONE_SCORE_FIX if output.size == size else NAMES_FIX
        if threshold is not None:
            needed, fix = "one score", "drop --option threshold"
        raise InputError(
            f"the model's first output is {format_shape(output.shape[1:])} for a sample, but the "
            f"labels need {needed}; {fix}, or leave the labels out with --option label_column=none"
        )

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        """It is loaded late, because scoring a log does not need it."""
        require(["tokenizers"], extra="text", needed_by="text")
        tokenizer = load_tokenizer(self._request.tokenizer, "text", self._model.lowercase)
        if self._max_length:
            special = tokenizer.num_special_tokens_to_add(self._pairs is not None)
            if self._max_length <= special + (self._pairs is not None):
                raise InputError(
                    f"a length of {self._max_length} leaves no room beside the {special} special "
                    "tokens; raise --option max_length or the length in --input"
                )
            tokenizer.enable_truncation(self._max_length)
        return tokenizer

    @cached_property
    def _pad_id(self) -> int:
        """The model's own id comes first, since some models find a text's end by it."""
        tokens = filter(None, (self._model.pad_token, "[PAD]", "<pad>"))
        ids = (self._model.pad_id, *map(self._tokenizer.token_to_id, tokens))
        return next((each for each in ids if each is not None and each >= 0), 0)

    def _read_columns(self, path: Path) -> tuple[Table, list[Any] | None]:
        """Keep the texts and their pairs, and return the table and its labels."""
        options = self._options
        text_names = (options.text_column,) if options.text_column else _TEXT_NAMES
        table = read_table(path, text_names)
        if not table.columns:
            raise wrong_layout(f"{path} is empty", _LAYOUT)
        if (texts := table.find(text_names)) is None:
            raise table.no_column(" or ".join(text_names), "text_column")
        if not texts[1]:
            raise wrong_layout(f"{path} has no rows of text", _LAYOUT)
        pairs = table.choose(options.text_pair_column, "text_pair_column", ("text_pair",))
        labels = table.choose(options.label_column, "label_column", ("label", "labels"))
        self._texts = _as_texts(table, *texts)
        self._pairs = pairs and _as_texts(table, *pairs)
        used = [column[0] for column in (texts, pairs, labels) if column]
        if unused := [name for name in table.names if name and name not in used]:
            self._file_notes.append(
                f"the columns used are {', '.join(used)}; the others ({', '.join(unused):.100}) "
                "are not, unless --option text_pair_column or label_column names one"
            )
        if empty := sum(not text.strip() for text in self._texts):
            self._file_notes.append(f"rows with an empty text are kept: {empty:,} in {path}")
        if len(table.columns) == 1 and self._texts and all("\t" in text for text in self._texts):
            self._file_notes.append(
                f"each line of {path} is one text, with its tabs; if they separate columns, "
                "give their numbers, as in --option text_column=1 --option label_column=2"
            )
        return table, labels and labels[1]

    def _read_labels(self, cells: list[Any] | None) -> Labels:
        options, model = self._options, self._model
        if not cells:
            raise InputError(
                f"{self._table.path} has no column of labels; name one with --option label_column"
            )
        names = options.label_names or model.class_names
        if options.threshold is not None:
            names = options.label_names or ("below the threshold", "above it")
            if len(names) != 2:
                raise InputError(f"a threshold separates 2 classes, not {len(names)} label_names")
        elif not options.label_names:
            if "SequenceClassification" not in (model.architecture or "SequenceClassification"):
                raise InputError(
                    f"the model is a {model.architecture}, which gives no class for a text; "
                    f"if it does, {NAMES_FIX}"
                )
            if len(names) == 1:
                raise InputError(f"the model gives one score for a sample; {_ONE_SCORE_FIX}")
        first_number = 0 if options.label_names else self._request.label_offset
        return read_labels(cells, names, first_number, self._table.where)

    def _length_limits(self) -> tuple[int, int | None]:
        """Return the fewest and the most tokens that a sample may have."""
        inputs, asked = self._request.inputs, self._options.max_length
        axis = inputs[self._roles.index(IDS)].shape[0] if inputs else ""
        fewest, most = (0, None) if isinstance(axis, str) else _as_range(axis)
        limit = min(filter(None, (most, self._model.max_length)), default=None)
        if asked and limit and asked > limit:
            raise InputError(f"--option max_length is {asked:,}, but the model takes {limit:,}")
        return fewest, asked or limit


def _as_range(axis: int | tuple[int, int]) -> tuple[int, int]:
    return (axis, axis) if isinstance(axis, int) else axis


def _as_texts(table: Table, column: str, cells: list[Any]) -> list[str]:
    for row, cell in enumerate(cells):
        if not isinstance(cell, str | int | float) or cell != cell:
            found = "has no value" if cell is None else f"is {cell!r:.40}, not a text"
            raise InputError(f"{table.where(row)}: {column} {found}; correct or remove that row")
    return [str(cell) for cell in cells]


def _roles(inputs: tuple[InputSpec, ...], has_pairs: bool) -> list[int]:
    """Return which of a sample's rows each input takes."""
    if not inputs:
        return [IDS, MASK, SEGMENTS] if has_pairs else [IDS, MASK]
    others = tuple(spec for spec in inputs if "position" not in spec.name.lower())
    roles = input_roles(others, available=3) if others else []
    unknown = [spec for spec in inputs if len(spec.shape) != 1 or "decoder" in spec.name.lower()]
    if odd := [*unknown, *others[len(roles) :], *([] if IDS in roles else inputs)]:
        raise InputError(
            "text gives token ids, a mask, token type ids and positions, each with one axis, but "
            f"the model takes {odd[0]}; save the model's inputs and use --dataset arrays"
        )
    return [roles[others.index(spec)] if spec in others else _POSITIONS for spec in inputs]
