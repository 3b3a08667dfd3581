"""The parts that every page is built from, in a real browser."""

import re

import pytest

from spanbench.analysis.table import Column, Figure, Table, Unit
from spanbench.errors import InputError
from spanbench.report.html.charts import Chart, axis, bar_chart
from spanbench.report.html.page import (
    MAX_TABLE_ROWS,
    Facts,
    Notice,
    Page,
    Paragraph,
    Section,
    Stat,
    Stats,
    Tabs,
    write_page,
)
from tests.browser import NARROW, WIDE

MARKUP = ("</script><script>alert(1)</script>", "<b>a</b> &amp; <!--", '<a href="x">"b"</a>')
COLUMNS = (Column("name", "Name"), Column("time_ns", "Time", Unit.NS))


def times(title, **time_ns):
    rows = [{"name": name, "time_ns": value} for name, value in time_ns.items()]
    return Table("times", title, COLUMNS, rows)


def written(tmp_path, *blocks):
    write_page(Page("Title", [Section("Section", blocks)]), tmp_path / "page.html")
    return tmp_path / "page.html"


@pytest.mark.slow
def test_markup_stays_text_in_every_part(tmp_path, open_page):
    def blocks(text):
        figure = Figure("figure", text, Unit.TEXT, text)
        lines = [{"x": [1], "y": [1], "name": text}, {"x": [2], "y": [2], "name": "other"}]
        return [
            Paragraph(text),
            Notice(text, text),
            Stats([Stat(text, text, text)]),
            Facts(text, [(text, text)]),
            Table("t", text, [Column("a", text)], [{"a": text}], text, [figure], [text]),
            Tabs({text: [bar_chart(text, [text], {"series": [1]}, text, note=text)]}),
            Chart(text, lines, {"xaxis": axis(text)}),
        ]

    sections = [Section(text, blocks(text), text) for text in MARKUP]
    write_page(Page(MARKUP[0], sections, MARKUP[1], MARKUP[2]), tmp_path / "page.html")
    opened = open_page(tmp_path / "page.html", width=NARROW)

    for number, text in enumerate(MARKUP, 1):
        section = opened.page.locator(f"#section-{number}")
        assert section.locator("td, dd, [role=tab]").all_text_contents() == [text] * 3
        assert section.locator(".xtitle").all_text_contents() == [text] * 2
        assert section.locator(".ytick text").first.text_content() == text
        assert section.locator(".legendtext").first.text_content() == text
    assert opened.page.locator("main b, main a[href]").count() == 0
    assert not opened.scrolls_sideways


@pytest.mark.slow
def test_a_table_sorts_by_value_and_filters(tmp_path, open_page):
    filler = {f"z{number}": None for number in range(10)}
    table = times("Times", middle=20_000_000, **filler, least=900_000, most=1_500_000_000)
    opened = open_page(written(tmp_path, table))

    def names():
        return [row["Name"] for row in opened.rows("Times")]

    opened.page.get_by_role("button", name="Time").click()
    assert names() == ["most", "middle", "least", *filler]
    opened.page.get_by_role("button", name="Time").click()
    assert names() == ["least", "middle", "most", *filler]
    opened.page.get_by_role("searchbox").fill("ST")
    assert names() == ["least", "most"]


@pytest.mark.slow
def test_text_sorts_by_value_too_unless_each_row_has_its_own_unit(tmp_path, open_page):
    ascending = ["-1", "1e-3", "0.25", "0.5", "10", "layers.2", "Layers.10"]
    rows = [{"name": name} for name in sorted(ascending)]
    table = Table("cells", "Cells", COLUMNS, [{"name": ""}, *rows])
    mixed = Table("mixed", "Mixed", [Column("name", "Figure")], rows, sortable=False)
    opened = open_page(written(tmp_path, table, mixed))

    opened.page.get_by_role("button", name="Name").click()
    assert [row["Name"] for row in opened.rows("Cells")] == [*ascending, ""]
    assert opened.card("Mixed").get_by_role("button").count() == 0


@pytest.mark.slow
@pytest.mark.parametrize("width", [WIDE, NARROW])
def test_long_names_can_be_told_apart_and_read_whole(tmp_path, open_page, width):
    names = [f"{'outer_module.' * 5}blocks.{n}.{'inner_module.' * 5}fc" for n in range(13)]
    table = times("Times", **dict.fromkeys(names, 1000))
    chart = bar_chart("Bars", names, {"time": [5] * len(names)}, "ms")
    opened = open_page(written(tmp_path, chart, table), width=width)
    page, bars = opened.page, opened.card("Bars")

    assert opened.clipped_labels() == []
    cells = [row["Name"] for row in opened.rows("Times")]
    for labels in (cells, bars.locator(".ytick text").all_text_contents()):
        assert [re.findall(r"blocks\.(\d+)", label) for label in labels] == [
            [str(n)] for n in range(13)
        ]
    bar = bars.locator(".bars .point").nth(3).bounding_box()
    assert bar["width"] > width / 2.5

    point = page.touchscreen.tap if width == NARROW else page.mouse.move
    point(bar["x"] + bar["width"] - 5, bar["y"] + bar["height"] / 2)
    tooltip = page.get_by_role("tooltip")
    tooltip.wait_for(timeout=20_000)
    assert tooltip.locator("p").first.inner_text() == names[3]
    box = tooltip.bounding_box()
    assert 0 <= box["x"] < box["x"] + box["width"] <= width

    page.get_by_role("searchbox").fill(names[7])
    opened.card("Times").locator("td:visible span").click()
    assert [row["Name"] for row in opened.rows("Times")] == [names[7]]


