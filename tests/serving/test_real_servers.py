"""llama-server, KServe and `transformers serve`, as a user runs against them."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import requests
from safetensors.numpy import load_file

import spanbench
from spanbench.models.definitions.digits_mlp import trained_digits_weights
from tests.serving.scored import request_rows, run
from tests.serving.servers import SMOLLM, kserve_digits, llama_server, transformers_serve
from tests.support import held_out_digits, responses
from tests.tracer.export.readers import eventually, jaeger

pytestmark = pytest.mark.slow

TEMPLATE_TOKENS = 30
"""SmolLM2's chat template adds this many tokens, of which 24 come before the user's text."""


def test_llama_server_caches_only_the_prefix_that_is_asked_for(cli):
    flags = f"--concurrency 1 --duration 0.5 --tokenizer {SMOLLM} --output-tokens 4"
    flags += " --input-tokens 48 --count 1"
    with llama_server(slots=1) as address:
        done, unique = run(cli, f"{address}/v1", flags)
        _, shared = run(cli, f"{address}/v1", f"{flags} --shared-prefix-tokens 32", "shared")
    assert (unique["status"], shared["status"]) == ("ok", "ok"), done.out
    for result, prefix_tokens in ((unique, 0), (shared, 32)):
        figures = result["performance"]["tokens"]
        assert (figures["counted_by"], figures["mean_output"]) == ("server", 4)
        assert figures["mean_input"] == pytest.approx(48 + TEMPLATE_TOKENS, abs=1)
        assert figures["mean_cached"] == pytest.approx(24 + prefix_tokens, abs=1.5)
    assert "llamacpp:requests_processing" in Path("run/report.html").read_text()


@pytest.mark.full
@pytest.mark.alone
def test_our_times_are_llama_servers_own(cli):
    """The server's counters say how long it spent on prompts, and on the tokens after the first."""

    def totals(*names):
        text = requests.get(f"{address}/metrics", timeout=5).text
        return [float(re.search(rf"^llamacpp:{n}_total (.*)", text, re.M)[1]) for n in names]

    with llama_server(slots=1) as address:
        flags = "--concurrency 1 --duration 8 --input-tokens 64 --output-tokens 16"
        _, result = run(cli, f"{address}/v1", flags)
        prompt_s, prompt_tokens, decoding_s, tokens = totals(
            "prompt_seconds", "prompt_tokens", "tokens_predicted_seconds", "tokens_predicted"
        )
    figures, answers = result["performance"]["tokens"], tokens / 16
    # The warm-up repeats a prompt, which the server has cached, so not all answers had a prefill.
    prefill_s = prompt_s / prompt_tokens * (figures["mean_input"] - figures["mean_cached"])
    assert figures["first_token_ns"]["mean"] / 1e9 == pytest.approx(prefill_s, rel=0.15)
    per_token_s = decoding_s / answers / 15
    assert figures["per_output_token_ns"]["mean"] / 1e9 == pytest.approx(per_token_s, rel=0.15)


@pytest.mark.full
@pytest.mark.parametrize("api", ["completions", "embeddings"])
def test_llama_servers_other_apis(cli, api):
    server_flags = ("--embeddings", "--pooling", "mean") if api == "embeddings" else ()
    flags = (
        f"--option api={api} --concurrency 2 --duration 1 --input-tokens 16 --tokenizer {SMOLLM}"
    )
    with llama_server(*server_flags) as address:
        done, _ = run(cli, f"{address}/v1", flags + " --output-tokens 4" * (not server_flags))
    assert done.status == 0, done.out + done.err
    assert {row["input_tokens"] for row in request_rows()} == {16}


@pytest.mark.full
def test_a_prompt_that_is_too_long_for_llama_server_is_explained(cli):
    with llama_server() as address:
        done = cli("run", f"{address}/v1", "--input-tokens", 2000)
    assert done.status == 2
    assert "context size" in done.error


@pytest.mark.full
def test_transformers_serve(cli):
    flags = f"--option model={SMOLLM} --concurrency 1 --duration 1"
    with transformers_serve() as address:
        done, result = run(cli, f"{address}/v1", f"{flags} --input-tokens 64 --output-tokens 4")
    assert (done.status, result["performance"]["errors"]) == (0, {}), done.out + done.err
    figures = result["performance"]["tokens"]
    assert 2 <= figures["mean_output"] <= 4
    # Its role chunk comes at once, and a prefill takes longer than a step of decoding.
    assert figures["first_token_ns"]["p50"] > figures["per_output_token_ns"]["p50"]


