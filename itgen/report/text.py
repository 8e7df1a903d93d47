"""Numbers as a reader sees them, and users' text as nothing but text."""

import json
import re
import unicodedata
from collections.abc import Iterable
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

from itgen.tasks import TaskFacts
from itgen.theory.bound import format_bound, format_measure

_JOINERS = "\u200c\u200d"  # Part of ordinary spelling in Persian and in Indic scripts.
_LATEX = {
    **{sign: "\\" + sign for sign in "#$%&{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*`"},  # Each would be read together with what precedes.
    "_": r"\_",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "ß": r"\ss{}",
    "æ": r"\ae{}",
    "Æ": r"\AE{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
    "δ": r"$\delta$",
    "−": "$-$",
    "×": r"$\times$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "–": r"\textendash{}",
    "…": r"\dots{}",
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def code_point(character: str) -> str:
    return f"<U+{ord(character):04X}>"


def visible(text: str) -> str:
    """`text` on one line, with each control or direction character spelled out."""
    if text.isprintable():
        return text
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(
        code_point(c) if unicodedata.category(c) in hidden and c not in _JOINERS else c
        for c in text
    )


def as_latex(text: str) -> str:
    """ASCII that any TeX engine prints as `text`. What its base fonts lack is spelled out."""
    characters = unicodedata.normalize("NFC", visible(text))
    return re.sub(r"-(?=-)", "-{}", "".join(map(_latex_character, characters)))


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return as_latex(code_point(character))


def percent_bound(value: float) -> str:
    """An upper bound as a percentage, rounded up to three digits."""
    rounded = Decimal(format_bound(value, 3).replace(",", "")).scaleb(2)
    return f"{rounded:.1f}%" if 10 <= rounded < 100 else f"{rounded:f}%"


def percent(value: float | None) -> str:
    """A measured share, rounded to the nearest."""
    return "–" if value is None else f"{value:.2%}" if abs(value) < 0.1 else f"{value:.1%}"


def percent_floor(value: float) -> str:
    """A lower bound as a percentage, rounded down."""
    return f"{Decimal(repr(value)).scaleb(2).quantize(Decimal('0.1'), ROUND_FLOOR)}%"


def error(value: float | None, task: TaskFacts) -> str:
    """A measured error: a share, or for a regression a number in the target's units."""
    return percent(value) if task.cap is None or value is None else format_measure(value)


def error_bound(value: float, task: TaskFacts) -> str:
    return percent_bound(value) if task.cap is None else format_bound(value)


def table_figure(value: float | None) -> str:
    """A measurement in a table of bounds: four decimals, unless its size calls for another form."""
    if value is None:
        return "–"
    return re.sub("^-", "−", f"{value:z.4f}" if abs(value) <= 1 else format_measure(value))


def table_bound(value: float | None) -> str:
    return "–" if value is None else format_bound(value)


def table_count(value: int | None) -> str:
    return "–" if value is None else f"{value:,}"


def promise(risk: float, task: TaskFacts) -> str:
    """What a certificate says, in words."""
    return f"{task.an_error} of at most {error_bound(risk, task)} on {task.new_examples}"


def delta_text(delta: float) -> str:
    """A δ as it was typed; a share of one, rounded up."""
    return repr(delta) if len(repr(delta)) <= 10 else format_bound(delta)


def total_delta(deltas: Iterable[float]) -> Decimal:
    """Σδ, rounded up to four digits. Decimal arithmetic keeps 3 × 0.05 from exceeding 0.15."""
    total = sum((Decimal(repr(delta)) for delta in deltas), Decimal(0))
    return Context(4, ROUND_CEILING).plus(total).normalize()


def confidence(deltas: Iterable[float]) -> Decimal:
    """1 − Σδ in percent, never rounded up; at least 0."""
    exact = Context(400)  # Enough digits for the smallest δ that a float holds.
    return max(Decimal(0), exact.subtract(100, 100 * total_delta(deltas)).normalize(exact))


def as_typed(setting: object) -> str:
    return setting if isinstance(setting, str) else json.dumps(setting, ensure_ascii=False)


def in_words(setting: object) -> str:
    """A setting for a reader. A schedule becomes "polynomial, scale 0.1, power 0.2"."""
    if isinstance(setting, dict):
        parts = (f"{key} " * (key != "kind") + in_words(x) for key, x in setting.items())
        return ", ".join(parts) or "none"
    if isinstance(setting, list) and setting:
        return f"[{('; ' if isinstance(setting[0], dict) else ', ').join(map(in_words, setting))}]"
    return "none" if setting is None or setting == [] else as_typed(setting)


def listed(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last
