"""Numbers and dates as people write them: 1,234.5 and 1 234,5, (12), $12, 12% and 31 Jan 2024.

A date or a time of day becomes days since 30 December 1899, as spreadsheets count.
"""

import datetime
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

UNIX_EPOCH = 25_569
ORDERS = ("dmy", "mdy", "ymd")

_ORIGIN = datetime.date(1899, 12, 30).toordinal()
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, 9)
}
_CLOCK = re.compile(
    r"(?:^|t|,? )(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?(am|pm)? ?"
    r"(?:z|utc|gmt|([+-])(\d\d):?(\d\d)?)?$",
    re.ASCII,
)
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)", re.ASCII)
_YEAR_AND_MONTH = re.compile(r"((?:19|20)\d\d)-(0[1-9]|1[0-2])", re.ASCII)
_SHORT_FIRST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)", re.ASCII)
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_MONTH = r"(?P<month>[a-z]{3,9})\.?"
_YEAR = r",?[ /-](?P<year>\d{4}|\d\d)"
_NAMED = [re.compile(f"{a}[ /-]{b}{_YEAR}", re.ASCII) for a, b in ((_DAY, _MONTH), (_MONTH, _DAY))]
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


class OpenDate(NamedTuple):
    """A date such as 01/02/03, whose meaning depends on the order of day, month and year."""

    first: int
    second: int
    third: int
    clock: float
    dotted: bool

    def days(self, order: str) -> float:
        """NaN if there is no such date in this order."""
        part = dict(zip(order, (self.first, self.second, self.third), strict=True))
        return _days(_full_year(part["y"]), part["m"], part["d"]) + self.clock


def read_date(text: str) -> float | OpenDate | None:
    """The date or time that folded `text` spells, if any. A time with an offset moves to UTC."""
    clock = 0.0
    if match := _CLOCK.search(text):
        text, clock = text[: match.start()], _share_of_day(match)
    if not text:
        days = 0.0 if match else math.nan
    elif match := _YEAR_FIRST.fullmatch(text):
        days = _days(int(match[1]), int(match[3]), int(match[4]))
    elif match := _SHORT_FIRST.fullmatch(text):
        return OpenDate(int(match[1]), int(match[3]), int(match[4]), clock, match[2] == ".")
    elif match := _YEAR_AND_MONTH.fullmatch(text):
        days = _days(int(match[1]), int(match[2]), 1)
    elif match := _NAMED[0].fullmatch(text) or _NAMED[1].fullmatch(text):
        month = _MONTHS.get(match["month"], 0)
        days = _days(_full_year(int(match["year"])), month, int(match["day"]))
    else:
        return None
    return None if math.isnan(days + clock) else days + clock


def possible_orders(dates: Mapping[int, OpenDate]) -> list[str]:
    """The orders that make a date of the most cells: one, unless the cells leave it open."""
    cells = {date._replace(clock=0.0) for date in dates.values()}
    valid = {order: sum(not math.isnan(cell.days(order)) for cell in cells) for order in ORDERS}
    orders = [order for order in ORDERS if valid[order] == max(valid.values())]
    # A table spans fewer years than a month has days.
    few_last = len({cell.third for cell in cells}) < len({cell.first for cell in cells})
    if few_last and "ymd" in orders and len(orders) > 1:
        orders.remove("ymd")
    if orders == ["dmy", "mdy"] and all(c.dotted or c.first == c.second for c in cells):
        return ["dmy"]
    return orders


def _full_year(year: int) -> int:
    return year if year >= 100 else year + (2000 if year < 50 else 1900)


def _days(year: int, month: int, day: int) -> float:
    try:
        return float(datetime.date(year, month, day).toordinal() - _ORIGIN)
    except ValueError:
        return math.nan


def _share_of_day(match: re.Match[str]) -> float:
    hour, minute, second, half, sign, offset_hours, offset_minutes = match.groups()
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
    offset = (int(offset_hours or 0) * 60 + int(offset_minutes or 0)) * (-1 if sign == "-" else 1)
    seconds = (hours * 60 + int(minute) - offset) * 60 + float((second or "0").replace(",", "."))
    return seconds / 86_400 if int(minute) < 60 else math.nan
