"""A run's report: its numbers against their sources, and the page in a real browser."""

import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import spanbench
from spanbench.analysis.table import Table
from spanbench.report.html.charts import Chart
from spanbench.report.html.page import Tabs, render_page
from spanbench.report.html.run_page import run_page
from spanbench.report.html.run_sections.latency import MAX_POINTS
from spanbench.report.html.run_sections.timeline import MAX_HOST_SPANS
from spanbench.store import layout
from spanbench.store.result import Client, Setting, Tokens
from spanbench.store.tables import read_table, write_table
from spanbench.workflows.report import write_report
from tests.analysis.traces import EPOCH_NS, batch, launch, layer, op, predict, served, span, stored
from tests.browser import NARROW, WIDE
from tests.support import ROOT, logged, real_data

MS = 1_000_000


@pytest.fixture
def real_run(tmp_path):
    return spanbench.load(shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run"))


def titled(run, start):
    """The first chart or table, in any tab, whose title starts so."""

    def inside(blocks):
        for block in blocks:
            yield block
            for panel in block.panels.values() if isinstance(block, Tabs) else ():
                yield from inside(panel)

    blocks = inside(block for section in run_page(run).sections for block in section.blocks)
    return next(b for b in blocks if isinstance(b, Chart | Table) and b.title.startswith(start))


def stats(run):
    return {stat.label: stat for stat in run_page(run).sections[0].blocks[0].stats}


def bars(chart):
    """A timeline's start, length and row, by each bar's name."""
    return {
        name: (start, length, row)
        for trace in chart.traces
        for (name, _), start, length, row in zip(
            trace["customdata"], trace["base"], trace["x"], trace["y"], strict=True
        )
    }


def with_batches(run, scenario, issued_ns, start_ns, end_ns):
    times = {"issued_ns": issued_ns, "start_ns": start_ns, "end_ns": end_ns}
    columns = {name: EPOCH_NS + np.asarray(values) for name, values in times.items()}
    write_table(run.folder / layout.BATCHES, pa.table(columns | {"size": [1] * len(end_ns)}))
    config = run.config | {"scenario": Setting(value=scenario, source="flag")}
    config["loadgen.multi_stream_target_latency_percentile"] = Setting(value=0.99, source="rules")
    config["samples_per_query"] = Setting(value=2, source="flag")
    return run.model_copy(update={"config": config})


def test_the_percentiles_are_loadgens(real_run):
    chart = titled(real_run, "Latency percentiles")
    drawn = dict(zip(chart.traces[0]["x"], chart.traces[0]["y"], strict=True))
    assert list(drawn) == ["min", "p50", "p90", "p95", "p97", "p99", "p99.9", "max"]
    unit_ns = {"latency (µs)": 1e3, "latency (ms)": 1e6}[chart.layout["yaxis"]["title"]["text"]]
    log = logged(real_run.folder)
    assert drawn["p90"] * unit_ns == pytest.approx(log["result_90.00_percentile_latency_ns"])
    assert drawn["max"] * unit_ns == pytest.approx(log["result_max_latency_ns"])


def test_a_long_run_is_thinned_without_losing_its_one_spike(real_run):
    start_ns = np.arange(200_000) * 10 * MS
    end_ns = start_ns + 3 * MS
    end_ns[123_457] += 497 * MS
    run = with_batches(real_run, "SingleStream", start_ns, start_ns, end_ns)

    slowest, median = titled(run, "Latency over time").traces
    assert len(slowest["x"]) + len(median["x"]) <= MAX_POINTS
    assert max(zip(slowest["y"], slowest["x"], strict=True)) == pytest.approx((500, 1234.57))
    assert set(median["y"]) == {3}
    counts = titled(run, "Latency distribution").traces[0]["y"]
    assert (counts[0], counts[-1], counts.sum()) == (199_999, 1, 200_000)


def test_a_query_of_several_batches_is_one_point_but_offline_shows_batches(real_run):
    issued, start, end = (
        MS * np.array(t) for t in ([0, 0, 20, 20], [0, 4, 20, 25], [4, 9, 25, 27])
    )
    run = with_batches(real_run, "MultiStream", issued, start, end)
    assert titled(run, "Latency over time").traces[0]["y"].tolist() == [9, 7]
    run = with_batches(real_run, "Offline", 0 * issued, start, end)
    assert titled(run, "Batch time over time").traces[0]["y"].tolist() == [4, 5, 5, 2]


def test_the_timelines_are_of_the_median_and_the_slowest_query(tmp_path):
    costs_ms = [5, 9, 70, 3, 8]
    roots = served(range(0, 500 * MS, 100 * MS), lambda n, _: {"a": MS, "b": costs_ms[n] * MS})
    run = stored(tmp_path / "run", *roots)
    assert bars(titled(run, "Median traced query"))["b"][:2] == (1, 8)
    slowest = titled(run, "Slowest traced query")
    assert bars(slowest)["b"][:2] == (1, 70)
    assert "t2" in slowest.note


def test_a_sampled_trace_takes_its_median_from_the_sample_and_its_slowest_from_all(tmp_path):
    costs_ms = [5, 9, 3, 60, 80, 70]
    roots = served(range(0, 600 * MS, 100 * MS), lambda n, _: {"b": costs_ms[n] * MS})
    for root in roots[3:]:
        root.attributes["query.kept"] = "slowest"
    run = stored(tmp_path / "run", *roots, trace={"batches": 100, "sampled_batches": 3})
    assert bars(titled(run, "Median traced query"))["b"][1] == 5
    assert bars(titled(run, "Slowest traced query"))["b"][1] == 80


def test_a_timeline_stacks_what_nests_and_gives_each_stream_a_row(tmp_path):
    def kernel(name, start, end, stream):
        return span("kernel", name, start * MS, end * MS, gpu_device=0, gpu_stream=stream)

    launches = (
        launch(MS, 2 * MS, kernel("k1", 3, 9, 7)),
        launch(2 * MS, 3 * MS, kernel("k2", 4, 6, 8)),
    )
    layers = layer("outer", 0, 4 * MS, layer("inner", MS, 3 * MS, op("mm", MS, 3 * MS, *launches)))
    run = stored(tmp_path / "run", predict(0, 10 * MS, layers))

    chart = titled(run, "The call")
    drawn = bars(chart)
    assert drawn["k1"][:2] == (3, 6)
    rows = [drawn[name][2] for name in ("predict", "outer", "inner", "mm", "k1", "k2")]
    assert rows == sorted(set(rows))
    tooltips = dict(pair for trace in chart.traces for pair in trace["customdata"])
    assert "launched by mm" in tooltips["k1"]
    assert chart.layout["yaxis"]["ticktext"][-2:] == ["GPU 0 stream 7", "GPU 0 stream 8"]


def test_a_huge_query_keeps_its_longest_spans_and_says_what_it_left_out(tmp_path):
    many = [op(f"op{number}", number * 1000, number * 1000 + 500) for number in range(10_000)]
    work = predict(0, 20 * MS, *many, op("long", 10 * MS, 20 * MS))
    run = stored(tmp_path / "run", *batch("t", {0: 0}, 0, 20 * MS, work))

    chart = titled(run, "The traced batch")
    assert len(bars(chart)) == MAX_HOST_SPANS
    assert "long" in bars(chart)
    assert re.search(f"{10_003 - MAX_HOST_SPANS:,} spans.*500 ns", chart.note)
    assert len(render_page(run_page(run))) < 3_000_000


def test_efficiency_plots_time_against_achieved_flops(tmp_path):
    slow = op("mm", 0, 8 * MS, op_flops=16e6, op_input_shapes="1x8")
    quick = op("mm", 8 * MS, 10 * MS, op_flops=100e6, op_input_shapes="64x8")
    run = stored(tmp_path / "run", predict(0, 10 * MS, slow, quick))
    (points,) = titled(run, "Operator efficiency").traces
    assert (points["x"], points["y"]) == ([8, 2], pytest.approx([2, 50]))


def test_a_kernel_lists_every_operator_that_launched_it_by_time(tmp_path):
    def launching(name, start, kernel_ms):
        kernel = span("kernel", "gemm", start, start + kernel_ms * MS, gpu_device=0, gpu_stream=7)
        return op(name, start, start + MS, launch(start, start + MS, kernel))

    work = launching("mm", 0, 1), op("linear", 4 * MS, 6 * MS, launching("addmm", 4 * MS, 3))
    run = stored(tmp_path / "run", predict(0, 10 * MS, *work))
    assert titled(run, "GPU time by kernel").rows[0]["operators"] == "addmm, mm"
    by_operator = titled(run, "GPU time by operator").rows
    assert {row["name"]: row["total_ns"] for row in by_operator} == {"addmm": 3 * MS, "mm": MS}


def test_a_server_run_shows_every_query_and_the_rate_that_it_was_offered(real_run):
    run = with_batches(real_run, "Server", [0], [4 * MS], [10 * MS])
    batches = read_table(run.folder / layout.BATCHES).drop(["size"]).append_column("size", [[3]])
    write_table(run.folder / layout.BATCHES, batches)
    arrivals = pa.table({"issued_ns": EPOCH_NS + MS * np.array([0, 1, 3])})
    write_table(run.folder / layout.ARRIVALS, arrivals)
    run.config["qps"] = Setting(value=4400, source="calibration")
    run.config["loadgen.server_target_latency_percentile"] = Setting(value=0.99, source="rules")
    run.performance.value = 2900
    run.performance.latency_ns["mean"] = (26 / 3 + 5) * MS

    assert titled(run, "Latency over time").traces[0]["y"].tolist() == [10, 9, 7]
    assert "adds 5.00 ms" in titled(run, "Latency distribution").note
    score = stats(run)["Server score"]
    assert score.value == "2,900 queries/s"
    assert score.detail.startswith("offered 4,400, a default rate")


def test_a_served_run_shows_tokens_failures_and_the_client_but_no_memory(real_run):
    def spread(ms):
        return {"min": ms * MS, "p50": 2 * ms * MS, "p90": 3 * ms * MS} | dict.fromkeys(
            ("p99", "max"), 4 * ms * MS
        )

    run = with_batches(real_run, "Concurrent", [0], [0], [MS])
    given = {"source": {"url": "http://127.0.0.1:1/v1"}, "concurrency": 2, "max_ttft_ms": 100}
    run.config |= {name: Setting(value=value, source="flag") for name, value in given.items()}
    requests = {"issued_ns": [EPOCH_NS, EPOCH_NS + 500 * MS], "error": [None, "http_429"]}
    write_table(run.folder / layout.REQUESTS, pa.table(requests))
    performance = run.performance
    performance.tokens = Tokens(
        per_second=9, first_token_ns=spread(20), per_output_token_ns=spread(3)
    )
    performance.errors, performance.goodput_per_second = {"http_429": 1}, 7.5
    performance.client = Client(lag_ns={}, busy_share=0.97, was_the_limit=True)

    shown = {label: (stat.value, stat.detail) for label, stat in stats(run).items()}
    assert shown["Median time to first token"] == ("40.0 ms", "p99 80.0 ms")
    assert shown["Median time per token"] == ("6.00 ms", "p99 12.0 ms")
    assert shown["Goodput"] == ("7.50 requests/s", "within 100 ms to the first token")
    assert shown["Failed requests"] == ("1", "1 http_429")
    assert shown["Client"] == ("was the limit", "busy 97% of the time")
    assert titled(run, "Time to first token").layout["shapes"][0]["y0"] == 100
    assert titled(run, "Latency over time").traces[-1]["x"].tolist() == [0.5]
    sections = {section.title: section for section in run_page(run).sections}
    assert "Peak memory" not in shown
    assert not sections["Memory"].blocks


def test_the_page_has_no_raw_sizes_and_no_count_of_stray_spans(real_run):
    real_run.config["source"] = Setting(value={"size_bytes": 102_482_854}, source="model")
    real_run.trace.orphans = 1
    text = render_page(run_page(real_run)).replace("<wbr>", "")
    assert "size_bytes=102 MB" in text
    assert "1 span " not in text


def test_the_page_has_each_findings_saving_and_command(tmp_path):
    model = predict(0, 100, layer("<b>", 0, 70), layer("c", 70, 100))
    run = stored(
        tmp_path / "run", *batch("t", {0: 0}, 0, 100, model), level="framework", model="<a b>"
    )
    text = re.sub("</?span[^>]*>", "", render_page(run_page(run)).replace("<wbr>", ""))
    assert "could save up to 70% of the time" in text
    assert "<code>spanbench run &#39;&lt;a b&gt;&#39; --backend pytorch" in text


def test_layers_are_offered_by_role_if_none_has_a_large_share(tmp_path):
    def tabs(count):
        layers = [layer(f"h.{n}.fc", n, n + 1) for n in range(count)]
        page = run_page(stored(tmp_path / str(count), predict(0, count, *layers)))
        (section,) = [each for each in page.sections if each.title == "Time"]
        return list(section.blocks[0].panels)

    assert (tabs(30), tabs(10)) == (["Layers by role", "Layers"], ["Layers"])


def test_an_invalid_run_says_so_first(real_run):
    performance = real_run.performance.model_copy(update={"valid": False, "reasons": ["too slow"]})
    changes = {"status": "invalid", "error": "too slow", "performance": performance}
    page = run_page(real_run.model_copy(update=changes))
    assert (page.badge, page.tone) == ("INVALID", "bad")
    assert page.sections[0].blocks[1].text == "too slow"


def test_missing_and_damaged_files_cost_only_their_parts(real_run):
    (real_run.folder / layout.TRACE).unlink()
    (real_run.folder / layout.BATCHES).write_text("damaged")
    (real_run.folder / layout.MEMORY).write_text("damaged")
    text = write_report([real_run.folder]).read_text()
    for expected in ("trace.parquet", "batches.parquet", "memory.parquet", "Latency percentiles"):
        assert expected in text


def test_only_an_earlier_report_is_overwritten(real_run):
    assert write_report([real_run.folder]) == write_report([real_run.folder])
    result = real_run.folder / layout.RESULT
    before = result.read_bytes()
    for out in (result, real_run.folder):
        with pytest.raises(spanbench.InputError, match=re.escape(str(out))):
            write_report([real_run.folder], out)
    assert result.read_bytes() == before
    with pytest.raises(spanbench.InputError, match="absent"):
        write_report([Path("absent")])
    assert not Path("absent").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dark", "width"), [(False, WIDE), pytest.param(True, NARROW, marks=pytest.mark.full)]
)
def test_every_tab_of_two_runs_draws_offline(real_run, cli, open_page, dark, width):
    other = shutil.copytree(real_run.folder, Path("elsewhere/run"))
    assert cli("report", real_run.folder, other, "--out", "new/page.html").status == 0
    opened = open_page("new/page.html", dark=dark, width=width)

    assert [row["Verdict"] for row in opened.rows("Results")] == ["VALID"] * 2
    assert opened.rows("Results")[1]["Run"] == "elsewhere/run"
    titles = opened.page.locator("h2").all_text_contents()
    assert titles[:4] == ["Runs", "Result", "Findings", "Latency"]
    assert titles[-2:] == ["Accuracy", "Environment"]
    for tab in opened.page.locator("[role=tab]:visible").element_handles()[::-1]:
        if tab.is_visible():
            tab.click()
            opened.wait_until_drawn()
            assert opened.page.locator(".chart:visible:empty").count() == 0
            assert opened.clipped_labels() == []
    assert not opened.scrolls_sideways


