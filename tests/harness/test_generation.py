import json
from pathlib import Path

import numpy as np
import pytest

import spanbench
from spanbench.conf.settings import check_settings
from spanbench.conf.tasks import Generation
from spanbench.errors import InputError
from spanbench.workflows.run.plan import plan_run
from tests import articles
from tests.support import ROOT, logged, responses, result_in

TEXTS = ("cat sat", "dogs ran far", "cats ran far up .")


@pytest.fixture
def echo():
    articles.write_articles(*((text, text) for text in TEXTS))
    Path("echo.toml").write_text(f"""
        dataset = "cnn"
        sources.default.factory = "{ROOT / "tests/language_factories.py"}:echo"
        preprocess.tokenizer = "tokenizer.json"
        generation.prompt = "{{input}}"
    """)
    return "echo.toml"


@pytest.mark.slow
def test_single_stream_reports_tokens_and_its_score_is_still_the_whole_query(cli, echo):
    flags = ("--duration", 0.2, "--trace-level", "framework", "--trace-queries", 4, "--out", "out")
    done = cli("run", echo, "--data-dir", ".", *flags)
    assert done.status == 0
    for label in ("First token", "Per token", "tokens/s", "to the last token"):
        assert label in done.out
    log, performance = logged("out"), result_in("out")["performance"]
    first, each = (performance["tokens"][key] for key in ("first_token_ns", "per_output_token_ns"))
    assert first["p90"] == log["result_first_token_90.00_percentile_latency_ns"]
    assert each["p99"] == log["result_time_per_output_token_99.00_percentile_ns"]
    # The model's sleeps are lower bounds on a machine however busy.
    assert first["min"] >= 4e6
    assert each["min"] >= 1e6
    assert performance["value"] == performance["latency_ns"]["p90"] >= first["p90"] + 2e6

    spans = spanbench.load("out").spans().to_pylist()
    predicts = [span["span_id"] for span in spans if span["kind"] == "predict"]
    assert len(predicts) == 4
    for predict in predicts:
        steps = sorted((s for s in spans if s["parent_id"] == predict and s["kind"] == "step"),
                       key=lambda span: span["start_ns"])  # fmt: skip
        assert len(steps) in (3, 4, 6)
        assert [step["name"] for step in steps] == ["prefill"] + ["decode"] * (len(steps) - 1)
        for step in steps:
            assert [s["layer"] for s in spans if s["parent_id"] == step["span_id"]].count(
                "head"
            ) == 1


@pytest.mark.slow
def test_batched_responses_are_each_samples_new_tokens_with_their_first_and_count(echo):
    run = spanbench.run(echo, data_dir=".", mode="accuracy", scenario="MultiStream", workers=2)
    for entry in json.loads((run.folder / "accuracy/mlperf_log_accuracy.json").read_text()):
        expected = np.array([*articles.ids_of(TEXTS[entry["qsl_idx"]]), articles.END])
        assert bytes.fromhex(entry["data"]) == expected.tobytes()
        assert bytes.fromhex(entry["token_data"]) == expected[0].tobytes()
        assert entry["token_count"] == len(expected)
    assert run.accuracy.metrics["rouge2"] == 100


@pytest.mark.full
def test_offline_counts_only_the_tokens_that_each_sample_got(echo):
    Path("user.conf").write_text("accuracy_log_sampling_target = 1000000000")
    run = spanbench.run(echo, data_dir=".", scenario="Offline", duration=0.2, user_conf="user.conf")
    tokens = sum(len(ids) for _, ids in responses(run.folder, "performance", np.int64))
    performance = run.performance
    assert performance.tokens.per_second == pytest.approx(tokens / performance.duration_s, rel=1e-3)
    assert performance.tokens.first_token_ns is None


