import json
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

pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        yield browser
        browser.close()


@pytest.mark.parametrize(("width", "media"), [(1200, "screen"), (360, "screen"), (660, "print")])
def test_the_page_alone_is_whole_and_fits(browser, report, table, tmp_path, width, media):
    url = shutil.copy(report.out / "report.html", tmp_path / "alone.html").as_uri()
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    page.emulate_media(media=media)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(url)

    assert [address for address in requests if not address.startswith("data:")] == [url]
    assert not complaints
    assert page.locator("script, b, i").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    loaded = page.evaluate("[...document.images].map(i => i.naturalWidth > 0 && i.alt != '')")
    assert loaded == [True] * len(list((report.out / "figures").glob("*.png")))

    assert page.locator("h2").first.inner_text() == "Verdict"
    assert "the tightest guarantee" in page.locator(".headline").inner_text()
    assert page.locator(".headline").bounding_box()["y"] < 300
    assert "a_<i>$&.csv" in page.locator("h1").inner_text()
    assert table.columns[0] in page.locator("#regions").inner_text()
    assert table.labels[1] in page.locator("#pacbayes-patterns").inner_text()

    result = json.loads((report.out / "sgld" / "result.json").read_text())
    certified, expected = (
        page.locator(".certificates .main").first,
        page.locator(".gaps .main").first,
    )
    assert certified.inner_text() == format_bound(result["bounds"]["certificate"]["risk"])
    colour = "cell => getComputedStyle(cell).color"
    assert certified.evaluate(colour) != expected.evaluate(colour)
    record = page.locator("#record").inner_text()
    for fact in (result["data"]["sha256"], result["versions"]["torch"], "noise_std", "seed"):
        assert fact in record
    page.close()
