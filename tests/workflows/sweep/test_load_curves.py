"""A sweep over the load says how much of it was within the bounds, and how sure that is."""

import json

import pytest

from spanbench.analysis.sweep import open_sweep
from spanbench.report.findings.capacity import capacity_notices
from spanbench.report.html.page import write_page
from spanbench.report.html.sweep_page import sweep_page
from spanbench.report.tables.sweep import best_table, cells_table, errors_in
from tests.browser import NARROW
from tests.workflows.sweep.made_up import made_up_sweep

SERVED = {
    "scenario": ("Concurrent", "flag"),
    "source": ({"url": "http://127.0.0.1/v1"}, "manifest"),
}
TTFT_MS, TPOT_MS = 500, 50


def point(tokens_per_second, ttft_ms, tpot_ms=20, errors=None, client=False, queries=1000):
    def times_ns(p99_ms):
        return p99_ms and {"p50": p99_ms * 500_000, "p99": p99_ms * 1_000_000}

    rules = ["token_bound"] * (ttft_ms > TTFT_MS or (tpot_ms or 0) > TPOT_MS)
    rules += ["failed_requests"] * bool(errors)
    performance = {
        "failed_rules": rules,
        "queries": queries,
        "errors": errors or {},
        "client": {"lag_ns": {}, "busy_share": 0.5, "was_the_limit": client},
        "tokens": {
            "per_second": tokens_per_second,
            "first_token_ns": times_ns(ttft_ms),
            "per_output_token_ns": times_ns(tpot_ms),
        },
    }
    return "invalid" if rules else "ok", tokens_per_second / 10, 1000, performance, SERVED


def swept(points, keys=("concurrency",), bounded=True):
    cells = {tuple(str(values).split()): cell for values, cell in points.items()}
    folder = made_up_sweep(keys, cells)
    if bounded:
        state = json.loads((folder / "sweep.json").read_text())
        state |= {"ttft_bound_ms": TTFT_MS, "tpot_bound_ms": TPOT_MS}
        (folder / "sweep.json").write_text(json.dumps(state))
    return open_sweep(folder)


def usual():
    return swept(
        {16: point(390, 900, 80), 1: point(100, 50), 4: point(380, 400), 2: point(200, 90)}
    )


def test_the_answer_is_the_most_users_within_the_bounds_and_those_over_keep_their_figures():
    answer, next_load = capacity_notices(sweep := usual())
    assert (answer.title, answer.tone) == ("The most within the bounds is 4 users", "good")
    assert "380 tokens/s, p99 400 ms to the first token and 20.0 ms per" in answer.text
    assert "first token was 900 ms, over the bound of 500 ms" in next_load.text
    assert "output token was 80.0 ms, over the bound of 50.0 ms" in next_load.text
    table = cells_table(sweep)
    assert table.figure("most_load_within_bounds") == 4
    assert [(r["concurrency"], r["within_bounds"], r["best"]) for r in table.rows] == [
        (16, False, False),
        (1, True, False),
        (4, True, True),
        (2, True, False),
    ]
    assert (table.rows[0]["status"], table.rows[0]["first_token_p99_ns"]) == ("invalid", 9e8)
    assert {row["peak_memory_bytes"] for row in table.rows} == {None}
    assert errors_in(sweep) == {}


