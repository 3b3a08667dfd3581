"""Score generated answers by ROUGE, as MLCommons' `evaluation.py` for GPT-J does."""

import numpy as np

from spanbench.accuracy.base import Responses, Score, first_answers, wrong_size
from spanbench.datasets.language.prompting import TEXT_DTYPE, PromptDataset
from spanbench.errors import InputError

_KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_SPARE_IDS = 1024
"""Ids may pass the tokenizer's by this many, because models often round their vocabulary up."""


def score(dataset: PromptDataset, responses: Responses) -> Score:
    if reason := getattr(dataset, "unscorable", None):
        raise InputError(reason)
    from nltk.tokenize import PunktSentenceTokenizer
    from rouge_score.rouge_scorer import RougeScorer

    # The sentence splitter is untrained, because NLTK's English model needs a download.
    splitter, scorer = PunktSentenceTokenizer(), RougeScorer(_KINDS, use_stemmer=True)
    id_limit = dataset.tokenizer.get_vocab_size() + _SPARE_IDS if dataset.tokenizer else 0
    totals, count, characters, skipped = dict.fromkeys(_KINDS, 0.0), 0, 0, 0
    items: dict[str, dict[int, float]] = {kind: {} for kind in _KINDS}
    for index, response in first_answers(dataset, responses):
        if (reference := dataset.references[index]) is None:
            skipped += 1
            continue
        decoded = _text(dataset, index, response, id_limit)
        truth, summary = (
            "\n".join(splitter.tokenize(text.strip())) for text in (reference, decoded)
        )
        for kind, found in scorer.score(truth, summary).items():
            totals[kind] += found.fmeasure
            items[kind][index] = 100.0 * found.fmeasure
        count, characters = count + 1, characters + len(summary)
    if not count:
        raise InputError("none of the samples that were answered has a reference; raise --count")
    notes = [f"answers with no reference are not scored: {skipped:,}"] if skipped else []
    metrics = {kind: 100 * total / count for kind, total in totals.items()}
    line = {kind: str(round(value, 4)) for kind, value in metrics.items()}
    text = str(line | {"gen_len": characters, "gen_num": count})
    by_item = {kind: [each[index] for index in sorted(each)] for kind, each in items.items()}
    return Score(count, metrics | {"gen_len": characters}, text, notes, by_item)


def _text(dataset: PromptDataset, index: int, response: bytes, limit: int) -> str:
    if dataset.response_dtype == TEXT_DTYPE:
        return response.decode(errors="replace")
    assert dataset.tokenizer
    if not response or len(response) % dataset.response_dtype.itemsize:
        raise wrong_size(index, response, f"one or more {dataset.response_dtype} token ids")
    ids: list[int] = np.frombuffer(response, dataset.response_dtype).tolist()
    if unknown := [token for token in ids if not 0 <= token < limit]:
        raise InputError(
            f"the response to sample {index} has the token id {unknown[0]}, which this tokenizer "
            "lacks; check the tokenizer and --response-dtype"
        )
    text: str = dataset.tokenizer.decode(ids)
    return text
