"""When two spellings mean the same, and how users' text is shown."""

import contextlib
import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from itgen.errors import InputError

# These mean "no value" wherever they stand, a label column included.
NO_VALUE = frozenset(
    {"", "?", "nan", "#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
)
# These mean it among numbers and dates only: NA is also Namibia, and None a kind of treatment.
NO_NUMBER = NO_VALUE | {
    *("na", "n/a", "n.a", "<na>", "null", "none", "nil", "nat", "missing", "unknown", "\\n"),
    *(".", "..", "...", "-", "--", "–", "—"),
}
_MOST_PROBLEMS = 30
_UNSEEN = re.compile(r"\x1b\[[0-9;]*m|[\x00\ufeff\u200b]")
_PLAIN_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|[+-]?[0-9]+,0")


def tidy(text: str) -> str:
    """`text` as a reader sees it: no padding, no invisible marks, accents composed."""
    return unicodedata.normalize("NFC", _UNSEEN.sub("", text)).strip()


def as_written(text: str) -> str:
    """One key for all spellings that differ in width, spacing or a closing full stop."""
    return _without_stop(unicodedata.normalize("NFKC", tidy(text)))


def fold(text: str) -> str:
    """Like `as_written`, and letter case makes no difference either."""
    return _without_stop(unicodedata.normalize("NFKC", tidy(text)).casefold())


def _without_stop(text: str) -> str:
    key = " ".join(text.split())
    return key[:-1] if key.endswith(".") and key[-2:-1].isalnum() else key


def number_key(value: float) -> str:
    return str(int(value)) if value.is_integer() else f"{value:.15g}"


def value_key(text: str) -> str:
    """Like `fold`, and 1, +1 and 1.0 share a key too."""
    key = fold(text)
    signed = key.replace("−", "-")
    if len(key) < 16 and _PLAIN_NUMBER.fullmatch(signed):
        return number_key(float(signed.replace(",", ".")))
    return key


def natural_order(text: str) -> tuple[int, float, list[str], str]:
    """A sort key that puts -1 before 1, 2 before 10 and x2 before x10."""
    key = value_key(text)
    if _PLAIN_NUMBER.fullmatch(key):
        return 0, float(key), [], text
    runs = re.split(r"([0-9]+)", key)
    return 1, 0.0, [part.zfill(20) if part.isdigit() else part for part in runs], text


def printable(text: str, width: int = 60) -> str:
    """`text` on one short line, with control characters written as escapes."""
    cut = text if len(text) <= width else text[: width - 3] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in cut)


def quoted(text: str) -> str:
    return f"'{printable(text)}'"


def listed(texts: Iterable[str], most: int = 8) -> str:
    items = list(texts)
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(quoted, items[:most])) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def find_name(wanted: str | int, names: Sequence[str], key: str, noun: str = "column") -> int:
    """The position of the name that the config's `key` gives. A name wins over a position."""
    if isinstance(wanted, str):
        if wanted in names:
            return names.index(wanted)
        same = [i for i, name in enumerate(names) if fold(name) == fold(wanted)]
        if len(same) == 1:
            return same[0]
        if not re.fullmatch(r"-?[0-9]{1,9}", wanted.strip()):
            folded = {fold(name): name for name in names}
            near = difflib.get_close_matches(fold(wanted), folded, n=1, cutoff=0.5)
            hint = f"Did you mean {quoted(folded[near[0]])}? " if near else ""
            raise InputError(
                f"{key}: there is no {noun} {quoted(wanted)}. {hint}The {noun}s are "
                f"{listed(names, 20)}; a position works too, such as -1 for the last"
            )
    if -len(names) <= int(wanted) < len(names):
        return int(wanted) % len(names)
    if str(wanted) in names:
        return names.index(str(wanted))
    raise InputError(
        f"{key}: there is no {noun} at position {wanted}; give a name, or a position from "
        f"0 to {len(names) - 1} (-1 is the last)"
    )


def find_names(wanted: Iterable[str | int], names: Sequence[str], key: str) -> set[str]:
    found = set()
    with Problems(key) as problems:
        for item in wanted:
            with problems.noting():
                found.add(names[find_name(item, names, key)])
    return found


class _SeveralError(InputError):
    """A refusal that keeps its problems apart, to be listed with others."""

    problems: Sequence[str] = ()


class Problems(list[str]):
    """Collects what is wrong with a file inside a `with` block, and refuses it all at the end."""

    def __init__(self, subject: str, found: Iterable[str] = ()) -> None:
        super().__init__(found)
        self._subject = subject

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not self or not isinstance(error, InputError | None):
            return
        if error is not None:
            self._add(error)
        problems = list(dict.fromkeys(self))
        if len(problems) == 1:
            raise InputError(problems[0]) from None
        lines = [f"{self._subject} has {len(problems):,} problems:", *problems[:_MOST_PROBLEMS]]
        refusal = _SeveralError("\n- ".join(lines + ["..."] * (len(problems) > _MOST_PROBLEMS)))
        refusal.problems = problems
        raise refusal from None

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Note a refusal, and go on after this block."""
        try:
            yield
        except InputError as error:
            self._add(error)

    def _add(self, error: InputError) -> None:
        self += error.problems if isinstance(error, _SeveralError) else [str(error)]
