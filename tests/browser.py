"""Headless Chromium for the HTML pages' tests. `tests/conftest.py` makes the fixtures available."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

WIDE, NARROW = 1280, 390
_NAMES = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
_CLIPPED_LABELS = """() => {
    const all = (selector, within) => [...within.querySelectorAll(selector)];
    const box = (element) => element.getBoundingClientRect();
    const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3;
    const found = all('td, th, td > span, dd, .stats strong, h3', document)
        .filter((each) => each.offsetParent && each.scrollWidth > each.clientWidth + 1);
    for (const chart of all('.chart', document).filter((each) => each.offsetParent)) {
        const frame = box(chart);
        const texts = all('text', chart).filter((text) => text.textContent && box(text).width
            && !text.closest('.hoverlayer') && getComputedStyle(text).opacity !== '0');
        const boxes = texts.map(box);
        const toolbars = all('.modebar', chart).map(box);
        found.push(...texts.filter((_, at) => {
            const own = boxes[at];
            return own.left < frame.left - 1 || own.right > frame.right + 1
                || own.top < frame.top - 1 || own.bottom > frame.bottom + 1
                || [...toolbars, ...boxes.slice(at + 1)].some((other) => overlap(own, other));
        }));
    }
    return found.map((each) => each.textContent);
}"""


@contextmanager
def launched_chromium():
    from playwright.sync_api import sync_playwright

    names = filter(None, (os.environ.get("CHROMIUM"), *_NAMES))
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("Chromium is not on PATH; run tools/chromium.sh install, or set CHROMIUM")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_OFFLINE)
        yield browser
        browser.close()


class OpenPage:
    """A page whose charts are drawn. `page` is Playwright's."""

    def __init__(self, browser, path, dark=False, width=WIDE):
        url = Path(path).absolute().as_uri()
        self.problems = []
        self.page = page = browser.new_page(
            viewport={"width": width, "height": 900},
            color_scheme="dark" if dark else "light",
            offline=True,
            has_touch=width == NARROW,
        )
        page.set_default_timeout(120_000)

        def on_console(message):
            if message.type in ("error", "warning"):
                self.problems.append(f"console: {message.text}")

        def on_request(request):
            if request.url != url and not request.url.startswith(("data:", "blob:")):
                self.problems.append(f"request: {request.url}")

        def on_dialog(dialog):
            self.problems.append(f"dialog: {dialog.message}")
            dialog.dismiss()

        page.on("console", on_console)
        page.on("request", on_request)
        page.on("dialog", on_dialog)
        page.on("pageerror", lambda error: self.problems.append(f"exception: {error}"))
        page.goto(url)
        self.wait_until_drawn()

    def wait_until_drawn(self):
        self.page.wait_for_selector("html:not([aria-busy])", state="attached")

    def open_tab(self, label):
        self.page.get_by_role("tab", name=label, exact=True).click()
        self.wait_until_drawn()

    def card(self, title):
        """The visible chart or table with this heading."""
        heading = self.page.get_by_role("heading", name=title, exact=True, level=3)
        return self.page.locator(".card:visible").filter(has=heading)

    def rows(self, title):
        """A table's visible rows, as the text under each heading."""
        return self.card(title).evaluate(
            """card => {
                const names = [...card.querySelectorAll('th')].map(th => th.textContent.trim());
                return [...card.querySelectorAll('tbody tr:not([hidden])')].map(row =>
                    Object.fromEntries([...row.cells].map((td, n) => [names[n], td.textContent])));
            }"""
        )

    def traces(self, title):
        """The data that Plotly drew in a chart."""
        return self.card(title).locator(".chart").evaluate("chart => chart.data")

    @property
    def text(self):
        """All that is visible, the charts' labels included."""
        return self.page.inner_text("body")

    @property
    def scrolls_sideways(self):
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")

    def clipped_labels(self):
        """The visible labels and cells that are cut off by their box, or overlap a neighbour."""
        return self.page.evaluate(_CLIPPED_LABELS)

    def screenshot(self, path):
        self.page.screenshot(path=path, full_page=True)


@pytest.fixture(scope="module")
def chromium():
    """For one module only, because Playwright's event loop holds the thread while it is open."""
    with launched_chromium() as browser:
        yield browser


@pytest.fixture
def open_page(chromium):
    """Opens an HTML file. A console error, an exception, a dialog or a request fails the test."""
    opened = []

    def open_(path, *, dark=False, width=WIDE):
        opened.append(OpenPage(chromium, path, dark, width))
        return opened[-1]

    yield open_
    for each in opened:
        each.page.context.close()
    assert [problem for each in opened for problem in each.problems] == []
