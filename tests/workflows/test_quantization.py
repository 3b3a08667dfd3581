"""`--quantize`, and the items that calibrate it. Expected answers come from ONNX Runtime itself."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

import spanbench
from spanbench.conf.settings import check_settings
from spanbench.conf.vary import parse_vary
from spanbench.errors import InputError
from spanbench.harness.rules.drawing import samples_of, skipping
from spanbench.workflows.compare.contenders import plan_contenders
from spanbench.workflows.run.plan import plan_run
from tests import onnx_files
from tests.in_process import PreparedRun
from tests.support import held_out_digits, real_data, responses

STATIC, DYNAMIC = "int8-static", "int8-dynamic"


def artifact_of(run):
    return run.prepared.system.model.model


def directly(path, x):
    return ort.InferenceSession(path).run(None, {"x": x})[0]


def initializers(path):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


@pytest.fixture
def linear():
    """A linear model and 60 samples for it. Returns its settings, weights and samples."""
    weight = onnx_files.linear(Path("m.onnx"))
    x = np.random.default_rng(1).uniform(size=(60, 64)).astype(np.float32)
    np.savez("data.npz", x=x, labels=(x @ weight).argmax(1))
    return {"model": "m.onnx", "dataset": "arrays", "data_dir": "data.npz"}, weight, x


@pytest.mark.parametrize("mode", [DYNAMIC, STATIC])
def test_the_file_has_int8_weights_and_nearly_the_same_answers(linear, mode):
    settings, weight, x = linear
    run = PreparedRun(**settings, quantize=mode, dtype="float32")
    path = artifact_of(run).path
    assert (run.prepared.system.backend, run.prepared.dtype) == ("onnxruntime", "int8")
    assert [w.dtype for w in initializers(path).values() if w.size == weight.size] == [np.int8]
    found = run.load().agent.predict([x])[0]
    np.testing.assert_array_equal(found, directly(path, x))
    assert 1e-4 < np.abs(found - x @ weight).max() < 0.3


@pytest.mark.parametrize("mode", [DYNAMIC, STATIC])
def test_a_small_model_with_external_weights_is_quantized(linear, mode):
    settings, weight, x = linear
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="m.data")
    path = artifact_of(PreparedRun(**settings, quantize=mode)).path
    assert 1e-4 < np.abs(directly(path, x) - x @ weight).max() < 0.3


def test_only_the_held_out_items_set_the_range(linear):
    settings, _, x = linear
    held = list(PreparedRun(**settings, calibration_count=6).prepared.held_out_items)
    assert [index // 10 for index in held] == list(range(6))
    data = np.full_like(x, 1000)
    data[held] = np.linspace(0, 2.55, 64)
    np.savez("data.npz", x=data)
    run = PreparedRun(**settings, quantize=STATIC, calibration_count=6)
    assert initializers(artifact_of(run).path)["x_scale"] == pytest.approx(0.01)


def test_the_cache_follows_the_calibration_data_and_not_the_count(linear):
    settings, _, x = linear
    first = artifact_of(PreparedRun(**settings, quantize=STATIC)).path
    assert artifact_of(PreparedRun(**settings, quantize=STATIC, count=5)).path == first
    np.savez("data.npz", x=2 * x)
    assert artifact_of(PreparedRun(**settings, quantize=STATIC)).path != first


def test_a_calibration_dir_holds_nothing_out_and_must_be_other_data(linear):
    settings, _, x = linear
    np.savez("other.npz", x=np.tile(np.linspace(0, 5.1, 64, dtype=np.float32), (4, 1)))
    run = PreparedRun(**settings, quantize=STATIC, calibration_dir="other.npz")
    assert (run.prepared.sample_count, run.prepared.held_out_items) == (60, ())
    assert initializers(artifact_of(run).path)["x_scale"] == pytest.approx(0.02)
    np.savez("copy.npz", x=x[20:30])
    with pytest.raises(InputError, match="10 of the 10 calibration samples are also"):
        PreparedRun(**settings, quantize=STATIC, calibration_dir="copy.npz")


def test_synthetic_calibration_is_announced(linear):
    assert "answers mean nothing" in PreparedRun("m.onnx", quantize=STATIC).notes


def test_a_fixed_batch_is_filled_for_calibration(linear):
    onnx_files.linear(Path("m.onnx"), batch=4)
    assert PreparedRun(**linear[0], quantize=STATIC, calibration_count=6).prepared.dtype == "int8"


@pytest.mark.parametrize("mode", [DYNAMIC, STATIC])
def test_a_model_with_nothing_to_quantize_is_refused(mode):
    onnx_files.from_text(Path("m.onnx"), "(float[N, 4] x) => (float[N, 4] y) {y = Relu(x)}")
    with pytest.raises(InputError, match=r"has no .* to quantize"):
        PreparedRun("m.onnx", quantize=mode)


@pytest.mark.parametrize(("mode", "is_noted"), [(DYNAMIC, True), (STATIC, False)])
def test_convolutions_keep_their_layer_and_are_noted_if_float32(tmp_path, mode, is_noted):
    nodes = [
        helper.make_node("Conv", ["x", "kernel"], ["a"], "stem/Conv"),
        helper.make_node("Flatten", ["a"], ["b"]),
        helper.make_node("MatMul", ["b", "w"], ["y"]),
    ]
    weights = {"kernel": np.ones((8, 1, 3, 3), np.float32), "w": np.eye(8, dtype=np.float32)}
    inputs, outputs = [("x", TensorProto.FLOAT, ["batch", 1, 3, 3])], [("y", TensorProto.FLOAT)]
    onnx_files.save(Path("m.onnx"), nodes, inputs, outputs, weights)
    run = PreparedRun("m.onnx", quantize=mode)
    assert ("1 of its convolutions stay in float32" in run.notes) == is_noted
    profiler = run.load().agent.operator_profiler(tmp_path)
    with profiler.capture() as predict:
        predict([np.ones((1, 1, 3, 3), np.float32)])
    found = [(op.name, op.scopes) for op in profiler.results().operators if "Conv" in op.name]
    assert found == [("Conv" if is_noted else "QLinearConv", ("stem",))]


def test_a_quantized_file_says_int8_however_large_its_float_table():
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("MatMul", ["rows", "w"], ["y"]),
    ]
    weights = {"table": np.ones((1000, 8), np.float32), "w": np.eye(8, dtype=np.float32)}
    inputs, outputs = [("ids", TensorProto.INT64, ["batch"])], [("y", TensorProto.FLOAT)]
    onnx_files.save(Path("m.onnx"), nodes, inputs, outputs, weights)
    path = artifact_of(PreparedRun("m.onnx", quantize=DYNAMIC)).path
    assert PreparedRun(path).prepared.dtype == "int8"
    with pytest.raises(InputError, match="quantized to int8 already"):
        PreparedRun(path, quantize=STATIC)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "pytorch"}, "pytorch has no --quantize int8-static; use --backend onnxr"),
        ({"backend": "openvino", "quantize": DYNAMIC}, "use --backend onnxruntime$"),
        ({"dtype": "bfloat16"}, "starts from float32"),
        ({"device": "cuda"}, "for the CPU"),
        ({"model": "gpt2"}, "cannot run gpt2"),
        ({"calibration_dir": "."}, "digits reads no files"),
    ],
)
def test_what_cannot_be_quantized_is_refused_before_any_work(settings, message):
    with pytest.raises(InputError, match=message):
        plan_run(check_settings(**{"model": "digits-mlp", "quantize": STATIC} | settings))


def test_holding_out_every_item_is_refused(linear):
    with pytest.raises(InputError, match="leaves none"):
        PreparedRun(**linear[0], calibration_count=60)


def test_draws_skip_held_out_samples_and_items_stay_whole():
    assert skipping((0, 3, 4), (), 4) == (1, 2, 5, 6)
    assert skipping((0, 3, 4), (1, 3), 2) == (2, 6)
    assert samples_of([0, 2], item_ends=[2, 3, 6]) == (0, 1, 3, 4, 5)


def contenders(models, backends=(), vary=()):
    plans = plan_contenders(models, backends, list(map(parse_vary, vary)), {}, {}).values()
    return [(p.backend, p.settings.quantize, p.settings.calibration_count) for p in plans]


def test_contenders_share_their_held_out_items():
    vary = [f"quantize=none,{STATIC}"]
    pair = [("onnxruntime", "none", 32), ("onnxruntime", STATIC, 32)]
    assert contenders(["digits-mlp"], vary=vary) == pair
    with_pytorch = contenders(["digits-mlp"], ["pytorch", "onnxruntime"], vary)
    assert with_pytorch == [("pytorch", "none", 32), *pair]
    Path("m.toml").write_text(f'base = "digits-mlp"\nquantize = "{STATIC}"\ncalibration_count = 9')
    with_manifest = contenders(["digits-mlp", "m.toml"])
    assert with_manifest == [("pytorch", "none", 9), ("onnxruntime", STATIC, 9)]


@pytest.mark.parametrize("mode", [DYNAMIC, STATIC])
def test_quantized_operators_keep_their_layers(tmp_path, mode):
    profiler = PreparedRun("digits-mlp", quantize=mode).load().agent.operator_profiler(tmp_path)
    with profiler.capture() as predict:
        predict([held_out_digits()[0]])
    products = [op for op in profiler.results().operators if re.search("MatMul|Gemm", op.name)]
    assert [op.scopes for op in products] == [("fc1",), ("fc2",), ("fc3",)]
    assert not {op.name for op in products} & {"MatMul", "Gemm", "FusedGemm"}


@pytest.mark.slow
def test_a_run_scores_only_the_other_items(cli):
    done = cli(
        *("run", "digits-mlp", "--quantize", STATIC, "--calibration-count", 40, "--count", 100),
        *("--mode", "accuracy", "--out", "out"),
    )
    assert "digits-mlp on onnxruntime (cpu, int8-static, " in done.out
    run = spanbench.load("out")
    held = run.config["held_out_items"].value
    expected = [index for index in range(360) if index not in held][:100]
    answers = {index: answer[0] for index, answer in responses("out")}
    assert (len(held), sorted(answers), run.config["dtype"].value) == (40, expected, "int8")
    pixels, labels = held_out_digits()
    path = artifact_of(PreparedRun("digits-mlp", quantize=STATIC, calibration_count=40)).path
    session = ort.InferenceSession(path)
    classes = session.run(None, {session.get_inputs()[0].name: pixels[expected]})[0].argmax(1)
    assert [answers[index] for index in expected] == classes.tolist()
    assert run.accuracy.metrics["top1"] == pytest.approx(100 * np.mean(classes == labels[expected]))


@pytest.mark.slow
@pytest.mark.full
def test_a_sweep_scores_every_cell_on_the_same_items(cli):
    flags = ("--mode", "both", "--duration", 0.05, "--trace-level", "none", "--out", "out")
    assert cli("sweep", "digits-mlp", "--vary", f"quantize=none,{STATIC}", *flags).status == 0
    first, second = ([i for i, _ in responses(cell)] for cell in Path("out/cells").iterdir())
    assert (len(first), sorted(first)) == (328, sorted(second))


@pytest.mark.slow
@pytest.mark.full
def test_a_static_run_can_be_a_stored_baseline_and_be_audited(cli):
    flags = ("--quantize", STATIC, "--dtype", "float32", "--duration", 0.05, "--mode", "both")
    assert cli("run", "digits-mlp", *flags, "--out", "base").status == 0
    assert "TEST01" in cli("audit", "base").out
    assert json.loads(Path("base/audit/TEST01/verdict.json").read_text())["checks"]
    cli("compare", "base", "digits-mlp", "--quantize", "none", "--rounds", 1, "--out", "out")
    (log,) = Path("out").rglob("accuracy/mlperf_log_accuracy.json")
    assert sorted(dict(responses(log.parents[1]))) == sorted(dict(responses("base")))


@pytest.mark.full
def test_a_question_is_held_out_with_all_of_its_windows():
    run = PreparedRun(
        "distilbert-squad",
        backend="onnxruntime",
        data_dir=real_data("squad"),
        calibration_count=100,
    )
    windows, prepared = run.load().dataset.windows, run.prepared
    held = set(prepared.held_out_items)
    assert len(prepared.held_out_samples) > len(held) == 100
    assert list(prepared.system.drawn) == [
        n for n, w in enumerate(windows) if w.question not in held
    ]
