from pathlib import Path

import pytest

from spanbench.conf.sweep import build_grid, read_request
from spanbench.errors import InputError
from spanbench.workflows.sweep.estimate import remaining_s
from spanbench.workflows.sweep.grid import Sweep
from tests.support import ROOT


def grid(model, *vary, **flags):
    return build_grid(read_request(str(model), vary, flags))


def sweep_file(text):
    Path("plans").mkdir(exist_ok=True)
    Path("plans/sweep.toml").write_text(text)
    return "plans/sweep.toml"


def test_the_example_is_three_batch_sizes_by_four_lengths():
    cells = grid(ROOT / "examples/gpt2-sweep/sweep.toml").cells
    assert [(cell.settings.max_batch_size, cell.settings.inputs[0].shape) for cell in cells] == [
        (batch, (length,)) for batch in (1, 4, 8) for length in (128, 256, 512, 1024)
    ]
    assert cells[0].settings.model == f"{ROOT}/examples/gpt2-sweep/model.py:small"


def test_a_file_says_what_flags_do_with_paths_counted_from_its_folder():
    file = sweep_file(
        'model = "m.onnx"\nuser-conf = "u.conf"\ninput = "x:4:float32"\n'
        'option = { channels_last = true, weights = "w.pt" }\n'
        "[vary]\noption.compile = [false, true]\nRate = [10, 20.5]"
    )
    plans = Path("plans").absolute()
    assert grid(file) == grid(
        plans / "m.onnx",
        *("option.compile=false,true", "qps=10,20.5"),
        user_conf=plans / "u.conf",
        inputs=["x:4:float32"],
        options={"channels_last": "true", "weights": str(plans / "w.pt")},
    )


def test_flags_override_a_file():
    file = sweep_file(
        'model = "digits-mlp"\nduration = 5\nthreads = 4\n[vary]\nbatch = [1, 2]\ndtype = ["fp16"]'
    )
    found = grid(file, "batch=8", "threads=1,2", duration=1, dtype="fp32", trust_code=False)
    assert found.axes == {"batch": ["8"], "threads": ["1", "2"]}
    assert (found.shared.duration, found.shared.dtype) == (1, "float32")


def test_a_manifest_is_a_model_and_not_a_sweep_file():
    file = sweep_file('[sources.default]\ndefinition = "digits-mlp"')
    assert grid(file, "threads=1").cells[0].settings.model == file


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[vary]\nbatch = [1]", "model ="),
        ('[vary]\nmodel = "m"', "vary.model.*list"),
        ('model = "m"\nthreads = [1, 2]', r"threads.*\[vary\]"),
        ('model = "m"\nbatch = [1, 2]', r"batch.*\[vary\]"),
        ('model = "m"\nduraton = 1', "'duration'"),
        ('model = "m"\nduration = -1', "duration.*0"),
        ('model = "m"\nvary = 3', "vary.*table"),
        ('model = "m"\n[vary]\nbatch = []', "vary.batch"),
        ('model = "m"\n[vary]\nbatch = [[1]]', r"batch.*\[1\]"),
        ('model = "m"\n[vary]\nbacth = [1]', "'batch'"),
        ("model = 3\n[vary]\nbatch = [1]", "(?i:model)"),
        ('model = "m\n', "TOML"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(text, message):
    with pytest.raises(InputError, match=rf"plans/sweep\.toml.*{message}"):
        grid(sweep_file(text))


@pytest.mark.parametrize(
    ("vary", "flags", "message"),
    [
        ([], {}, "--vary"),
        (["dtype=fp32,float32"], {}, "dtype=fp32,float32"),
        (["threads=1", "threads=2"], {}, "threads.*twice"),
        (["batch=1", "max-batch-size=2"], {}, "batch.*max_batch_size"),
        (["batch=1,2"], {"max_batch_size": 4}, "batch.*flag"),
        (["option.a=1,2"], {"options": {"a": "3"}}, "option.a.*flag"),
        ([f"{key}={','.join(map(str, range(1, 102)))}" for key in ("batch", "qps")], {}, "10,201"),
        (["backend=numpy,pytroch"], {}, "backend=pytroch: .*'pytorch'"),
        (["threads=1,2"], {"dataset": "digts"}, "^(?!--vary).*digts"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(vary, flags, message):
    with pytest.raises(InputError, match=message):
        Sweep(read_request("digits-mlp", vary, flags))
    assert not Path("runs").exists()


def test_only_server_passes_the_bound_to_loadgen():
    found = grid("m", "scenario=Server,Offline", max_latency_ms=7)
    assert [cell.settings.max_latency_ms for cell in found.cells] == [7, None]
    assert found.bounds_ms["max_latency_ms"] == 7


def test_the_default_folder_follows_the_model_settings_and_keys_but_not_the_values():
    def folder(*vary, **flags):
        return Sweep(read_request("digits-mlp", vary, {"backend": "numpy"} | flags)).folder

    first = folder("batch=1,2", "threads=1")
    assert first == folder("threads=1,2", "batch=8", timeout=5, max_latency_ms=3, workers=1)
    assert first != folder("batch=1,2", "threads=1", duration=1)
    assert first != folder("batch=1,2")


def test_the_estimate_learns_from_finished_cells_and_counts_the_nodes():
    assert remaining_s([10, 10, 10, 10], [], cells_at_once=1) == 40
    assert remaining_s([10, 10, 10, 10], [5, 5, 500], cells_at_once=2) == 30
    assert remaining_s([10], [], cells_at_once=8) == 10
