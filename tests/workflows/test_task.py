"""What the flags make a model do: generate or not, and on which prompts."""

import json
import socket
from pathlib import Path

import pytest

import spanbench
from spanbench.conf.settings import check_settings
from spanbench.errors import InputError
from spanbench.models.reference import resolve_reference
from spanbench.workflows.run.plan import plan_run
from tests.accuracy_logs import scored
from tests.articles import write_articles
from tests.serving.mock import mock_server
from tests.support import responses

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
URL = "http://127.0.0.1:PORT/v1"
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}],
]


@pytest.fixture(autouse=True)
def files():
    for folder, architecture in (("llm", "LlamaForCausalLM"), ("bert", "BertModel")):
        Path(folder).mkdir()
        Path(folder, "config.json").write_text(json.dumps({"architectures": [architecture]}))
    write_articles(("cat sat", "cat"))
    Path("lines.txt").write_text("cat sat\n")
    answer = {"role": "assistant", "content": "The capital is Paris."}
    Path("chats.jsonl").write_text("".join(json.dumps([*chat, answer]) + "\n" for chat in CHATS))


def planned(model, **flags):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        model = model.replace("PORT", str(unused.getsockname()[1]))
        return plan_run(check_settings(model=model, **flags))


@pytest.mark.parametrize(
    ("model", "flags", "dataset", "input_tokens", "limit"),
    [
        ("llm", {"options": {"max_new_tokens": "4"}}, "synthetic", 128, 0),
        ("llm", {"output_tokens": 4, "inputs": ["input_ids:9:int64"]}, "synthetic", None, 0),
        ("llm", {"shared_prefix_tokens": 8}, "synthetic", 128, 0),
        ("llm", {"data_dir": "lines.txt"}, "text", None, 0),
        ("llm", {"data_dir": "chats.jsonl", "dataset": "text"}, "text", None, 0),
        ("llm", {"data_dir": "lines.txt", "dataset": "text", "mode": "both"}, "text", None, 0),
        ("llm", {"data_dir": "."}, "cnn", None, 512),
        ("gpt2", {}, "synthetic", None, 512),
        ("gpt2", {"input_tokens": 8}, "synthetic", 8, 512),
        ("gpt2", {"output_tokens": 8}, "synthetic", 128, 512),
        ("gpt2", {"data_dir": "lines.txt"}, "text", None, 512),
        ("gpt2", {"data_dir": "cnn_eval.json", "output_tokens": 8}, "cnn", None, 512),
        (URL, {}, "synthetic", 128, 0),
        (URL, {"data_dir": "lines.txt"}, "text", None, 0),
        (URL, {"data_dir": ".", "dataset": "cnn"}, "cnn", None, 512),
    ],
)
def test_flags_imply_generation_and_its_data(model, flags, dataset, input_tokens, limit):
    plan = planned(model, **flags)
    assert (plan.dataset, plan.settings.input_tokens) == (dataset, input_tokens)
    assert plan.manifest.generation.max_input_tokens == limit


@pytest.mark.parametrize("flags", [{}, {"dataset": "text", "data_dir": "lines.txt"}])
def test_a_forward_pass_stays_one(flags):
    assert planned("llm", **flags).manifest.generation is None


def test_a_run_that_is_repeated_with_its_data_set_named_still_generates():
    given = planned("llm", data_dir="lines.txt").settings.given()
    assert planned(**given, dataset="text").manifest.generation


def test_output_tokens_is_the_least_and_the_most():
    generation = planned("gptj", output_tokens=8).manifest.generation
    assert (generation.min_new_tokens, generation.max_new_tokens) == (8, 8)


