import base64
import json
import re
import shutil

import pytest

from itgen.theory.bound import format_bound

CHROMIUM = shutil.which("chromium")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SMALLEST_TEXT = """Math.min(...[...document.querySelectorAll('svg text')].map(text =>
    parseFloat(getComputedStyle(text).fontSize)
    * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b)))"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def alone(browser, report, tmp_path_factory):
    """The page in a folder of its own, with what it asked for and complained of."""
    url = shutil.copy(
        report.out / "report.html", tmp_path_factory.mktemp("sent") / "a.html"
    ).as_uri()
    page = browser.new_page(offline=True)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(url)
    yield page
    assert [address for address in requests if not address.startswith("data:")] == [url]
    assert not complaints


@pytest.fixture
def page(alone):
    alone.set_viewport_size({"width": 1200, "height": 800})
    alone.emulate_media(media="screen", color_scheme="light")
    return alone


@pytest.mark.parametrize(("width", "media"), [(1200, "screen"), (360, "screen"), (660, "print")])
def test_the_page_fits_and_its_figures_can_be_read(page, width, media):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(media=media)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(SMALLEST_TEXT) >= (11 if media == "screen" else 9)
    assert page.evaluate(
        "[...document.querySelectorAll('.drawing')].every(x => x.scrollWidth <= x.clientWidth)"
    )


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_and_its_figures_follow_the_colour_scheme(page, scheme):
    page.emulate_media(color_scheme=scheme)

    def is_dark(selector, colour):
        value = page.locator(selector).first.evaluate(f"x => getComputedStyle(x).{colour}")
        return sum(map(int, re.findall(r"\d+", value)[:3])) < 3 * 128

    paper = [is_dark("body", "backgroundColor"), is_dark(".drawing path", "fill")]
    ink = [is_dark("body", "color"), is_dark("#figure-sgld-gap-log text:last-of-type", "fill")]
    assert paper == [scheme == "dark"] * 2 and ink == [scheme == "light"] * 2


def test_every_figure_and_table_can_be_downloaded_from_the_page_alone(page, report):
    patterns = ("figures/*", "tables/*", "bounds.*")
    files = {path.name: path for pattern in patterns for path in report.out.glob(pattern)}
    links = dict(
        page.evaluate("[...document.links].filter(a => a.download).map(a => [a.download, a.href])")
    )
    assert links.keys() == files.keys()
    for name, address in links.items():
        assert base64.b64decode(address.partition(",")[2]) == files[name].read_bytes()
    assert page.locator("table").count() == page.locator(".table:has(a[download$='.tex'])").count()
    for name in ("sgld-gap-log.pdf", "certificates.tex"):
        with page.expect_download() as started:
            page.locator(f"a[download='{name}']").click()
        assert started.value.suggested_filename == name
        assert started.value.path().read_bytes() == files[name].read_bytes()


def test_the_page_alone_is_whole(page, report, table):
    page.evaluate("scrollTo(0, 0)")
    assert page.locator("script, b, i").count() == 0
    assert page.locator(".drawing svg").count() == len(list((report.out / "figures").glob("*.png")))
    ids = page.evaluate("[...document.querySelectorAll('[id]')].map(x => x.id)")
    assert len(ids) == len(set(ids))

    assert page.locator("h2").first.inner_text() == "Verdict"
    assert "the tightest guarantee" in page.locator(".headline").inner_text()
    assert page.locator(".headline").bounding_box()["y"] < 300
    assert "a_<i>$&.csv" in page.locator("h1").inner_text()
    assert table.columns[0] in page.locator("#regions").inner_text()
    assert table.labels[1] in page.locator("#pacbayes-patterns").inner_text()

    result = json.loads((report.out / "sgld" / "result.json").read_text())
    certified, expected = (
        page.locator(".certificates tr:has-text('SGLD') .main").first,
        page.locator(".gaps .main").first,
    )
    assert certified.inner_text() == format_bound(result["bounds"]["certificate"]["risk"])
    colour = "cell => getComputedStyle(cell).color"
    assert certified.evaluate(colour) != expected.evaluate(colour)
    record = page.locator("#record").inner_text()
    for fact in (result["data"]["sha256"], result["versions"]["torch"], "noise_std", "seed"):
        assert fact in record
