"""Running spanbench, GuideLLM and AIPerf under one load, and reading the same figures from each."""

import json
import os
import random
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.serving.servers import SMOLLM, installed


@dataclass(frozen=True)
class Load:
    address: str
    model: str
    streams: int
    input_tokens: int
    output_tokens: int
    duration_s: int
    keeps_connections: bool = True
    """llama-server closes a connection after each stream, and AIPerf fails if it reuses one."""


@dataclass(frozen=True)
class Figures:
    """The times are medians. Every tool takes its token counts from the server."""

    requests_per_second: float
    tokens_per_second: float
    first_token_ms: float
    per_token_ms: float
    input_tokens: float


def ours(load: Load) -> Figures:
    flags = (
        f"run {load.address}/v1 --tokenizer {SMOLLM} --concurrency {load.streams} "
        f"--input-tokens {load.input_tokens} --output-tokens {load.output_tokens} "
        f"--duration {load.duration_s} --out run"
    )
    performance = _report("bin/spanbench", flags, "run/result.json")["performance"]
    tokens = performance["tokens"]
    return Figures(
        performance["samples_per_second"],
        tokens["per_second"],
        tokens["first_token_ns"]["p50"] / 1e6,
        # An answer that arrives in one piece has no time per token.
        (tokens["per_output_token_ns"] or {"p50": 0})["p50"] / 1e6,
        tokens["mean_input"],
    )


def guidellm(load: Load) -> Figures:
    flags = (
        f"run --backend kind=openai_http,target={load.address},model={load.model} "
        f"--tokenizer kind=hf_auto,model={SMOLLM} --profile kind=concurrent,streams={load.streams} "
        f"--data kind=synthetic_text,prompt_tokens={load.input_tokens},"
        f"output_tokens={load.output_tokens} --seed kind=static,value={_new_seed()} "
        f"--constraint kind=max_duration,seconds={load.duration_s} "
        "--output kind=json,path=report.json --disable-progress"
    )
    (benchmark,) = _report("guidellm/bin/guidellm", flags, "report.json")["benchmarks"]
    metrics = benchmark["metrics"]
    if metrics["request_totals"]["errored"]:
        raise RuntimeError(f"some of GuideLLM's requests failed: {metrics['request_totals']}")
    return Figures(
        metrics["requests_per_second"]["successful"]["mean"],
        metrics["output_tokens_per_second"]["successful"]["mean"],
        metrics["time_to_first_token_ms"]["successful"]["median"],
        # Its "time per output token" includes the first token, and ours does not.
        metrics["inter_token_latency_ms"]["successful"]["median"],
        metrics["prompt_token_count"]["successful"]["mean"],
    )


def aiperf(load: Load) -> Figures:
    flags = (
        f"profile --url {load.address} --model {load.model} --tokenizer {SMOLLM} "
        f"--endpoint-type chat --streaming --concurrency {load.streams} "
        f"--isl {load.input_tokens} --osl {load.output_tokens} --extra-inputs ignore_eos:true "
        f"--use-server-token-count --benchmark-duration {load.duration_s} "
        f"--random-seed {_new_seed()} --export-level summary --artifact-dir . --ui none "
        f"--connection-reuse-strategy {'pooled' if load.keeps_connections else 'never'} "
        # These two would poll other ports.
        "--no-gpu-telemetry --no-server-metrics"
    )
    report = _report("aiperf/bin/aiperf", flags, "profile_export_aiperf.json")
    if report["error_summary"]:
        raise RuntimeError(f"some of AIPerf's requests failed: {report['error_summary']}")
    return Figures(
        report["request_throughput"]["avg"],
        report["output_token_throughput"]["avg"],
        report["time_to_first_token"]["p50"],
        report["inter_token_latency"]["p50"],
        report["input_sequence_length"]["avg"],
    )


def _new_seed() -> int:
    """With one seed, a later round would find its prompts in the server's cache."""
    return random.randrange(2**31)


def _report(program: str, flags: str, report_file: str) -> dict[str, Any]:
    command = [installed(program, "peers"), *flags.split()]
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        return json.loads(Path(folder, report_file).read_text())