def test_a_server_with_no_template_is_asked_for_completions():
    assert planned(URL, options={"chat_template": "false"}).settings.options["api"] == "completions"
    assert planned(f"{URL}/completions").manifest.generation.chat_template is False
    assert planned(f"{URL}/embeddings", data_dir="lines.txt").dataset == "text"


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("bert", {"input_tokens": 8}, "--input-tokens is for a language model"),
        ("digits-mlp", {"output_tokens": 8}, "--output-tokens is for a model that generates"),
        ("digits-mlp", {"tokenizer": "."}, "--tokenizer: digits has no text"),
        ("llm", {"input_tokens": 8, "data_dir": "lines.txt"}, "this run reads text"),
        ("gpt2", {"shared_prefix_tokens": 8, "data_dir": "."}, "this run reads cnn"),
        ("llm", {"input_tokens": 8, "inputs": ["input_ids:9:int64"]}, "drop --input"),
        ("llm", {"output_tokens": 8, "options": {"max_new_tokens": "9"}}, "drop --option max_new"),
        ("llm", {"data_dir": "lines.txt", "options": {"max_length": "9"}}, "max_input_tokens"),
        (URL, {"dataset": "digits"}, "takes text, which digits does not give"),
        (URL, {"options": {"num_beams": "2"}}, "beam search"),
        (URL, {"options": {"chat_template": "false", "api": "chat"}}, "api=chat"),
        (f"{URL}/embeddings", {"output_tokens": 8}, "--output-tokens is for"),
    ],
)
def test_a_flag_that_could_have_no_effect_is_refused(model, flags, message):
    with pytest.raises(InputError, match=message):
        planned(model, **flags)


@pytest.mark.parametrize("name", ["llama3.1-8b", "llama3.1-8b-edge"])
def test_the_llama_manifests_have_their_benchmarks_targets(name):
    manifest = resolve_reference(name)
    assert (manifest.benchmark.name, manifest.name_in_rules) == (name, name.replace(".", "_"))
    minimums = {each.metric: each.reference * each.fraction for each in manifest.accuracy_target}
    assert minimums == {metric: low for metric, (low, _) in manifest.benchmark.scores.items()}
    assert {each.samples for each in manifest.accuracy_target} == {manifest.benchmark.samples}


@pytest.mark.slow
def test_a_server_gets_the_chats_and_its_run_is_scored_again():
    with mock_server(tokens=3) as server:
        run = spanbench.run(server.openai, data_dir="chats.jsonl", mode="accuracy")
        bodies = [request["body"]["messages"] for request in server.inferences()]
    assert sorted(bodies[-2:], key=len) == CHATS
    assert run.accuracy.metrics["gen_len"] > 0
    assert scored(run.folder, "text", "chats.jsonl").accuracy == run.accuracy


def logged_tokens(run, dtype):
    return [row.tolist() for _, row in sorted(dict(responses(run.folder, dtype=dtype)).items())]


def answers_of_transformers(prompts_for, new_tokens):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    limits = {"min_new_tokens": 1, "max_new_tokens": new_tokens}
    return [
        model.generate(torch.tensor([ids]), **limits)[0, len(ids) :].tolist()
        for ids in prompts_for(AutoTokenizer.from_pretrained(SMOL))
    ]


@pytest.mark.full
def test_a_hub_model_answers_a_chat_as_transformers_does():
    flags = {"mode": "accuracy", "dtype": "float32", "threads": 1, "scenario": "Offline"}
    run = spanbench.run(
        f"hf:{SMOL}", data_dir="chats.jsonl", options={"max_new_tokens": "9"}, **flags
    )
    expected = answers_of_transformers(
        lambda own: own.apply_chat_template(CHATS, add_generation_prompt=True)["input_ids"], 9
    )
    assert logged_tokens(run, "int64") == expected
    assert scored(run.folder, "text", "chats.jsonl").accuracy == run.accuracy


@pytest.mark.full
def test_the_llama_workload_sends_stored_ids_and_logs_int32():
    from transformers import AutoTokenizer

    template, texts = "Summarise: {input}\nSummary:", ["A cat sat on a mat.", "Rain fell all day."]
    stored = AutoTokenizer.from_pretrained(SMOL)([template.format(input=t) for t in texts])
    entries = [
        {"instruction": {"llama": template}, "input": text, "output": text, "tok_input": ids}
        for text, ids in zip(texts, stored["input_ids"], strict=True)
    ]
    Path("cnn_eval.json").write_text(json.dumps(entries))
    Path("smol.toml").write_text(f'base = "llama3.1-8b"\nsources.default.hub = "{SMOL}"')
    flags = {"mode": "accuracy", "dtype": "float32", "threads": 1}
    run = spanbench.run("smol.toml", data_dir=".", options={"max_new_tokens": "5"}, **flags)
    expected = answers_of_transformers(lambda _: stored["input_ids"], 5)
    assert logged_tokens(run, "int32") == expected
    assert scored(run.folder, None, model="smol.toml").accuracy == run.accuracy
