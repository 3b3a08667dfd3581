"""Prompts as a model in process and a server get them, and the scores of their answers."""

import json
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from spanbench.conf.tasks import Generation
from spanbench.datasets.base import DatasetRequest
from spanbench.datasets.language.cnn import CnnDailyMail
from spanbench.datasets.language.own_text import OwnText
from spanbench.datasets.language.unique_words import UNIQUE_MARK, WORDS, with_opening
from spanbench.datasets.synthetic import Synthetic
from spanbench.errors import InputError
from tests.accuracy_logs import scored, write_log
from tests.articles import ids_of, write_articles

UNCUT = Generation(max_input_tokens=0)
HELLO = [{"role": "user", "content": "cat sat"}]
CHAT = [{"role": "system", "content": "sum"}, *HELLO]
ANSWER = {"role": "assistant", "content": "dogs ran"}


def opened(kind, data=None, served=False, generation=UNCUT, **request):
    request.setdefault("tokenizer", None if served else "tokenizer.json")
    return kind(DatasetRequest(data, served_text=served, generation=generation, **request))


def sent(dataset, index=0, opening=None):
    (sample,) = dataset.load(index)
    assert (sample.shape, sample.dtype) == ((), object)
    return json.loads(with_opening(sample.item(), opening))


def ids(dataset, index=0):
    tokens, mask = dataset.load(index)
    return tokens[mask == 1].tolist()


def written(name, *lines):
    texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
    Path(name).write_text("\n".join(texts) + "\n")
    return name