@pytest.mark.slow
def test_on_a_phone_a_swipe_scrolls_and_the_controls_cover_nothing(tmp_path, open_page):
    lines = [{"x": [1, 2], "y": [n, 2], "name": f"contender {n}"} for n in range(3)]
    sections = [Section(f"Section {n}", [Chart("Lines", lines)]) for n in range(2)]
    sections += [Section(f"Section {n}", [Paragraph("text")]) for n in range(2, 12)]
    write_page(Page("Title", sections), tmp_path / "page.html")
    opened = open_page(tmp_path / "page.html", width=NARROW)
    page, chart = opened.page, opened.page.locator(".chart").first

    theme = page.get_by_role("button", name="Dark theme").bounding_box()
    assert theme["x"] + theme["width"] <= NARROW
    assert opened.clipped_labels() == []

    before = chart.evaluate("chart => chart.layout.yaxis.range")
    touch, start_y = page.context.new_cdp_session(page), chart.bounding_box()["y"] + 250
    for step, kind in enumerate(["touchStart", *["touchMove"] * 5, "touchEnd"]):
        points = [] if kind == "touchEnd" else [{"x": 200, "y": start_y - 30 * step}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_function("() => scrollY > 50", timeout=20_000)
    assert chart.evaluate("chart => chart.layout.yaxis.range") == before


@pytest.mark.slow
def test_the_check_for_clipped_labels_notices_them(tmp_path, open_page):
    marks = [{"x": 0, "y": 1, "text": text, "showarrow": False} for text in ("under", "over")]
    edge = {"x": [1], "y": [2], "mode": "text", "text": ["wide " * 30], "cliponaxis": False}
    layout = {"annotations": marks, "xaxis": {"range": [-1, 1]}, "yaxis": {"range": [0, 3]}}
    opened = open_page(written(tmp_path, Chart("Bad", [edge], layout), times("Times", name=1)))
    opened.page.add_style_tag(content="td > span { width: 5px; white-space: nowrap }")
    assert {text.split()[0] for text in opened.clipped_labels()} == {"name", "wide", "under"}


def test_what_a_reader_cannot_use_is_left_out(tmp_path):
    notes = ["Times are means. --by op --group layer has more.", "Raise --trace-queries."]
    useful = Table("t", "Useful", COLUMNS, [{"name": "a"}], notes=notes)
    empty = [Facts("Hollow", []), Tabs({"Hollow": [times("Hollow")]}), Chart("Hollow", [])]
    write_page(Page("Title", [Section("Hollow", empty), Section("Full", [useful])]), tmp_path / "p")
    text = (tmp_path / "p").read_text()
    assert "<p>Times are means.</p>" in text
    assert "--trace-queries" in text
    assert "Hollow" not in text


@pytest.mark.slow
def test_charts_follow_the_theme_and_are_drawn_when_their_tab_opens(tmp_path, open_page):
    tabs = Tabs({name: [bar_chart(name, ["a"], {"time": [2]}, "ms")] for name in ("One", "Two")})
    opened = open_page(written(tmp_path, tabs), dark=True)

    def brightness(title):
        colour = opened.card(title).locator("svg").first.evaluate("s => s.style.backgroundColor")
        return int(colour.removeprefix("rgb(").partition(",")[0])

    assert brightness("One") < 60
    opened.page.get_by_role("button", name="Light theme").click()
    opened.open_tab("Two")
    assert brightness("Two") > 200
    assert opened.card("Two").locator(".bars .point").bounding_box()["width"] > 800
    assert opened.card("One").count() == 0


@pytest.mark.slow
def test_the_browser_fixture_notices_errors_and_requests(tmp_path, open_page):
    (tmp_path / "bad.html").write_text('<img src="absent.png"><script>undefined.x</script>')
    problems = open_page(tmp_path / "bad.html").problems
    assert {"request", "exception"} <= {problem.partition(":")[0] for problem in problems}
    problems.clear()


def test_a_long_table_is_cut_and_says_so(tmp_path):
    table = times("Times", **{f"row{number}": 1 for number in range(MAX_TABLE_ROWS + 25)})
    text = written(tmp_path, table).read_text()
    assert text.count("<span>row") == MAX_TABLE_ROWS
    assert "25 more rows left out" in text


def test_a_page_without_charts_carries_no_chart_library(tmp_path):
    assert written(tmp_path, Paragraph("text")).stat().st_size < 30_000


def test_a_path_that_cannot_be_written_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"cannot write .*No such file"):
        written(tmp_path / "absent", Paragraph("text"))
