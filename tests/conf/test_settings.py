import pytest

from spanbench.conf.inputs import InputSpec, parse_input
from spanbench.conf.settings import check_settings
from spanbench.errors import InputError


@pytest.mark.parametrize("spelling", ["SingleStream", "single-stream", "SINGLE_STREAM"])
def test_a_scenario_can_be_spelled_in_any_case(spelling):
    assert check_settings(model="m", scenario=spelling).scenario == "SingleStream"


@pytest.mark.parametrize(
    ("spelling", "level"),
    [("FRAMEWORK_TRACE", "framework"), ("NO_TRACE", "none"), ("ML_LIBRARY_TRACE", "library")],
)
def test_mlharness_trace_levels_are_understood(spelling, level):
    assert check_settings(model="m", trace_level=spelling).trace_level == level


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"scenario": "ofline"}, "--scenario: unknown scenario 'ofline'; did you mean 'Offline'?"),
        ({"qps": 0}, "--qps: should be greater than 0, not 0"),
        ({"duration": float("nan")}, "--duration: should be a finite number"),
        ({"max_batch_size": -2}, "--max-batch-size: should be greater than 0, not -2"),
        ({"device": "gpu"}, "--device: unknown device 'gpu'; choose from auto, cpu, cuda[:N]"),
        ({"trace_scored": True}, "--trace-scored needs a --trace-level"),
        ({"inputs": ["x:3"]}, "--input: input 'x:3': write it as NAME:SHAPE:DTYPE"),
    ],
)
def test_a_wrong_setting_is_named_by_its_flag(given, message):
    with pytest.raises(InputError) as error:
        check_settings(model="m", **given)
    assert str(error.value).startswith(message)


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("x:3x224x224:float32", InputSpec("x", (3, 224, 224), "float32")),
        ("ids:16:int64:512", InputSpec("ids", (16,), "int64", 512)),
        ("ids:8-32x2:int32", InputSpec("ids", ((8, 32), 2), "int32")),
        ("input_tensor:0:4:uint8", InputSpec("input_tensor:0", (4,), "uint8")),
        ("step:scalar:int64", InputSpec("step", (), "int64")),
    ],
)
def test_an_input_is_parsed_and_written_back(text, spec):
    assert parse_input(text) == spec
    assert str(spec) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x:3,224:float32", "joined by x"),
        ("x:0:float32", "positive lengths"),
        ("x:9-3:float32", "positive lengths"),
        ("x:3:flaot32", "did you mean 'float32'"),
        ("x:3:float32:9", "integers only"),
        ("x:3:uint8:257", "from 1 to 256"),
    ],
)
def test_a_wrong_input_says_how_to_write_it(text, message):
    with pytest.raises(InputError, match=message):
        parse_input(text)