def trained_tokenizer(size):
    """A byte-level tokenizer, which splits most words if its vocabulary is small."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False)
    tokenizer.train_from_iterator([*WORDS, " " + " ".join(WORDS)], trainer)
    tokenizer.save("tokenizer.json")
    return tokenizer


@pytest.mark.parametrize("size", [60, 1000])
@pytest.mark.parametrize(("length", "shared"), [(30, None), (64, 20), (300, 1)])
def test_synthetic_prompts_have_the_exact_length_and_are_the_same_when_served(size, length, shared):
    tokenizer = trained_tokenizer(size)
    request = {"input_tokens": length, "shared_prefix_tokens": shared}
    local = opened(Synthetic, **request)
    served = opened(Synthetic, served=True, tokenizer="tokenizer.json", **request)
    prompts = [ids(local, index) for index in range(20)]
    assert {local.load(index)[0].shape for index in range(20)} == {(length,)}
    for index, prompt in enumerate(prompts):
        assert tokenizer.encode(sent(served, index)).ids == prompt
    assert len({tuple(prompt[: shared or 0]) for prompt in prompts}) == 1
    assert len({tuple(prompt[: (shared or 0) + 1]) for prompt in prompts}) > 1
    assert any("may differ" in note for note in served.notes) == (size == 60)


def test_with_no_tokenizer_a_served_prompt_is_counted_in_words():
    dataset = opened(Synthetic, served=True, input_tokens=20, shared_prefix_tokens=4)
    words = sent(dataset, 3, "1 2 3 4 5 ").split(" ")
    assert (len(words), words[4:9]) == (20, list("12345"))
    assert "--tokenizer" in dataset.notes[0]


def test_a_prompt_needs_room_for_its_own_words():
    write_articles()
    assert len(ids(opened(Synthetic, input_tokens=1))) == 1
    with pytest.raises(InputError, match="--input-tokens 14 or more"):
        opened(Synthetic, served=True, input_tokens=13, shared_prefix_tokens=8)


@pytest.mark.parametrize(
    ("name", "lines", "prompt", "reference"),
    [
        ("p.txt", ["", "cat, sat", "far"], "cat, sat", None),
        ("p.txt", [f"a{UNIQUE_MARK}é"], "aé", None),
        ("p.jsonl", ['"[cat] sat"'], "[cat] sat", None),
        ("p.csv", ["Prompt;Reference", "cat sat;dogs ran"], "cat sat", "dogs ran"),
        ("p.jsonl", [{"text": "cat sat", "completion": 7}], "cat sat", "7"),
        ("p.jsonl", [{"messages": [*CHAT, ANSWER]}], CHAT, "dogs ran"),
        ("p.jsonl", [CHAT], CHAT, None),
        ("p.txt", [[*HELLO, ANSWER], CHAT], HELLO, "dogs ran"),
        ("p.json", [[[*HELLO, ANSWER, *HELLO], CHAT]], [*HELLO, ANSWER, *HELLO], None),
        ("p.csv", ["messages", '"[{""role"": ""User"", ""content"": ""cat sat""}]"'], HELLO, None),
        (
            "p.jsonl",
            [[{"role": "user", "content": [{"type": "text", "text": "cat sat"}]}]],
            HELLO,
            None,
        ),
    ],
)
def test_a_file_gives_prompts_and_their_references(name, lines, prompt, reference):
    dataset = opened(OwnText, written(name, *lines), served=True)
    assert (sent(dataset), dataset.references[0]) == (prompt, reference)
    assert hasattr(dataset, "unscorable") == (reference is None)


def test_the_unique_words_open_the_first_message():
    dataset = opened(OwnText, written("p.jsonl", CHAT), served=True)
    assert [each["content"] for each in sent(dataset, 0, "X ")] == ["X sum", "cat sat"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ([ANSWER], "no message from the user"),
        ([], "no message from the user"),
        ([{"from": "human", "value": "hi"}], "not a message"),
        ([{"role": "tool", "content": "4"}], "the role 'tool'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
        ({"messages": " "}, "empty prompt"),
        ({"other": "hi"}, "no value"),
        ({"messages": "\ud800"}, "half of a Unicode"),
    ],
)
def test_a_bad_line_is_named(line, message):
    with pytest.raises(InputError, match=f"p.jsonl, line 2.*{message}"):
        opened(OwnText, written("p.jsonl", HELLO, line), served=True)


@pytest.mark.parametrize("served", [False, True])
def test_with_no_template_one_message_is_a_text_and_several_are_refused(served):
    write_articles()
    plain = Generation(chat_template=False)
    dataset = opened(OwnText, written("p.jsonl", HELLO, CHAT), served, plain)
    assert (sent(dataset) == "cat sat") if served else (ids(dataset) == ids_of("cat sat"))
    with pytest.raises(InputError, match="line 2 has 2 messages"):
        dataset.load(1)


def test_cuts_and_padding_are_announced():
    write_articles()
    path = written("p.txt", "cat", "cat sat far up .")
    dataset = opened(OwnText, path, generation=Generation("{input} sum", 4))
    assert [ids(dataset, index) for index in (0, 1)] == [
        ids_of("cat sum"),
        ids_of("cat sat far sum"),
    ]
    notes = " ".join(dataset.notes)
    assert all(part in notes for part in ("cuts 1 of", "2 to 4 tokens", "padded to its longest"))


@pytest.mark.parametrize(
    ("truncate", "tokenizer", "expected"),
    [
        ("input", "tokenizer.json", "sum dogs up ."),
        ("prompt", "tokenizer.json", "sum dogs ran far"),
        ("input", None, "sum dogs ran far up ."),
    ],
)
def test_a_served_article_is_cut_only_with_a_tokenizer(truncate, tokenizer, expected):
    write_articles(("dogs ran far", ""), adds_end=True)
    generation = Generation("{instruction} {input} up .", 5, truncate)
    dataset = opened(CnnDailyMail, ".", True, generation, tokenizer=tokenizer)
    assert sent(dataset) == expected
    assert ("not cut" in dataset.notes[0]) == (tokenizer is None)


@pytest.mark.parametrize(
    ("stored", "expected", "note"),
    [
        (ids_of("sum cat"), "sum cat", None),
        (ids_of("far up"), "far up", "not what this tokenizer gives"),
        ([128_000, 3], "sum cat", "ids that this tokenizer lacks"),
        (None, "sum cat", "some entries have none"),
    ],
)
def test_stored_token_ids_are_sent_if_the_tokenizer_has_them(stored, expected, note):
    write_articles()
    entry = {"instruction": {"llama": "sum {input}"}, "input": "cat", "output": ""}
    path = written("a.json", [entry | {"tok_input": stored}])
    generation = Generation(max_input_tokens=0, stored_tokens=True)
    dataset = opened(CnnDailyMail, path, generation=generation)
    said = [each for each in dataset.notes if "tok_input" in each]
    assert ids(dataset) == ids_of(expected)
    assert (note in said[0]) if note else not said


@pytest.mark.slow
@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.jinja"])
def test_the_chat_template_writes_the_special_tokens_once(file):
    write_articles(adds_end=True)
    template = (
        "{% for m in messages %}{{ m.content }} {{ eos_token }} {% endfor %}"
        "{% if add_generation_prompt %}up{% endif %}"
    )
    config = {"eos_token": "<end>"} | ({"chat_template": template} if "json" in file else {})
    written(file, template)
    written("tokenizer_config.json", config)
    path = written("p.jsonl", '"cat sat"', CHAT)
    dataset = opened(OwnText, path)
    assert ids(dataset, 0) == ids_of("cat sat <end> up")
    assert ids(dataset, 1) == ids_of("sum <end> cat sat <end> up")
    for generation in (Generation(chat_template=False), Generation("{input} <pad>")):
        assert ids_of("up")[0] not in ids(opened(OwnText, path, generation=generation))


def test_a_served_answer_is_its_bytes_and_an_embedding_its_row():
    outputs = np.array([[104, 105], [0, 0]], np.uint8), np.array([2, 0])
    rows = opened(Synthetic, served=True).respond(outputs, [0, 1])
    assert [row.tobytes() for row in rows] == [b"hi", b""]
    vectors = np.ones((2, 3), np.float32)
    assert opened(Synthetic, served=True, generation=None).respond([vectors], [0, 1]) is vectors


@pytest.mark.slow
def test_a_servers_texts_score_as_the_same_tokens_do():
    write_articles(("", "Cat sat far"), ("", "dogs ran"))
    answers = [np.array(ids_of(text)) for text in ("sat far cats <end>", "<pad> <end>")]
    from_ids = scored(write_log(*enumerate(answers)), "cnn", tokenizer=".").accuracy.metrics
    log = write_log((0, b" sat far cats"), (1, b""))
    assert scored(log, "cnn", response_dtype="uint8").accuracy.metrics == from_ids
    assert (from_ids["rouge1"], from_ids["rouge2"]) == (50, 25)


@pytest.mark.slow
def test_a_prompt_with_no_reference_is_not_scored():
    path = written("p.jsonl", [*HELLO, ANSWER], HELLO)
    found = scored(write_log((0, b"dogs ran"), (1, b"x")), "text", path, response_dtype="uint8")
    assert (found.accuracy.samples, found.accuracy.metrics["rougeL"]) == (1, 100)
