import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

from spanbench.conf.inputs import parse_input
from spanbench.conf.source import Source
from spanbench.datasets.base import DatasetRequest
from spanbench.datasets.synthetic import Synthetic
from spanbench.errors import InputError
from spanbench.models.fetch import fetch
from spanbench.models.signature import apply_given_inputs
from tests import model_files as files
from tests.support import load_in_process, result_in, saved_outputs

pytestmark = pytest.mark.slow

TRUST, SHAPE = ["--trust-code"], ["--input", "x:64:float32"]
KINDS = [
    (files.onnx, "onnxruntime", []),
    (files.ort, "onnxruntime", []),
    (files.tflite, "litert", []),
    (files.pt2, "pytorch", TRUST),
    (files.torchscript, "pytorch", TRUST + SHAPE),
    (files.torch_pickle, "pytorch", TRUST + SHAPE),
    (files.saved_model, "tensorflow", []),
    (files.keras_file, "tensorflow", []),
    (files.frozen_graph, "tensorflow", []),
    (files.jax_export, "jax", []),
]


def each_kind(always=None):
    """If `always` is given, the other kinds run only in `make test-full`."""
    marks = {k[0]: [pytest.mark.full] if always and k[0] not in always else [] for k in KINDS}
    kinds = [pytest.param(*k, id=k[0].__name__, marks=marks[k[0]]) for k in KINDS]
    return pytest.mark.parametrize(("make", "backend", "flags"), kinds)


def read(path, trust_code=False):
    return fetch(Source(file=str(path)), trust_code)


@each_kind(always=[files.onnx, files.tflite, files.pt2])
def test_a_file_runs_on_its_own_backend_and_computes_what_was_saved(
    cli, tmp_path, make, backend, flags
):
    done = cli(
        "run", make(tmp_path), *flags, "--scenario", "Offline", "--duration", 0.1, "--out", "out"
    )
    assert done.status == 0, done.err
    config = result_in("out")["config"]
    assert (config["backend"]["value"], config["dtype"]["value"]) == (backend, "float32")
    assert config["max_batch_size"]["value"] == (16 if make is files.pt2 else 32)
    (sample,) = Synthetic(DatasetRequest(inputs=(parse_input("x:64:float32"),))).load(1)
    np.testing.assert_allclose(
        saved_outputs("out")["sample1_output0"][0], sample @ files.WEIGHT, atol=1e-5
    )


@each_kind()
def test_a_truncated_file_gets_one_clear_line(tmp_path, make, backend, flags):
    path = make(tmp_path)
    file = path / "saved_model.pb" if path.is_dir() else path
    os.truncate(file, file.stat().st_size * 2 // 3)
    with pytest.raises(InputError, match=rf"^[^\n]*{path.name}[^\n]*cut off[^\n]*$"):
        read(path, trust_code=True)


@pytest.mark.parametrize("make", [make for make, _, flags in KINDS if "--input" not in flags])
def test_a_wrong_shape_gets_one_clear_line(tmp_path, make):
    declared = read(make(tmp_path), trust_code=True).inputs
    with pytest.raises(InputError, match=r"^[^\n]*:64:float32.*x:63:float32[^\n]*$"):
        apply_given_inputs(declared, (parse_input("x:63:float32"),))


def test_a_wrong_shape_for_a_file_with_no_signature_gets_one_line(cli, tmp_path):
    done = cli("run", files.torchscript(tmp_path), *TRUST, "--input", "x:63:float32")
    assert done.status == 1
    assert "1x63 float32" in done.error
    assert "cannot be multiplied" in done.error


def open_pt2(folder):
    import torch

    shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},)
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(2, 5),), dynamic_shapes=shapes)
    torch.export.save(program, folder / "m.pt2")
    return folder / "m.pt2"


def open_keras(folder):
    import keras

    keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(2)]).save(folder / "m.keras")
    return folder / "m.keras"


def open_jax(folder):
    import jax

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, length"), np.float32)
    (folder / "m.jax").write_bytes(jax.export.export(jax.jit(jax.nn.relu))(spec).serialize())
    return folder / "m.jax"


@pytest.mark.parametrize(
    "make",
    [
        open_pt2,
        open_keras,
        open_jax,
        *(lambda folder, s=s: files.frozen_graph(folder, s) for s in (None, (None, None))),
    ],
)
def test_an_unresolved_axis_gets_an_input_flag_to_copy(tmp_path, make):
    declared = read(make(tmp_path), trust_code=True).inputs
    with pytest.raises(InputError, match="--input ") as error:
        Synthetic(DatasetRequest(inputs=declared))
    example = parse_input(str(error.value).split()[-1])
    assert len(Synthetic(DatasetRequest(inputs=apply_given_inputs(declared, (example,)))))


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("mark").absolute(),)


def test_nothing_is_unpickled_without_consent(cli):
    with zipfile.ZipFile("m.pt", "w") as archive:
        archive.writestr("m/data.pkl", pickle.dumps(LeavesAMark()))
        archive.writestr("m/version", "3")
    done = cli("run", "m.pt", *SHAPE)
    assert (done.status, Path("mark").exists()) == (2, False)
    assert "--trust-code" in done.error
    assert "not a model" in cli("run", "m.pt", *SHAPE, *TRUST).error
    assert Path("mark").exists()


def keras_with_a_lambda(folder):
    import keras

    keras.Sequential([keras.Input((4,)), keras.layers.Lambda(lambda x: x * 2, (4,))]).save(
        folder / "m.keras"
    )
    return folder / "m.keras"


def graph_that_writes_a_file(folder):
    import tensorflow as tf

    with tf.Graph().as_default() as graph, tf.control_dependencies([tf.io.write_file("mark", "")]):
        tf.identity(tf.compat.v1.placeholder(tf.float32, (None, 4)))
    (folder / "m.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return folder / "m.pb"


@pytest.mark.parametrize(
    "make", [files.pt2, files.torchscript, keras_with_a_lambda, graph_that_writes_a_file]
)
def test_a_file_that_can_run_code_opens_only_with_consent(tmp_path, make):
    with pytest.raises(InputError, match="--trust-code"):
        read(make(tmp_path))
    assert read(make(tmp_path), trust_code=True).fingerprint


@pytest.mark.parametrize("name", ["m.keras", "m"])
def test_a_keras_models_several_inputs_and_outputs_keep_their_places(tmp_path, name):
    import keras

    inputs = {key: keras.Input((2,), name=key, dtype="int32") for key in ("right", "left")}
    model = keras.Model(inputs, [inputs["left"] - inputs["right"], inputs["left"] * 2])
    (model.save if name.endswith("keras") else model.export)(tmp_path / name)
    artifact = read(tmp_path / name)
    values = {"left": np.int32([[7, 5]]), "right": np.int32([[1, 2]])}
    outputs = load_in_process("tensorflow", artifact).predict(
        [values[s.name] for s in artifact.inputs]
    )
    assert [output.tolist() for output in outputs] == [[[6, 3]], [[14, 10]]]


@pytest.mark.parametrize("layer", ["Dropout", "BatchNorm1d"])
def test_a_program_exported_in_training_mode_is_refused(layer):
    import torch

    module = torch.nn.Dropout() if layer == "Dropout" else torch.nn.BatchNorm1d(4)
    for name, training in (("train.pt2", True), ("eval.pt2", False)):
        torch.export.save(torch.export.export(module.train(training), (torch.ones(2, 4),)), name)
    assert read("eval.pt2", trust_code=True).batch_size == 2
    with pytest.raises(InputError, match="training mode"):
        read("train.pt2", trust_code=True)