@pytest.mark.parametrize(
    ("bound_ms", "conf", "rule", "fact"),
    [
        pytest.param(60_000, "", None, None, marks=pytest.mark.full),
        pytest.param(
            60_000, "ttft_latency = 3", "token_bound", "--max-ttft-ms", marks=pytest.mark.full
        ),
        pytest.param(
            60_000, "tpot_latency = 0.5", "token_bound", "--max-tpot-ms", marks=pytest.mark.full
        ),
        # LoadGen itself calls this one VALID.
        pytest.param(
            5,
            "ttft_latency = 60000\ntpot_latency = 60000",
            "latency_bound",
            "5 ms",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_server_holds_the_token_bounds_and_the_whole_querys(echo, bound_ms, conf, rule, fact):
    Path("user.conf").write_text(conf + "\nmax_async_queries = 0")
    run = spanbench.run(
        echo, data_dir=".", scenario="Server", qps=400, duration=0.2, max_latency_ms=bound_ms,
        user_conf="user.conf",
    )  # fmt: skip
    assert run.performance.failed_rules == ([rule] if rule else [])
    assert all(fact in reason for reason in run.performance.reasons)


@pytest.mark.slow
def test_under_llamas_rules_only_the_tokens_are_bounded(echo):
    Path(echo).write_text('conf_name = "llama3.1-8b"\n' + Path(echo).read_text())
    Path("user.conf").write_text("*.Server.target_latency = 0\nmax_async_queries = 0")
    load = {"scenario": "Server", "qps": 400, "duration": 0.2, "max_batch_size": 512}
    run = spanbench.run(echo, data_dir=".", rules="mlperf", user_conf="user.conf", **load)
    used = logged(run.folder)
    assert used["effective_target_latency_ns"] == 0
    assert run.config["loadgen.ttft_latency"].value == 2e9
    assert run.performance.valid == (used["result_validity"] == "VALID")
    assert "another latency bound" not in run.performance.departures


def test_mlperfs_rules_decide_whether_tokens_are_measured():
    quick, official = (plan_run(check_settings(model="gptj", rules=r)) for r in ("quick", "mlperf"))
    assert quick.loadgen.values["use_token_latencies"]
    assert not official.loadgen.values["use_token_latencies"]
    assert "use_token_latencies = 1" in official.notes[0]
    assert "v5.0" in official.notes[1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": "gpt2", "backend": "onnxruntime"}, "--backend pytorch"),
        ({"model": "digits-mlp", "options": {"num_beams": "2"}}, "num_beams"),
        ({"model": "gpt2", "options": {"max_new_tokens": "1"}}, r"max_new_tokens.*\b2\b"),
        ({"model": "gpt2", "options": {"max_new_tokens": "many"}}, "max_new_tokens"),
        ({"model": "gptj", "options": {"max_new_tokens": "8"}}, r"min_new_tokens.*\b30\b"),
    ],
)
def test_what_cannot_generate_is_refused_at_once(given, message):
    with pytest.raises(InputError, match=message):
        plan_run(check_settings(**given))


def tiny_model(kind):
    import torch
    import transformers

    torch.manual_seed(0)
    shared = {"vocab_size": 12, "eos_token_id": 1, "bos_token_id": 1}
    if kind == "decoder":
        config = transformers.GPT2Config(
            n_embd=16, n_layer=1, n_head=2, n_positions=16, initializer_range=1.0, **shared
        )
        return transformers.GPT2LMHeadModel(config).eval()
    # Its positions are absolute, so padding on the wrong side would show.
    config = transformers.BartConfig(
        d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8,
        init_std=1.0, pad_token_id=0, decoder_start_token_id=1, forced_eos_token_id=None, **shared,
    )  # fmt: skip
    return transformers.BartForConditionalGeneration(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("kind", ["decoder", "encoder-decoder"])
def test_a_padded_batch_generates_what_transformers_does_for_each_prompt_alone(kind, beams):
    import torch

    from spanbench.agents.pytorch.generation import Generator

    model, random = tiny_model(kind), np.random.default_rng(0)
    mask = (np.arange(12) < np.arange(1, 9)[:, None]).astype(np.int64)
    ids = random.integers(2, 12, mask.shape) * mask
    settings = Generation(max_new_tokens=8, num_beams=beams)
    tokens, counts = Generator(model, settings, torch.device("cpu")).generate([ids, mask])
    for length, (row, count) in enumerate(zip(tokens, counts, strict=True), start=1):
        prompt = torch.tensor(ids[None, length - 1, :length])
        (alone,) = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=1, max_new_tokens=8,
            num_beams=beams, early_stopping=beams > 1, pad_token_id=1,
        )  # fmt: skip
        assert row[:count].tolist() == alone[length if kind == "decoder" else 1 :].tolist()
    assert len({row.tobytes() for row in tokens}) > 1


@pytest.mark.slow
def test_a_prompt_too_long_for_the_model_is_named():
    import torch

    from spanbench.agents.pytorch.generation import Generator

    generator = Generator(tiny_model("decoder"), Generation(max_new_tokens=8), torch.device("cpu"))
    with pytest.raises(InputError, match=r"\b9\b.*\b8\b.*\b16\b"):
        generator.generate([np.ones((1, 9), np.int64)] * 2)
