"""Draw docs/dashboard.png: TensorBoard's first two charts of the default `itgen train`.

It needs playwright, and chromium on the PATH.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import Page, sync_playwright
from tensorboard.program import TensorBoard

from itgen.runs import load_config, run_sgld

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "dashboard.png"
FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
CHARTS = 2


def photograph(page: Page, address: str, out: Path) -> None:
    page.goto(f"{address}#custom_scalars&_smoothingWeight=0")
    cards = [page.locator("tf-custom-scalar-multi-line-chart-card").nth(i) for i in range(CHARTS)]
    for card in cards:
        card.get_by_text("Matches (4)").wait_for()
        card.locator(".toggle-matches-button").dispatch_event("click")
        for control in ("#buttons", "#matches-list-title"):
            card.locator(control).evaluate("element => element.style.display = 'none'")
    page.locator("tf-custom-scalar-dashboard").get_by_text("Ignore outliers").click()
    page.wait_for_timeout(3000)  # The legends slide open.
    boxes = [box for card in cards if (box := card.bounding_box())]
    left, top = boxes[0]["x"] - 8, boxes[0]["y"] - 8
    width = max(box["x"] + box["width"] for box in boxes) + 8 - left
    height = max(box["y"] + box["height"] for box in boxes) + 4 - top
    page.screenshot(path=out, clip={"x": left, "y": top, "width": width, "height": height})


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--out", type=Path, default=PICTURE)
    arguments.add_argument("--run", type=Path, help="a finished run to show in place of a new one")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        run = options.run or run_sgld(load_config(), Path(scratch, "run")).path
        server = TensorBoard()
        # From this folder, the runs bear just the names of the lines.
        server.configure(logdir=str(run / "tensorboard"), host="127.0.0.1", port=0)
        address = server.launch()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(viewport={"width": 1150, "height": 800}, device_scale_factor=2.3)
        page.set_default_timeout(300_000)
        photograph(page, address, options.out)
        browser.close()


if __name__ == "__main__":
    main()
