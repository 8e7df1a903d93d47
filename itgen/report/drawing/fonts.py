"""The figures' font, and a small copy of it for PDF."""

import atexit
import functools
import shutil
import string
import tempfile
from pathlib import Path

from fontTools import subset
from matplotlib import font_manager
from matplotlib.font_manager import FontProperties

FAMILY = "DejaVu Sans"
_COMMON = frozenset(f"{string.ascii_letters}{string.digits}{string.punctuation} öδ−×≤≥…⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def _file(weight: str | int) -> str:
    return font_manager.findfont(FontProperties(family=FAMILY, weight=weight))


@functools.cache
def glyphs() -> frozenset[int]:
    """The code points that both the regular and the bold face have."""
    fonts = (font_manager.get_font(_file(weight)) for weight in ("normal", "bold"))
    return frozenset.intersection(*(frozenset(font.get_charmap()) for font in fonts))


@functools.cache
def _small_copy(weight: str | int) -> Path:
    options = subset.Options(hinting=False, notdef_outline=True)
    options.drop_tables += ["GSUB", "GPOS", "GDEF", "MATH", "FFTM", "kern"]
    folder = tempfile.mkdtemp(prefix="itgen-font-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with subset.load_font(_file(weight), options, dontLoadGlyphNames=True) as font:
        subsetter = subset.Subsetter(options)
        subsetter.populate(text="".join(_COMMON))
        subsetter.subset(font)
        font.save(path := Path(folder, "font.ttf"))
    return path


def for_pdf(text: str, font: FontProperties) -> FontProperties:
    """A PDF embeds only the glyphs that it uses. Cutting those out of the whole font takes longer
    than drawing the figure, so common text is set in a copy that has little else."""
    if not _COMMON.issuperset(text) or font.get_style() != "normal":
        return font
    try:
        path = _small_copy(font.get_weight())
    except OSError:
        return font
    return FontProperties(fname=path, size=font.get_size()) if path.is_file() else font
