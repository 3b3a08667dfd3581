"""The words that make each request's prompt unique, so that no server finds it in its cache."""

UNIQUE_MARK = "\ue000"
"""Marks where the words go in a served prompt. It is a character from the private use area."""
UNIQUE_WORD_COUNT = 5
_WORDS = (
    "the and for not you all can was one our out day get has man new now old see two way who "
    "did its let put say she too use time work life part good make like back over year only "
    "well even most long home hand line name city book word play move live turn help show "
    "call read open run set end "
)
WORDS = _WORDS.split()
"""These 64 words are one token each in the usual tokenizers, with or without a space before."""


def unique_words(serial: int) -> str:
    """Return words that spell a number, and a space. The first word changes with every number."""
    digits = (serial // len(WORDS) ** place % len(WORDS) for place in range(UNIQUE_WORD_COUNT))
    return "".join(f"{WORDS[digit]} " for digit in digits)


def with_opening(marked: str, opening: str | None) -> str:
    """Put `opening` at the mark. With None, the words between two marks stay, if there are two."""
    before, *own_words, after = marked.split(UNIQUE_MARK)
    return before + ("".join(own_words) if opening is None else opening) + after
