"""The parts that every page is built from, in a real browser."""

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
from tests.browser import NARROW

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
        # A narrow page shortens a long label in its middle.
        start, _, end = section.locator(".ytick text").first.text_content().partition("…")
        assert len(start) > 8
        assert text.startswith(start)
        assert text.endswith(end)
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
    assert text.count("<td>row") == MAX_TABLE_ROWS
    assert "25 more rows left out" in text


def test_a_page_without_charts_carries_no_chart_library(tmp_path):
    assert written(tmp_path, Paragraph("text")).stat().st_size < 30_000


def test_a_path_that_cannot_be_written_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"cannot write .*No such file"):
        written(tmp_path / "absent", Paragraph("text"))
