import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import spanbench
from spanbench.cli.mlharness_flags import parse_flags
from spanbench.errors import InputError
from spanbench.workflows.mlharness.translate import translate
from tests import articles, volumes
from tests.coco_files import write_coco
from tests.support import ROOT, factory, logged, mxnet_python, real_data
from tests.tracer.export.receivers import otlp_http


@pytest.fixture(autouse=True)
def data_dir_is_here(monkeypatch):
    monkeypatch.setenv("DATA_DIR", ".")


def translated(line):
    return shlex.join(translate(parse_flags(shlex.split(line))).run)


def accuracy_text():
    assert json.loads(Path("logs/mlperf_log_accuracy.json").read_text())
    return Path("logs/accuracy.txt").read_text()


def test_with_no_flags_it_scores_gpt_j_on_all_of_cnn():
    assert translated("") == (
        "run gptj --dataset cnn --data-dir . --scenario SingleStream --mode accuracy "
        "--max-batch-size 1 --out logs/run-1"
    )


@pytest.mark.parametrize(
    ("flags", "has", "lacks"),
    [
        ("--accuracy False", "--mode performance --max-batch-size 1 --rules mlperf", "--duration"),
        ("--accuracy ''", "--mode performance", "accuracy"),
        ("--accuracy", "--mode accuracy", "performance"),
        ("--count 0", "--data-dir", "--count"),
        ("--count=5 --max_batch 8", "--count 5", "--max-batch-size 1"),
        ("--accuracy false --time 2 --qps 0.5", "--duration 2.0 --qps 0.5", "--rules"),
        ("--scenario Server --max_latency 0.0155", "--max-latency-ms 15.5", "--qps"),
        ("--scenario Server --time 5", "--max-latency-ms 15.0", "--rules"),
        ("--scenario Server --find_peak_performance", "--mode performance --find-peak", "both"),
        ("--find_peak_performance false", "--mode accuracy", "--find-peak"),
        ("--scenario MultiStream --samples_per_query 4", "--samples-per-query 4", "Single"),
        ("--use_gpu 1 --gpu_id 2", "--device cuda:2", "cpu"),
        ("--use_gpu 0 --gpu_id 2", "--device cpu", "cuda"),
        ("--trace_level FULL_TRACE --gpu_trace true", "--trace-level full", "--export"),
        ("--trace_level FULL_TRACE --gpu_trace false", "--trace-level library", "full"),
        ("--trust-code", "--trust-code", "--rules"),
        ("--dataset_path images", "--data-dir images", "--data-dir ."),
        ("--use_inv_map --task anything", "--option use_inv_map=true", "anything"),
    ],
)
def test_a_flag_becomes_its_equal(flags, has, lacks):
    line = translated(f"--model_name resnet50 {flags}")
    assert has in line
    assert lacks not in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--accuracy maybe", "--accuracy.*maybe"),
        ("--count -1", "--count.*-1"),
        ("--batch 2", "--batch"),
        ("--model_name mlcommons_resnet_50_v1_5", "resnet50_v1.onnx"),
        ("--config_file true", "config.json"),
        ("--security_check --trust-code", "--security_check.*--trust-code"),
        ("--model_path gone.yml", "gone.yml"),
        ("--mlperf_conf gone.conf", "gone.conf"),
        (f"--model_name {factory('identity')} --security_check true", "--security_check.*code"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(InputError, match=message):
        translated(flags)


def test_the_security_check_refuses_a_pickle_that_otherwise_runs():
    Path("m.pt2").touch()
    assert "--trust-code" in translated("--model_name m.pt2 --dataset digits")
    with pytest.raises(InputError, match="pickle"):
        translated("--model_name m.pt2 --dataset digits --security_check true")
    Path("m.onnx").touch()
    assert "--trust-code" not in translated("--model_name m.onnx --security_check true")


def write_c3sr_manifest(name):
    Path("model.yml").write_text(
        f"name: {name}\nmodel:\n    graph_path: https://models.invalid/net.onnx\n"
        "preprocess: |\n  def preprocess(ctx, data):\n    name: other\n"
    )


def test_c3srs_manifests_choose_the_model_and_the_data_and_keep_its_defaults():
    line = "--dataset_path sets/squad.yml --backend onnxruntime --model_path model.yml"
    write_c3sr_manifest("BERT")
    assert translated(line).startswith(
        "run bert-large --backend onnxruntime --device cpu --dataset squad --data-dir . "
        "--scenario SingleStream --mode performance"
    )
    assert "bert-large" in translate(parse_flags(line.split())).notes[0]
    write_c3sr_manifest("MLCommons_ResNet_50_v1.5")
    with pytest.raises(InputError, match=r"resnet50_v1\.onnx"):
        translated(line)
    write_c3sr_manifest("Mine")
    with pytest.raises(InputError, match=r"net\.onnx"):
        translated(line)
    Path("net.onnx").touch()
    for flags in (line, "--model_path net.onnx --backend onnxruntime --dataset squad"):
        assert re.match(r"run net\.onnx .*--mode accuracy", translated(f"{flags} --accuracy"))


@pytest.mark.parametrize("text", ["", "name: [", "- name", "name: x\nmodel: y"])
def test_a_broken_c3sr_manifest_is_named(text):
    Path("model.yml").write_text(text)
    with pytest.raises(InputError, match=r"model\.yml.*graph_path"):
        translated("--model_path model.yml")


@pytest.mark.slow
def test_the_logs_are_published_if_scoring_fails_and_not_if_the_pass_does(cli):
    np.savez("d.npz", x=np.zeros((3, 2), np.float32), expected=np.zeros((3, 2), np.float32))
    flags = ("mlharness", "--dataset", "arrays", "--dataset_path", "d.npz", "--model_name")
    write_coco()
    Path("m.toml").write_text("""
        inputs = ["image:300x300x3:uint8"]
        sources.default.factory = "m.py:make"
        detection = {outputs = ["count", "boxes", "scores", "labels"], box_order = "yxyx"}
    """)
    Path("m.py").write_text(
        "import numpy as np\ndef make():\n    return lambda x: "
        "(np.ones(1) * np.nan, np.ones((1, 1, 4)), np.ones((1, 1)), np.ones((1, 1)))"
    )
    assert cli("mlharness", "--dataset", "coco", "--model_name", "m.toml").status == 1
    assert len(json.loads(Path("logs/mlperf_log_accuracy.json").read_text())) == 2
    assert logged(".", "logs")["qsl_reported_total_count"] == 2
    assert cli(*flags, factory("raises_in_accuracy")).status == 1
    assert not Path("logs/mlperf_log_accuracy.json").exists()


def test_a_home_folder_and_decoding_options_work_as_they_do_for_run(monkeypatch):
    monkeypatch.setenv("HOME", "/home/x")
    Path("config.json").write_text('{"max_new_tokens": 8}')
    line = translated("--model_name hf:a/b --config_file true --log_dir=~/logs")
    assert line.endswith("--option max_new_tokens=8 --out /home/x/logs/run-1")


def test_only_what_mlperf_conf_changes_is_applied_and_user_conf_beats_it():
    Path("mlperf.conf").write_text(
        "*.SingleStream.target_latency = 10\n*.SingleStream.min_duration = 5000\n"
        "resnet50.SingleStream.min_query_count = 99"
    )
    Path("user.conf").write_text("*.*.min_query_count = 70")
    line = translated("--model_name resnet50 --mlperf_conf mlperf.conf --user_conf user.conf")
    assert "--user-conf logs/run-1.conf" in line
    assert Path("logs/run-1.conf").read_text() == (
        "*.SingleStream.min_duration = 5000\n*.SingleStream.min_query_count = 70\n"
    )


@pytest.mark.slow
def test_performance_on_jax_replaces_the_logs_and_sends_and_saves_its_trace(cli, monkeypatch):
    Path("logs").mkdir()
    Path("logs/accuracy.txt").write_text("an earlier run's")
    with otlp_http() as receiver:
        host, _, port = receiver.url.rpartition(":")
        monkeypatch.setenv("tracer_HOST", host)
        monkeypatch.setenv("tracer_PORT", port)
        done = cli(
            *("mlharness", "--model_name", "digits-mlp", "--backend", "jax", "--use_gpu", 0),
            *("--accuracy", "false", "--time", 0.2, "--count", 10),
            *("--trace_level", "FRAMEWORK_TRACE", "--save_trace_result", "true"),
        )
    assert done.status == 0
    assert done.out.startswith("Equivalent: spanbench run digits-mlp --backend jax --device cpu")
    log = logged(".", "logs")
    assert (log["result_validity"], log["qsl_reported_total_count"]) == ("VALID", 10)
    assert log["result_query_count"] >= 64
    assert not Path("logs/accuracy.txt").exists()
    saved = [json.loads(each) for each in Path("trace_result.txt").read_text().split("\n\n")[:-1]]
    assert len(saved) == len(receiver.spans) == spanbench.load("logs/run-1").trace.spans
    by_id = {span["context"]["span_id"]: span for span in saved}
    layer = next(span for span in saved if span["name"] == "fc3")
    assert by_id[layer["parent_id"]]["name"] == "predict"


@pytest.mark.slow
def test_an_invalid_run_exits_3_and_a_missing_gpu_2(cli):
    flags = ("mlharness", "--model_name", "digits-mlp", "--backend", "numpy", "--accuracy", "")
    done = cli(*flags, "--scenario", "Server", "--time", 0.1, "--qps", 5000, "--max_latency", 1e-9)
    assert (done.status, logged(".", "logs")["result_validity"]) == (3, "INVALID")
    assert cli(*flags, "--use_gpu", 1).status == 2
    assert not Path("logs/mlperf_log_detail.txt").exists()
    assert "--scenario Server" in cli(*flags, "--find_peak_performance").error


@pytest.mark.full
def test_brats_on_pytorch(cli):
    volumes.write_raw_cases(".")
    Path("m.toml").write_text(
        f'inputs = ["x:4x8x12x44:float32"]\nsources.default.factory = "{volumes.__file__}:network"'
    )
    flags = "--dataset brats2019 --backend pytorch --model_name m.toml --scenario Offline"
    done = cli("mlharness", *flags.split())
    assert done.status == 0
    assert accuracy_text() == volumes.LINE + "\n"
    assert done.out.splitlines()[-1] == volumes.LINE


@pytest.mark.full
def test_cnn_on_pytorch_with_a_config_file(cli):
    articles.write_articles(("cat sat", "cat sat"), ("dogs ran far", "dogs ran far"))
    Path("m.toml").write_text(f"""
        sources.default.factory = "{ROOT / "tests/language_factories.py"}:echo"
        preprocess.tokenizer = "tokenizer.json"
        generation.prompt = "{{input}}"
    """)
    Path("config.json").write_text('{"max_input_tokens": 2}')
    assert cli("mlharness", "--model_name", "m.toml", "--config_file", "true").status == 0
    # The second article loses its last word: an F-measure of 0.8.
    assert accuracy_text().startswith("{'rouge1': '90.0'")


@pytest.mark.full
def test_squad_on_onnxruntime(cli, monkeypatch):
    monkeypatch.setenv("DATA_DIR", str(real_data("squad")))
    flags = "--dataset squad --backend onnxruntime --model_name distilbert-squad --count 3"
    assert cli("mlharness", *flags.split(), "--security_check", "true").status == 0
    assert json.loads(accuracy_text())["f1"] > 50


@pytest.mark.slow
def test_coco_with_the_inverse_map(cli):
    write_coco()
    Path("m.toml").write_text(f"""
        inputs = ["image:300x300x3:uint8"]
        sources.default.factory = "{factory("finds_bright_box")}"
        preprocess.recipe = "ssd-mobilenet"
        detection = {{outputs = ["count", "boxes", "scores", "labels"], box_order = "yxyx"}}
    """)
    assert (
        cli("mlharness", "--dataset", "coco", "--model_name", "m.toml", "--use_inv_map").status == 0
    )
    assert accuracy_text() == "mAP=100.000%\n"


@pytest.mark.full
@pytest.mark.parametrize("backend", ["tensorflow", "mxnet"])
def test_imagenet(cli, monkeypatch, imagenet_dir, backend):
    monkeypatch.setenv("DATA_DIR", str(imagenet_dir))
    flags = f"--dataset imagenet --backend {backend} --model_name resnet50 --use_gpu 0"
    # Plain Transformers gets 82 of the first hundred.
    count, line = (100, "good=82, total=100") if backend == "mxnet" else (2, "total=2")
    python = ["--python", mxnet_python()] if backend == "mxnet" else []
    assert cli("mlharness", *flags.split(), "--count", count, *python).status == 0
    assert accuracy_text().endswith(f"{line}\n")
