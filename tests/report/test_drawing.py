import io
import re

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from itgen.report import drawing
from itgen.report.drawing.inline import in_the_dark

pytestmark = pytest.mark.slow

LABEL = "<i>fill: #123456</i> Ж"


@pytest.fixture(scope="module")
def drawn():
    with drawing.styled():
        figure, axes = drawing.canvas(drawing.HALF, 2)
        (line,) = axes.plot([0, 1, 2], [0, 1, 9], "o--", color=drawing.CERTIFIED)
        axes.bar(1, 2, hatch="//", color="white", edgecolor=drawing.MUTED)
        axes.set(ylim=(0, 3), ylabel="up", title="Title")
        drawing.legend(
            figure, [(line, LABEL), (line, "A name that is too long for two columns")], columns=2
        )
        plot = drawing.finish(figure, "name", "")
        figure.set_layout_engine("none")
        FigureCanvasAgg(figure)
        figure.savefig(direct := io.BytesIO(), format="png", dpi=200)
        return figure, plot, direct.getvalue()


def test_a_recorded_figure_looks_like_one_that_was_saved_directly(drawn):
    _, plot, direct = drawn
    ours, theirs = (imread(io.BytesIO(png)) for png in (plot.png, direct))
    assert ours.shape == theirs.shape
    ink, different = (theirs.min(-1) < 0.5).sum(), (abs(ours - theirs).max(-1) > 0.5).sum()
    assert different < 0.1 * ink


def test_a_legend_takes_fewer_columns_than_would_overrun_the_figure(drawn):
    first, second = (text.get_window_extent() for text in drawn[0].legends[0].get_texts())
    assert first.x0 == second.x0


def test_the_pdf_embeds_its_fonts_and_none_is_of_type_3(drawn):
    pdf = drawn[1].pdf
    assert pdf.count(b"/FontFile2") == pdf.count(b"/CIDFontType2") > 0 and b"/Type3" not in pdf


def test_every_colour_of_the_markup_can_be_changed_and_its_text_is_left_alone(drawn):
    markup = drawn[1].markup
    assert "&lt;i&gt;fill: #123456&lt;/i&gt; Ж</text>" in markup
    styles = " ".join(re.findall(r'style="([^"]*)"', markup))
    assert f"var(--c{drawing.CERTIFIED[1:]}," in styles and ": #" not in styles


@pytest.mark.parametrize(
    "colour",
    [drawing.CERTIFIED, drawing.MEASURED, drawing.MUTED, drawing.GUESSED, *drawing.EXPECTED],
)
def test_each_line_stands_out_from_the_dark_page(colour):
    def luminance(code):
        channels = np.array(to_rgb(code))
        linear = np.where(channels < 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722] + 0.05

    # The contrast that WCAG asks of graphics.
    assert luminance(in_the_dark(colour)) / luminance(in_the_dark("#ffffff")) >= 3
