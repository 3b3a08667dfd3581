import pytest

from spanbench.conf.settings import check_settings
from spanbench.conf.vary import apply_values, parse_vary, value_of, with_scenario_for
from spanbench.errors import InputError

INPUTS = ["ids:16:int64:512", "mask:16:int64", "extra:3x4:float32"]


def settings(**given):
    return check_settings(model="m", **given)


@pytest.mark.parametrize(
    ("text", "key", "values"),
    [
        ("threads=1,2", "threads", ("1", "2")),
        (" Max-Batch-Size = 1, 8 ", "max_batch_size", ("1", "8")),
        ("--dtype=fp32,bf16", "dtype", ("fp32", "bf16")),
        ("batch-size=4", "batch", ("4",)),
        ("seq_len=8,8", "length", ("8", "8")),
        ("rate=10", "qps", ("10",)),
        ("options.Compile=a=b,c", "option.Compile", ("a=b", "c")),
    ],
)
def test_keys_have_one_spelling(text, key, values):
    assert (parse_vary(text).key, parse_vary(text).values) == (key, values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("threads", "KEY=V1,V2"),
        ("threads=1,,2", "KEY=V1,V2"),
        ("=1", "KEY=V1,V2"),
        ("thread=1", "'threads'"),
        ("compile=true", "option.NAME"),
        ("out=a,b", "'out'"),
        ("trust_code=true", "'trust_code'"),
        ("repeat=2,3", "'repeat'"),
    ],
)
def test_a_bad_axis_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        parse_vary(text)


def test_a_varied_value_counts_as_a_flag_and_leaves_the_defaults_alone():
    varied = apply_values(settings(duration=2), {"dtype": "fp16", "qps": "1e2"})
    assert varied == settings(duration=2, dtype="float16", qps=100)
    assert varied.given().keys() == {"model", "duration", "dtype", "qps"}
    assert [value_of(varied, key) for key in ("dtype", "qps")] == ["float16", "100"]


def test_a_varied_shape_keeps_its_batch_axis_and_its_value():
    base = settings(inputs="x:10xBx8:float32:=2.0")
    for change in ({"length": "20"}, {"input.x": "20x8"}):
        assert str(apply_values(base, change).inputs[0]) == "x:20xBx8:float32:=2.0"
    with pytest.raises(InputError, match="10xBx8"):
        apply_values(base, {"input.x": "Bx20x8"})


def test_an_option_joins_the_others():
    base = settings(options={"a": "1", "b": "2"})
    assert apply_values(base, {"option.b": "3"}).options == {"a": "1", "b": "3"}
    assert base.options["b"] == "2"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"length": "64"}, ["ids:64:int64:512", "mask:64:int64", "extra:3x4:float32"]),
        ({"length": "8-32"}, ["ids:8-32:int64:512", "mask:8-32:int64", "extra:3x4:float32"]),
        ({"input.extra": "3x9"}, ["ids:16:int64:512", "mask:16:int64", "extra:3x9:float32"]),
    ],
)
def test_an_input_axis_changes_only_the_inputs_that_have_it(values, expected):
    assert list(map(str, apply_values(settings(inputs=INPUTS), values).inputs)) == expected


@pytest.mark.parametrize(
    ("inputs", "values", "message"),
    [
        ([], {"threads": "0"}, "threads=0.*--threads"),
        ([], {"length": "8-32"}, "length=8-32.*--input-tokens"),
        (INPUTS, {"length": "0"}, "length=0.*positive"),
        (INPUTS, {"length": "3x8"}, "length=3x8.*8-32"),
        (INPUTS, {"input.id": "8"}, "'ids'"),
    ],
)
def test_a_bad_value_is_explained(inputs, values, message):
    with pytest.raises(InputError, match=message):
        apply_values(settings(inputs=inputs), values)


def test_in_multistream_batch_is_the_size_of_the_query_unless_that_is_given():
    varied = apply_values(settings(scenario="MultiStream"), {"batch": "32"})
    assert (varied.max_batch_size, varied.samples_per_query) == (32, 32)
    varied = apply_values(settings(scenario="MultiStream", samples_per_query=64), {"batch": "32"})
    assert (varied.max_batch_size, varied.samples_per_query) == (32, 64)


@pytest.mark.parametrize(
    ("given", "keys", "scenario"),
    [
        ({}, ["threads"], "SingleStream"),
        ({}, ["batch"], "Offline"),
        ({}, ["batch", "qps"], "Server"),
        ({"qps": 5}, ["batch"], "Server"),
        ({}, ["samples_per_query"], "MultiStream"),
        ({"scenario": "MultiStream"}, ["batch"], "MultiStream"),
    ],
)
def test_the_keys_choose_a_scenario_that_heeds_them(given, keys, scenario):
    assert with_scenario_for(settings(**given), keys).scenario == scenario


def test_a_scenario_that_would_ignore_a_key_is_refused():
    with pytest.raises(InputError, match=r"batch.*SingleStream.*--scenario Offline"):
        with_scenario_for(settings(scenario="SingleStream"), ["batch"])