@pytest.mark.parametrize(
    ("points", "tone", "phrases"),
    [
        ({1: point(100, 50), 2: point(200, 60)}, "warn", ["at least 2 users", "Add 4,8 to"]),
        ({1: point(100, 600), 2: point(200, 900)}, "bad", ["No load that was tried", "1 user,"]),
        (
            {1: point(100, 50), 2: point(200, 600), 4: point(400, 90), 8: point(800, 700)},
            "warn",
            ["Do not rely on 4 users, because 2 users did not", "before that miss is 1 user."],
        ),
        (
            {1: point(100, 50), 2: point(195, 60), 4: point(200, 300), 8: point(201, 700)},
            "good",
            ["is 4 users", "Throughput stopped growing at 2 users"],
        ),
        (
            {1: point(100, 50), 2: point(110, 600, client=True)},
            "warn",
            ["At 2 users, the client was the limit"],
        ),
        (
            {1: point(100, 50, queries=9), 2: point(200, 60, queries=18), 3: point(300, 600)},
            "warn",
            ["only 18 requests at 2 users."],
        ),
        (
            {1: point(100, 50), 2: point(9999, 1, errors={"http_429": 7})},
            "good",
            ["is 1 user", "At 2 users, 7 requests failed"],
        ),
        ({1: point(100, 50), 2: None}, "warn", ["at least 1 user", "nothing has been measured"]),
        ({1: point(100, 50), 2: ("failed", 1, 1)}, "warn", ["at least 1 user", "the run failed"]),
        ({1: point(100, 50, None)}, "bad", ["was shown to be", "output token was not measured"]),
    ],
)
def test_the_answer_says_what_it_does_not_show(points, tone, phrases):
    notices = capacity_notices(swept(points))
    said = " ".join(f"{each.title}. {each.text}" for each in notices)
    assert notices[0].tone == tone
    assert [phrase for phrase in phrases if phrase not in said] == []


def test_loads_that_are_close_together_show_no_plateau():
    sweep = swept({30: point(300, 50), 31: point(310, 50), 32: point(320, 50)})
    assert not any("stopped growing" in each.title for each in capacity_notices(sweep))


def test_with_no_bound_no_limit_is_claimed_and_the_plateau_is_the_best():
    sweep = swept({1: point(100, 50), 2: point(195, 60), 8: point(200, 400)}, bounded=False)
    assert "No bound was given. Add --max-ttft-ms" in capacity_notices(sweep)[0].title
    table = cells_table(sweep)
    assert [row["concurrency"] for row in table.rows if row["best"]] == [2]
    assert table.figure("most_load_within_bounds") is None


def test_a_cell_with_failed_requests_has_only_their_count():
    sweep = swept({1: point(100, 50), 2: point(9999, 600, errors={"http_429": 7, "stall": 1})})
    row = cells_table(sweep).rows[1]
    assert (row["failed_requests"], row["within_bounds"]) == (8, False)
    assert "tokens_per_second" not in row


def test_each_prompt_length_and_each_varied_bound_has_its_own_answer():
    points = {
        f"{users} {length} {bound_ms}": point(100 * users, users * length)
        for users in (1, 4)
        for length in (8, 64)
        for bound_ms in (100, 300)
    }
    sweep = swept(points, ("concurrency", "input_tokens", "max_ttft_ms"))
    best = [row for row in cells_table(sweep).rows if row["best"]]
    assert {(row["input_tokens"], row["max_ttft_ms"]): row["concurrency"] for row in best} == {
        (8, 100): 4,
        (8, 300): 4,
        (64, 100): 1,
        (64, 300): 4,
    }


def test_a_token_bound_picks_the_best_setting_where_it_does_not_judge_the_run():
    fast_but_late = ("ok", *point(900, 600)[1:3], point(900, 600)[3] | {"failed_rules": []})
    sweep = swept({1: point(100, 50), 8: fast_but_late}, ("threads",))
    assert best_table(sweep).rows[0]["setting"] == "threads=1"


@pytest.mark.slow
def test_the_page_draws_tokens_against_their_times_with_the_bounds(open_page, tmp_path):
    write_page(sweep_page(usual().folder), tmp_path / "page.html")
    opened = open_page(tmp_path / "page.html", width=NARROW)
    title = "Throughput against time to the first token"
    (curve,) = opened.traces(title)
    assert (curve["x"], curve["y"]) == ([50, 90, 400, 900], [100, 200, 380, 390])
    assert curve["marker"]["symbol"] == ["circle", "circle", "star", "circle-open"]
    lines = opened.card(title).locator(".chart").evaluate("chart => chart.layout.shapes")
    assert [line["x0"] for line in lines] == [TTFT_MS]
    assert opened.traces("Throughput against time per output token")[0]["x"] == [20, 20, 20, 80]
    assert "The most within the bounds is 4 users" in opened.text
    assert not opened.scrolls_sideways
