"""Score the user's own texts by top-1, or prompts by ROUGE. A row with no label is left out."""

from collections.abc import Iterator

from spanbench.accuracy import rouge
from spanbench.accuracy.base import Responses, Score, every_answer
from spanbench.accuracy.top1 import score_classes
from spanbench.datasets.language.own_prompts import OwnPrompts
from spanbench.datasets.language.own_text import OwnText
from spanbench.datasets.language.text_labels import UNLABELLED
from spanbench.errors import InputError


def score(dataset: OwnText | OwnPrompts, responses: Responses) -> Score:
    if isinstance(dataset, OwnPrompts):
        return rouge.score(dataset, responses)

    def labelled() -> Iterator[tuple[int, bytes]]:
        count = 0
        for index, response in every_answer(dataset, responses):
            if dataset.labels[index] != UNLABELLED:
                count += 1
                yield index, response
        if not count:
            raise InputError("none of the samples that were answered has a label; raise --count")

    return score_classes(dataset.labels, labelled())
