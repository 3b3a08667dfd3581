from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import spanbench
from tests import model_files
from tests.span_tree import Tree
from tests.support import brief, held_out_digits, responses, saved_outputs, write_images

pytestmark = pytest.mark.slow
TRACED = {"trace_level": "library", "trace_queries": 20}


def test_xnnpack_predicts_as_numpy_does_and_shows_its_operators(cli):
    expected = spanbench.run("digits-mlp", backend="numpy", mode="accuracy")
    run = spanbench.run(
        "digits-mlp", backend="executorch", mode="both", **brief("Server"), **TRACED
    )
    assert {i: a[0] for i, a in responses(run.folder)} == {
        i: a[0] for i, a in responses(expected.folder)
    }
    tree = Tree(run, slack_ns=5_000)
    for predict in tree.of_kind("predict"):
        delegate, *inside = sorted(tree.below(predict), key=lambda span: span["start_ns"])
        assert delegate["name"] == "DELEGATE_CALL"
        assert [(op["name"][:15], op["parent_id"]) for op in inside] == [
            ("Fully Connected", delegate["span_id"])
        ] * 3
    assert "Fully Connected" in cli("show", run.folder, "--by", "op").out
    assert "Framework tax" in cli("show", run.folder, "--by", "tax").out


@pytest.mark.full
def test_portable_operators_are_under_their_layers_and_memory_is_planned(cli):
    flags = "--backend executorch --option delegate=portable --duration 0.1 --out run"
    done = cli(
        "run", "digits-mlp", *flags.split(), "--trace-level", "library", "--trace-queries", 5
    )
    assert (done.status, "warning" in done.err) == (0, False)
    run = spanbench.load("run")
    found = Counter((op["layer"], op["name"]) for op in Tree(run, slack_ns=5_000).of_kind("op"))
    assert found == {
        **{(f"fc{n}", op): 5 for n in (1, 2, 3) for op in ("permute_copy.out", "addmm.out")},
        **{(f"relu{n}", "relu.out"): 5 for n in (1, 2)},
    }
    # It holds a transposed copy of the largest weight, and little else.
    assert 1 <= run.performance.planned_memory_bytes / (128 * 64 * 4) < 1.5
    assert "Planned at export" in cli("show", "run", "--by", "memory").out


@pytest.mark.full
@pytest.mark.parametrize(("dynamic", "padded"), [(True, []), (False, [4])])
def test_a_pte_file_runs_within_the_batch_that_it_was_planned_for(dynamic, padded):
    path = model_files.pte(Path(), dynamic)
    run = spanbench.run(path, dataset="digits", **brief("Offline"))
    config = {name: setting.value for name, setting in run.config.items()}
    assert (config["backend"], config["dtype"]) == ("executorch", "float32")
    assert (config["max_batch_size"], config["padded_batch_sizes"]) == (4, padded)
    expected = held_out_digits()[0][:1] @ model_files.WEIGHT
    np.testing.assert_allclose(saved_outputs(run.folder)["sample0_output0"], expected, atol=1e-4)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(spanbench.InputError, match="cut off"):
        spanbench.run(path)


@pytest.mark.full
def test_an_exported_program_and_a_range_of_lengths_are_lowered():
    settings = {"backend": "executorch", "duration": 0.1}
    run = spanbench.run(model_files.pt2(Path()), trust_code=True, dataset="digits", **settings)
    expected = held_out_digits()[0][:1] @ model_files.WEIGHT
    np.testing.assert_allclose(saved_outputs(run.folder)["sample0_output0"], expected, atol=1e-4)
    Path("m.py").write_text("import torch\ndef make(): return torch.nn.Linear(3, 2)")
    run = spanbench.run("m.py:make", inputs="x:2-9x3:float32", **settings)
    assert len({output.shape for output in saved_outputs(run.folder).values()}) > 1


CONVOLUTION = """
import torch

def make():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 32), torch.nn.Flatten())
"""


@pytest.mark.full
def test_images_that_are_transposed_in_memory_get_pytorchs_answers():
    Path("m.py").write_text(CONVOLUTION)
    write_images(Path("images"), 4)
    settings = {"dataset": "folder", "data_dir": "images", "inputs": "x:3x32x32:float32"}
    expected, found = (
        saved_outputs(spanbench.run("m.py:make", backend=name, duration=0.1, **settings).folder)
        for name in ("pytorch", "executorch")
    )
    np.testing.assert_allclose(found["sample0_output0"], expected["sample0_output0"], atol=1e-4)


@pytest.mark.full
def test_a_pte_file_that_was_exported_channels_last_gets_its_inputs_in_that_order():
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    model, x = torch.nn.Conv2d(3, 4, 3).eval(), torch.rand(1, 3, 8, 8)
    graph = torch.export.export(model, (x.contiguous(memory_format=torch.channels_last),))
    lowered = to_edge_transform_and_lower(graph, partitioner=[XnnpackPartitioner()])
    Path("m.pte").write_bytes(lowered.to_executorch().buffer)
    np.save("x.npy", x.numpy())

    run = spanbench.run("m.pte", dataset="arrays", data_dir="x.npy", duration=0.1)

    found = saved_outputs(run.folder)["sample0_output0"]
    np.testing.assert_allclose(found, model(x).detach(), atol=1e-4)
