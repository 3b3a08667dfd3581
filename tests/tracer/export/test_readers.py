"""What we export is read by the real Jaeger, Perfetto and OpenTelemetry Collector receiver."""

import gzip
import json
from pathlib import Path

import pytest
import requests

import spanbench
from tests.support import full_except, real_data, shortest_run
from tests.tracer.export.readers import (
    PROBLEMS_QUERY,
    check_jaeger_reads,
    check_perfetto_reads,
    eventually,
    otel_tui,
    query_perfetto,
)

pytestmark = pytest.mark.slow


def library_trace(model, backend, queries, **settings):
    return spanbench.run(
        model, backend=backend, threads=1, user_conf=shortest_run(), trace_level="library",
        trace_queries=queries, **settings,
    )  # fmt: skip


def test_jaeger_and_perfetto_read_overlapping_queries_whole(traced):
    check_jaeger_reads(traced)
    assert check_perfetto_reads(traced) == []


@pytest.mark.full
def test_jaeger_and_perfetto_read_resnet50s_operators_whole(imagenet_dir):
    run = library_trace("resnet50", "onnxruntime", 10, data_dir=imagenet_dir, count=10)
    # ResNet-50 has 53 convolutions.
    assert run.spans()["kind"].to_pylist().count("op") >= 10 * 53
    check_jaeger_reads(run)
    check_perfetto_reads(run)


@pytest.mark.full
def test_jaeger_and_perfetto_read_100_000_spans_whole(cli):
    run = library_trace("digits-mlp", "pytorch", 2500)
    assert run.trace.spans >= 100_000
    check_jaeger_reads(run)
    check_perfetto_reads(run)
    capped = cli("export", run.folder, "--format", "otlp-json", "--out", "capped.json")
    assert f"{run.trace.spans:,}" in capped.out
    assert "--all" in capped.out


def launched_gpu_events(path):
    """Count the source trace's kernels, copies and memsets whose launch was recorded too."""
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]

    def correlations(*categories):
        return [event["args"]["correlation"] for event in events if event.get("cat") in categories]

    launches = set(correlations("cuda_runtime", "cuda_driver"))
    return sum(each in launches for each in correlations("kernel", "gpu_memcpy", "gpu_memset"))


@pytest.mark.parametrize(
    "name",
    [
        "bert-small-h100",
        pytest.param("alexnet-a100", marks=pytest.mark.full),
        pytest.param("cuda-graphs-a100", marks=pytest.mark.full),
    ],
)
def test_perfetto_finds_a_flow_from_each_launch_to_its_gpu_work(cli, name):
    source = real_data("gpu-traces") / f"{name}.json.gz"
    assert cli("import", source, "--out", "run").status == 0
    run = spanbench.load("run")
    flows, rows = check_perfetto_reads(run), {r["span_id"]: r for r in run.spans().to_pylist()}
    assert len(set(flows)) == len(flows) == launched_gpu_events(source) > 0
    for launch, work in flows:
        assert (rows[launch]["kind"], rows[work]["parent_id"]) == ("launch", launch)
        assert rows[work]["kind"] in ("kernel", "memcpy", "memset")


def test_perfetto_would_report_a_flow_that_has_no_start():
    place = {"pid": 1, "tid": 1, "ts": 1, "name": "a", "cat": "a"}
    events = [place | {"ph": "X", "dur": 5}, place | {"ph": "f", "bp": "e", "id": 1}]
    Path("broken.json").write_text(json.dumps({"traceEvents": events}))
    (problems,) = query_perfetto("broken.json", PROBLEMS_QUERY)
    assert problems == [("flow_end_without_start", 1)]


@pytest.fixture
def viewer():
    with otel_tui(token="s3cret") as running:
        yield running


# otel-tui has crashed on a busy machine while it received spans over gRPC.
@pytest.mark.parametrize("protocol", full_except(["otlp-http", "otlp-grpc"], "otlp-http"))
def test_the_collectors_receiver_takes_our_spans_or_says_why_not(
    cli, traced, viewer, protocol, monkeypatch
):
    arguments = ("export", traced.folder, "--to", viewer.urls[protocol], "--protocol", protocol)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20mistyped")
    refused = cli(*arguments)
    assert refused.status == 1
    assert "token does not match" in refused.error
    assert "mistyped" not in refused.err

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20s3cret")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "shown")
    done = cli(*arguments)
    assert (done.status, done.err) == (0, "")
    assert f"{traced.trace.spans:,}" in done.out
    eventually(lambda: b"shown" in viewer.screen)


def test_the_collectors_receiver_takes_our_otlp_json_file(cli, traced, viewer):
    assert cli("export", traced.folder, "--format", "otlp-json", "--out", "t.json").status == 0
    reply = requests.post(
        f"{viewer.urls['otlp-http']}/v1/traces",
        Path("t.json").read_bytes(),
        headers={"content-type": "application/json", "authorization": "Bearer s3cret"},
        timeout=60,
    )
    assert (reply.status_code, reply.json()) == (200, {"partialSuccess": {}})
