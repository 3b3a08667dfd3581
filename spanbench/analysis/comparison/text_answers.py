"""Compare what a server wrote with another model's answers, which may be token ids."""

import itertools
from collections.abc import Callable

import numpy as np

from spanbench.accuracy.log import read_responses
from spanbench.analysis.comparison.work import different_prompts
from spanbench.analysis.served import is_served
from spanbench.conf.registry import require
from spanbench.datasets.base import Array
from spanbench.datasets.language.text import load_tokenizer
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.errors import InputError
from spanbench.store import layout
from spanbench.store.comparison import Agreement
from spanbench.store.outputs import read_outputs
from spanbench.store.result import setting
from spanbench.store.run_folder import Run

_SHOWN_CHARACTERS = 24


def text_agreement(baseline: Run, candidate: Run) -> Agreement | None:
    """Compare two runs' answers as text. Return None if they have none to the same prompts."""
    if why_texts_are_not_compared(baseline, candidate):
        return None
    runs = baseline, candidate
    pairs = _paired(*map(_saved_texts, runs))
    if all(run.accuracy for run in runs):
        pairs = max(_paired(*map(_scored_texts, runs)), pairs, key=len)
    if not pairs:
        return None
    unequal = [pair for pair in pairs if pair[0] != pair[1]]
    why = None
    if unequal:
        why = f"{len(unequal):,} of {len(pairs):,} texts differ; {_where_they_part(*unequal[0])}"
    return Agreement(
        differs=bool(unequal),
        why=why,
        largest_difference=None,
        equal_predictions=1 - len(unequal) / len(pairs),
        predictions=len(pairs),
        as_text=True,
    )


def _paired(theirs: dict[int, str], ours: dict[int, str]) -> list[tuple[str, str]]:
    return [(theirs[index], ours[index]) for index in sorted(theirs.keys() & ours.keys())]


def why_texts_are_not_compared(baseline: Run, candidate: Run) -> str | None:
    if any(setting(run, "generation") is None for run in (baseline, candidate)):
        return "only one of them generates text"
    if setting(baseline, "dataset") == SYNTHETIC and is_served(baseline) != is_served(candidate):
        return (
            "a synthetic prompt opens with other words for a server; "
            "give your own prompts with --data-dir FILE"
        )
    try:
        for run in (baseline, candidate):
            _decoder(run)
    except InputError as problem:
        return str(problem)
    return different_prompts(baseline, candidate)


def _decoder(run: Run) -> Callable[[Array], str]:
    """Return the function that turns one of the run's answers into text.

    Servers trim spaces, and a limit on the tokens can cut a character in two. Neither counts.
    """
    if is_served(run):
        return lambda utf8: _trimmed(utf8.astype(np.uint8).tobytes().decode(errors="replace"))
    if not (path := setting(run, "tokenizer")):
        raise InputError("the model in process has no tokenizer to decode them; give --tokenizer")
    require(["tokenizers"], extra="text", needed_by="decoding them")
    tokenizer = load_tokenizer(path, "decoding them")
    return lambda ids: _trimmed(tokenizer.decode(ids.tolist(), skip_special_tokens=True))


def _trimmed(text: str) -> str:
    return text.rstrip("\0\N{REPLACEMENT CHARACTER}").strip()


def _saved_texts(run: Run) -> dict[int, str]:
    decode, texts = _decoder(run), {}
    for sample, (rows, *lengths) in read_outputs(run.folder / layout.OUTPUTS).alone.items():
        texts[sample] = decode(rows.ravel()[: lengths[0].item() if lengths else None])
    return texts


def _scored_texts(run: Run) -> dict[int, str]:
    decode = _decoder(run)
    dtype = "uint8" if is_served(run) else setting(run, "generation").get("response_dtype")
    log = run.folder / layout.ACCURACY / layout.ACCURACY_LOG
    return {
        index: decode(np.frombuffer(response, dtype or np.int64))
        for index, response in (read_responses(log) if log.is_file() else ())
    }


def _where_they_part(theirs: str, ours: str) -> str:
    at = next(at for at in itertools.count() if theirs[at : at + 1] != ours[at : at + 1])
    shown = [repr(text[at : at + _SHOWN_CHARACTERS]) for text in (ours, theirs)]
    return f"after {at:,} equal characters, one has {shown[0]} where the baseline has {shown[1]}"
