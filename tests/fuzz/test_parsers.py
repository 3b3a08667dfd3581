"""Damaged input gives a result or our own error. `make fuzz` tries far more, with new seeds."""

import itertools
import os
import re
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from spanbench.conf.inputs import FLOAT_DTYPES, INTEGER_LIMITS, InputSpec, parse_input
from spanbench.errors import InputError
from tests.accuracy_logs import log_text
from tests.fuzz import targets

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("SPANBENCH_FUZZ_EXAMPLES", 0))
fuzzing = settings(
    max_examples=EXAMPLES or 100,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

AWKWARD = [
    *(
        "",
        "0",
        "-1",
        "0.5",
        "1e99",
        "1e999",
        "1e" + "9" * 25,
        "1e-99",
        "9" * 19,
        "9" * 20,
        "9" * 5000,
        "nan",
        "inf",
    ),
    *("true", "null", "[]", "{}", "[[]]", "[1]", '["x"]', '{"a": 1}', "{a = 1}", "1979-05-27"),
    *('""', '"x"', '"."', '"/"', '"~nobody-at-all"', '"a:b"', '"\\u0000"', '"\\ud800"', '"é"'),
    *(f'"{"x" * 300}"', "x" * 300, "²", "٣", "\n", "\r", "\ufeff", "\0", "=", ".", ":", "#", "}"),
]
WORD = re.compile(rb'"[^"\n]*"|\[[^\][\n]*\]|[\w.+-]+')


@st.composite
def damaged(draw, seeds):
    """Whole values are replaced more often than bytes, so that most get past the syntax."""
    data = draw(st.sampled_from(seeds))
    for _ in range(draw(st.integers(1, 3))):
        words = [word.span() for word in WORD.finditer(data)]
        if words and draw(st.integers(0, 3)):
            start, end = draw(st.sampled_from(words))
            other = data[slice(*draw(st.sampled_from(words)))]
            new = draw(st.sampled_from([*(each.encode() for each in AWKWARD), *[other] * 10]))
        else:
            start = draw(st.integers(0, len(data)))
            end, new = start + draw(st.integers(0, 40)), draw(st.binary(max_size=6))
        data = data[:start] + new + data[end:]
    return data


@pytest.mark.parametrize("parse", targets.SEEDS, ids=lambda parse: parse.__name__)
@fuzzing
@given(data=st.data())
def test_damage_gives_a_result_or_our_own_error(parse, data):
    with suppress(InputError):
        parse(data.draw(damaged(targets.SEEDS[parse])))


@pytest.fixture(autouse=True)
def files_that_the_seeds_name(in_an_empty_folder):
    Image.new("RGB", (8, 8)).save("a b.JPEG")
    targets.written("model.py", b"")


@pytest.mark.full
@pytest.mark.parametrize("parse", targets.SEEDS, ids=lambda parse: parse.__name__)
def test_every_awkward_value_in_every_place(parse):
    seed, escaped = targets.SEEDS[parse][0], {}
    for word, new in itertools.product(WORD.finditer(seed), AWKWARD):
        try:
            parse(seed[: word.start()] + new.encode() + seed[word.end() :])
        except InputError:
            pass
        except Exception as error:
            escaped[f"{error!r:.150}"] = (seed[max(0, word.start() - 20) : word.end()], new[:30])
    assert not escaped


@pytest.mark.parametrize("parse", targets.SEEDS, ids=lambda parse: parse.__name__)
def test_the_seeds_are_good_so_that_damage_is_what_gets_tested(parse):
    parse(targets.SEEDS[parse][0])


lengths = st.integers(1, 10**6)
axes = lengths | st.lists(lengths, min_size=2, max_size=2).map(lambda ends: tuple(sorted(ends)))


@fuzzing
@given(
    st.from_regex(r"[\w/:]+", fullmatch=True),
    st.lists(axes, max_size=16),
    st.sampled_from([*FLOAT_DTYPES, *INTEGER_LIMITS]),
)
def test_an_input_reads_as_it_was_written(name, shape, dtype):
    text = "x".join(str(a) if isinstance(a, int) else f"{a[0]}-{a[1]}" for a in shape) or "scalar"
    assert parse_input(f"{name}:{text}:{dtype}") == InputSpec(name, tuple(shape), dtype)


@fuzzing
@given(st.lists(st.tuples(st.integers(0, 10**9), st.binary())))
def test_an_accuracy_log_reads_as_it_was_written(entries):
    path = targets.written("log.json", log_text(*entries).encode())
    assert list(targets.read_responses(path)) == entries


@fuzzing
@given(
    st.lists(st.integers(0, 999), min_size=1),
    st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_a_val_map_reads_alike_however_it_was_saved(labels, line_end, encoding):
    text = "".join(f"é {number}.jpg {label}{line_end}" for number, label in enumerate(labels))
    targets.written("val_map.txt", text.encode(encoding))
    dataset = targets.ImageNet(targets.DatasetRequest(data_dir="."))
    assert dataset.labels.tolist() == labels
    with pytest.raises(InputError, match=r"cannot read é 0\.jpg"):
        dataset.load(0)