@pytest.mark.slow
def test_a_gpu_timeline_zooms_in_to_name_its_kernels(cli, open_page):
    trace = real_data("gpu-traces") / "bert-small-h100.json.gz"
    assert cli("import", trace, "--out", "run").status == 0
    assert cli("report", "run").status == 0
    opened = open_page("run/report.html")
    for useless in ("Efficiency", "unknown", "Versions", "--group"):
        assert useless not in opened.text
    assert opened.clipped_labels() == []
    # In the file, the External id of each of these kernels leads to this operator.
    launchers = {
        row["Kernel"][:16]: row["Launched by"] for row in opened.rows("GPU time by kernel")
    }
    assert launchers["flash_fwd_kernel"] == "aten::_flash_attention_forward"
    assert launchers["sm90_xmma_gemm_b"] == "aten::addmm"

    timeline = opened.page.locator("section", has=opened.page.locator("h2:text-is('Timeline')"))
    chart = timeline.locator(".chart:visible")
    assert any(re.match(r"GPU \d+ stream", t) for t in chart.locator(".ytick").all_text_contents())

    def labels():
        return set(chart.locator(".textpoint").all_text_contents())

    def visible_length():
        return chart.evaluate("chart => chart.layout.xaxis.range[1] - chart.layout.xaxis.range[0]")

    before, length = labels(), visible_length()
    chart.scroll_into_view_if_needed()
    box, mouse = chart.bounding_box(), opened.page.mouse
    mouse.move(box["x"] + 600, box["y"] + 100)
    mouse.down()
    mouse.move(box["x"] + 640, box["y"] + 100, steps=2)
    mouse.up()
    opened.page.wait_for_timeout(100)
    assert visible_length() < length / 20
    assert labels() - before
    enclosing = chart.locator(".textpoint", has_text=re.compile("^BertEncoder_0$")).bounding_box()
    assert box["x"] < enclosing["x"] < box["x"] + 200

    zoomed = visible_length()
    opened.page.get_by_role("button", name="Zoom out").click()
    assert visible_length() == pytest.approx(2.5 * zoomed)
