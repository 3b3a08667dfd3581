"""A tiny CNN/DailyMail, with a tokenizer that has one token for each word."""

import json
from pathlib import Path

WORDS = ["<pad>", "<end>", "<unk>", "sum", "up", "cats", "cat", "sat", "dogs", "ran", "far", "."]
END = 1


def ids_of(text):
    return [WORDS.index(word) for word in text.split()]


def write_articles(*pairs, adds_end=False, folder=Path()):
    """Each pair is an article and its summary."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    entries = [{"instruction": "sum", "input": text, "output": truth} for text, truth in pairs]
    (folder / "cnn_eval.json").write_text(json.dumps(entries))
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(WORDS[:2])
    if adds_end:
        tokenizer.post_processor = processors.TemplateProcessing(
            "$A <end>", special_tokens=[("<end>", END)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