def write_digits_onnx(path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        digits (float[N, 64] pixels) => (float[N, 10] logits) {
            a = Gemm<transB = 1>(pixels, fc1_weight, fc1_bias)
            b = Relu(a)
            c = Gemm<transB = 1>(b, fc2_weight, fc2_bias)
            d = Relu(c)
            logits = Gemm<transB = 1>(d, fc3_weight, fc3_bias)
        }""")
    for name, weight in load_file(trained_digits_weights()).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name.replace(".", "_")))
    onnx.save(model, path)


def check_the_server_hangs_below_our_requests(ui, folder):
    def spans_of_both(trace_id):
        (trace,) = requests.get(f"{ui}/api/traces/{trace_id}", timeout=10).json()["data"] or [{}]
        by_service = {}
        for span in trace.get("spans", ()):
            service = trace["processes"][span["processID"]]["serviceName"]
            by_service.setdefault(service, {})[span["operationName"]] = span
        is_whole = {"query", "batch", "request"} <= by_service.get("spanbench", {}).keys()
        return is_whole and route in by_service.get("kserve", ()) and by_service

    route = "POST /v2/models/{model_name}/infer"
    trace_ids = set(spanbench.load(folder).spans()["trace_id"].to_pylist())
    assert len(trace_ids) >= 10
    for trace_id in sorted(trace_ids)[:20]:
        spans = eventually(lambda trace_id=trace_id: spans_of_both(trace_id))
        ours, served = spans["spanbench"], spans["kserve"][route]
        chain = [served, ours["request"], ours["batch"], ours["query"]]
        parents = [[each["spanID"] for each in span["references"]] for span in chain]
        assert parents == [*([span["spanID"]] for span in chain[1:]), []]
        assert 0 < served["startTime"] - ours["request"]["startTime"] < ours["request"]["duration"]


def test_digits_on_kserve_score_as_in_process_and_are_traced_into_the_server(cli):
    write_digits_onnx("model.onnx")
    with jaeger() as (ui, collector), kserve_digits(collector) as address:
        url = f"{address}/v2/models/digits"
        flags = "--dataset digits --mode both --duration 0.2 --trace-level model --trace-queries 20"
        done, served = run(cli, url, flags)
        assert done.status == 0, done.out + done.err
        assert cli("export", "run", "--to", collector, "--protocol", "zipkin").status == 0
        check_the_server_hangs_below_our_requests(ui, "run")
        flags = "--dataset digits --rounds 3 --duration 0.2 --threads 1 --out compared"
        compared = cli("compare", "model.onnx", url, *flags.split())

    _, local = run(cli, "digits-mlp", "--backend numpy --mode accuracy --scenario Offline", "local")
    answers = [[a[0] for _, a in sorted(responses(folder))] for folder in ("run", "local")]
    assert answers[0] == answers[1]
    top1 = 100 * np.mean(np.array(answers[0]) == held_out_digits()[1])
    assert served["accuracy"]["metrics"] == local["accuracy"]["metrics"]
    assert served["accuracy"]["metrics"]["top1"] == pytest.approx(top1)
    assert top1 > 95
    assert "JSON" not in done.err

    assert compared.status == 0, compared.err
    comparison = json.loads(Path("compared/comparison.json").read_text())
    agreement, (pair,) = comparison["contenders"][1]["agreement"], comparison["pairs"]
    assert (agreement["differs"], agreement["equal_predictions"]) == (False, 1)
    assert pair["low"] <= pair["ratio"] <= pair["high"]
    assert pair["ratio"] > 2
    assert re.search(r"Serving adds [\d.]+ .s .*\(95% interval .* to .*\)", compared.out)


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("digits", "--scenario Offline --max-batch-size 32"),
        ("digits", "--scenario MultiStream --option tensors=json"),
        ("unlisted", "--scenario Server --qps 200"),
        ("unlisted", "--concurrency 4"),
    ],
)
def test_kserve_scores_alike_in_every_scenario(cli, model, flags):
    with kserve_digits() as address:
        url = f"{address}/v2/models/{model}"
        _, served = run(cli, url, f"--dataset digits --mode accuracy {flags}")
    _, local = run(cli, "digits-mlp", "--backend numpy --mode accuracy", "local")
    assert served["accuracy"]["metrics"] == local["accuracy"]["metrics"]
