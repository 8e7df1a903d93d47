"""A figure's SVG as part of the page, where its colours follow the reader's light or dark mode."""

import colorsys
import re
from collections.abc import Iterable
from xml.etree import ElementTree

from matplotlib.colors import to_hex, to_rgb

_PAPER, _INK = 0.09, 0.93  # The lightness that white and black take in dark mode.
_COLOUR = re.compile(r"#([0-9a-f]{6})\b")
_VARIABLE = re.compile(r"var\(--c([0-9a-f]{6}),")


def as_markup(svg: bytes) -> str:
    """An `svg` element without a size, in which each colour is a CSS variable."""
    root = ElementTree.fromstring(svg)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {key.rpartition("}")[2]: x for key, x in element.attrib.items()}
        if element.tag == "g":
            element.attrib.pop("id", None)  # Every figure numbers its groups alike.
        if style := element.get("style"):
            element.set("style", _COLOUR.sub(r"var(--c\1,#\1)", style))
        if element.tag == "rect" and (fill := element.get("fill")):  # A hatch's background.
            element.set("style", _COLOUR.sub(r"var(--c\1,#\1)", f"fill: {fill}"))
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if child.tag not in ("metadata", "style")]
    root.attrib = {"viewBox": root.attrib["viewBox"], "aria-hidden": "true"}
    return ElementTree.tostring(root, encoding="unicode")


def in_the_dark(colour: str) -> str:
    """The same hue, as far from a dark page as `colour` is from a white one."""
    hue, lightness, saturation = colorsys.rgb_to_hls(*to_rgb(colour))
    distance = 1 - lightness
    if saturation > 0.25:
        # A dark page would swallow the middle tones, and the lightest would all look white.
        distance = min(1.25 * distance, 0.55 + 0.2 * distance)
    return to_hex(colorsys.hls_to_rgb(hue, _PAPER + (_INK - _PAPER) * distance, 0.85 * saturation))


def dark_variables(markups: Iterable[str]) -> str:
    """CSS declarations that give these figures their dark colours."""
    codes = sorted({code for markup in markups for code in _VARIABLE.findall(markup)})
    return " ".join(f"--c{code}: {in_the_dark(f'#{code}')};" for code in codes)
