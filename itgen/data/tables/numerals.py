"""Numbers as people write them: 1,234.5 and 1 234,5, (12) and 12-, $12 and 12%."""

import re
from typing import NamedTuple

# One mark before exactly three digits: a decimal mark, or a separator of thousands.
AMBIGUOUS = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"

_ambiguous = re.compile(AMBIGUOUS)
_CURRENCY = re.compile(r"^([+-]?)[$€£¥₹] ?| ?[$€£¥₹]$")
_GROUPED = r"[1-9]\d{{0,2}}(?:{0}\d{{3}})+|[1-9]\d?(?:{0}\d\d)+{0}\d{{3}}"
_FORMS = [
    (
        mark,
        re.compile(
            rf"(?=.?\d)(\d*|{_GROUPED.format(group)})(?:{point}(\d*))?(e[+-]?\d+)?", re.ASCII
        ),
    )
    for mark, group, point in (("point", "[, '’]", r"\."), ("comma", "[. '’]", ","))
]


class Numeral(NamedTuple):
    """`mark` is the decimal mark that the spelling shows, if it shows one.

    If `ambiguous`, `value` takes that mark as decimal; the other reading is 1000 times as large.
    """

    value: float
    mark: str | None = None
    ambiguous: bool = False


def read_numeral(text: str) -> Numeral | None:
    """The number that folded `text` spells, if any."""
    text = text.replace("−", "-").replace("–", "-")
    factor = 1.0
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1].strip()
    elif text.endswith("-"):
        text = "-" + text[:-1]
    text = _CURRENCY.sub(r"\1", text)
    if text.endswith("%"):
        text, factor = text[:-1].rstrip(), 0.01
    if text.startswith(("+", "-")):
        text, factor = text[1:], -factor if text[0] == "-" else factor
    if text in ("inf", "infinity", "∞"):
        return Numeral(factor * float("inf"))
    if _ambiguous.match(text) and text[0].isdigit():
        mark = "point" if "." in text else "comma"
        return Numeral(factor * float(text.replace(",", ".")), mark, ambiguous=True)
    for mark, form in _FORMS:
        if match := form.fullmatch(text):
            digits = re.sub(r"\D", "", match[1])
            if digits or match[2]:
                value = float(f"{digits}.{match[2] or 0}{match[3] or ''}")
                return Numeral(factor * value, mark if "." in text or "," in text else None)
    return None
