"""Shorten the names of layers and kernels, keeping the words that tell them apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

_GAP, _JOINERS = "…", "._,<( "
_MOST_WORDS = 400
"""A C++ kernel's name can run to several kB. Words after this many are never shown."""
_PATH = re.compile(r"[\w*-]+([./][\w*-]+)+")
_PATH_PART = re.compile(r"[^./]+(?:[./][\d*]+(?=[./]|$))*[./]?")
"""A part includes the indices that follow it, so that `layers.3` is kept or cut as a whole."""
_WORD = re.compile(r"[^\W_]+[\W_]*|[\W_]+")
_CPP_NOISE = re.compile(r"^void |\(anonymous namespace\)::|\b\w+::(?=[\w(])")

_Word = tuple[str, int]
"""A word, and how many times it has occurred in its name so far."""


def short_labels(names: Sequence[str], most: int) -> list[str]:
    """Return a label of at most `most` characters for each name.

    Names that differ get labels that differ, and a name that fits is unchanged.
    """
    distinct = list(dict.fromkeys(names))
    if all(len(name) <= most for name in distinct):
        return list(names)
    pieces = [_split(name if len(name) <= most else without_cpp_noise(name)) for name in distinct]
    words = [_numbered(each) for each in pieces]
    holders: dict[_Word, set[int]] = defaultdict(set)
    for number, own in enumerate(words):
        for word in own:
            holders[word].add(number)
    taken = {name for name in distinct if len(name) <= most}
    labels = {name: name for name in taken}
    for name, own_pieces, own_words in zip(distinct, pieces, words, strict=True):
        if name in labels:
            continue
        # The end of a path says most about it, and so does the start of any other name.
        order = range(len(own_words))[:: -1 if _PATH.fullmatch(name) else 1]
        label = first_choice = _label(own_pieces, own_words, order, holders, most)
        copy = 1
        while label in taken:
            copy += 1
            label = f"{_cut(first_choice, most - len(str(copy)) - 2)} #{copy}"
        taken.add(label)
        labels[name] = label
    return [labels[name] for name in names]


def without_cpp_noise(name: str) -> str:
    """Remove a C++ function's return type, namespaces and parameter list."""
    if "::" not in name and not name.startswith("void "):
        return name
    name, depth = _CPP_NOISE.sub("", name) or name, 0
    if name.endswith(")"):
        for at in range(len(name) - 1, 0, -1):
            depth += (name[at] == ")") - (name[at] == "(")
            if not depth:
                return name if name[at - 1] == " " else name[:at]
    return name


def _split(name: str) -> list[str]:
    return (_PATH_PART if _PATH.fullmatch(name) else _WORD).findall(name)


def _numbered(pieces: Sequence[str]) -> list[_Word]:
    seen: Counter[str] = Counter()
    words = []
    for piece in pieces[:_MOST_WORDS]:
        seen[word := re.sub(r"[\W_]+$", "", piece)] += 1
        words.append((word, seen[word]))
    return words


def _label(
    pieces: Sequence[str],
    words: Sequence[_Word],
    order: Sequence[int],
    holders: Mapping[_Word, set[int]],
    most: int,
) -> str:
    """Keep the words that no other name has all of, and then as many others as fit, in `order`."""

    def sharing(places: Sequence[int]) -> int:
        return len(set.intersection(*(holders[words[at]] for at in places)))

    def fits(places: Collection[int]) -> bool:
        return len(_joined(pieces, places)) <= most

    kept, alike = [order[0]], holders[words[order[0]]]
    for at in order:
        if not alike <= holders[words[at]]:
            kept.append(at)
            alike = alike & holders[words[at]]
    while len(kept) > 1 and not fits(kept):
        # Give up the word that the fewest other names depend on, but the first word last.
        spare = min(kept[1:] + kept[:1], key=lambda at: sharing([k for k in kept if k != at]))
        kept.remove(spare)
    # A word that is cut from its neighbours is hard to read, so each grows by one before the rest.
    step = 1 if order[0] == 0 else -1
    for at in [at + step for at in kept[:0:-1] if step > 0 and at + step < len(words)]:
        if fits({*kept, at}):
            kept.append(at)
    for at in order:
        if not fits({*kept, at}):
            break
        kept.append(at)
    whole = "".join(pieces)
    return whole if len(whole) <= most else _cut(_joined(pieces, kept), most)


def _joined(pieces: Sequence[str], places: Collection[int]) -> str:
    text, expected = "", 0
    for at in sorted(set(places)):
        text = text + pieces[at] if at == expected else text.rstrip(_JOINERS) + _GAP + pieces[at]
        expected = at + 1
    return text if expected == len(pieces) else text.rstrip(_JOINERS) + _GAP


def _cut(text: str, most: int) -> str:
    head = most // 2
    return text if len(text) <= most else f"{text[:head]}{_GAP}{text[head + 1 - most :]}"
