"""Score answers by exact match and F1, as MLCommons' `accuracy-squad.py` does."""

import json
import re
import string
from collections import Counter
from typing import NamedTuple

import numpy as np

from spanbench.accuracy.base import Responses, Score, every_answer, wrong_size
from spanbench.accuracy.values import non_finite
from spanbench.datasets.base import Array
from spanbench.datasets.language.squad import WINDOW_TOKENS, Squad, SquadParagraph
from spanbench.errors import InputError

CANDIDATES = 20
MAX_ANSWER_TOKENS = 30
_NO_ANSWER = "empty"
_WORD_BREAKS = " \t\r\n\u202f"
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class _Span(NamedTuple):
    """A candidate answer runs from the paragraph's token `first` to its token `last`."""

    logit: float
    first: int
    last: int


def score(dataset: Squad, responses: Responses) -> Score:
    # If a window was answered twice, the last answer counts, as in MLCommons' script.
    best = {
        index: _best_span(dataset, index, _logits(dataset, index, response))
        for index, response in every_answer(dataset, responses)
    }
    questions = [q for q in dataset.questions if all(index in best for index in q.samples)]
    if not questions:
        raise InputError("the log has no question with all of its windows answered")
    exact, overlaps = 0, []
    for question in questions:
        spans = [span for index in question.samples if (span := best[index])]
        answer = _NO_ANSWER
        if spans:
            answer = _answer_text(
                dataset, question.paragraph, max(spans, key=lambda span: span.logit)
            )
        predicted, truths = _words(answer), [_words(truth) for truth in question.answers]
        exact += predicted in truths
        overlaps.append(max(_f1(predicted, truth) for truth in truths))
    count = len(questions)
    metrics = {"exact_match": 100 * exact / count, "f1": 100 * sum(overlaps) / count}
    notes = []
    if partial := len({dataset.windows[index].question for index in best}) - count:
        notes.append(f"questions with only some of their windows logged are left out: {partial:,}")
    return Score(count, metrics, json.dumps(metrics), notes, {"f1": [100.0 * f for f in overlaps]})


def _logits(dataset: Squad, index: int, response: bytes) -> Array:
    """Return the start and end logit of each token. A response may omit those of the padding."""
    length = dataset.windows[index].length
    rows, rest = divmod(len(response), 2 * dataset.response_dtype.itemsize)
    if rest or not length <= rows <= WINDOW_TOKENS:
        expected = f"two float32 logits for each of {length} to {WINDOW_TOKENS} tokens"
        raise wrong_size(index, response, expected, also="the tokenizer")
    logits = np.frombuffer(response, dataset.response_dtype).reshape(rows, 2).astype(np.float64)
    if fault := non_finite(logits.T):
        raise InputError(f"the response to sample {index} holds {fault}")
    return logits


def _best_span(dataset: Squad, index: int, logits: Array) -> _Span | None:
    """Return the allowed answer with the highest summed logits in this window, if any."""
    window = dataset.windows[index]
    shift = window.tokens.start - window.first_position
    starts, ends = (
        [
            (position + shift, float(column[position]))
            for position in np.argsort(-column, kind="stable")[:CANDIDATES].tolist()
            if position + shift in window.tokens
        ]
        for column in logits.T
    )
    spans = (
        _Span(start_logit + end_logit, first, last)
        for first, start_logit in starts
        if dataset.has_most_context(index, first)
        for last, end_logit in ends
        if first <= last < first + MAX_ANSWER_TOKENS
    )
    return max(spans, key=lambda span: span.logit, default=None)


def _answer_text(dataset: Squad, paragraph: SquadParagraph, span: _Span) -> str:
    """Return the text of an answer.

    MLCommons' script cannot align tokens with characters if normalising changes the text's length
    or a token is unknown. It then answers with whole words, and so does this function.
    """
    text, tokenizer = paragraph.text, dataset.tokenizer
    start, end = int(paragraph.offsets[span.first, 0]), int(paragraph.offsets[span.last, 1])
    words_start, words_end = start, end
    while words_start > 0 and text[words_start - 1] not in _WORD_BREAKS:
        words_start -= 1
    while words_end < len(text) and text[words_end] not in _WORD_BREAKS:
        words_end += 1
    words = text[words_start:words_end]
    characters = re.sub(f"[{_WORD_BREAKS}]", "", words)
    normalised = tokenizer.normalizer.normalize_str(characters) if tokenizer.normalizer else None
    changes_length = normalised is not None and len(normalised.replace(" ", "")) != len(characters)
    has_unknown = tokenizer.token_to_id("[UNK]") in paragraph.ids[span.first : span.last + 1]
    return words if changes_length or has_unknown else text[start:end]


def _words(answer: str) -> list[str]:
    """Split an answer into words, dropping case, punctuation and articles as SQuAD does."""
    return re.sub(r"\b(?:an?|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _f1(predicted: list[str], truth: list[str]) -> float:
    shared = (Counter(predicted) & Counter(truth)).total()
    return 2 * shared / (len(predicted) + len(truth)) if shared else 0
