"""The error for refused input, the checks on numbers that raise it, and warnings."""

import contextlib
import math
import numbers
import warnings
from collections.abc import Collection, Iterator
from typing import Any

__all__ = ["InputError"]


class InputError(ValueError):
    """A config, file or call that itgen refuses. The message names the cause and the fix.

    Examples:
        >>> try:
        ...     itgen.runs.load_config({"sgld.step": 50})
        ... except itgen.InputError as error:
        ...     print(error)
        unknown config key 'sgld.step'; did you mean sgld.steps?
    """


class ItgenWarning(UserWarning):
    """A sign that a condition of the bounds fails, or that training differs from what was meant."""


def warn(message: str) -> str:
    """Give `message` to Python's `warnings`, and return it for the report."""
    warnings.warn(message, ItgenWarning, stacklevel=3)
    return message


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """The messages that `warn` is given inside this block, which then does not show them."""
    messages: list[str] = []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def collect(message: Any, category: type[Warning], *place: Any, **options: Any) -> None:
            if not issubclass(category, ItgenWarning):
                show(message, category, *place, **options)
            elif str(message) not in messages:
                messages.append(str(message))

        warnings.simplefilter("always", ItgenWarning)
        warnings.showwarning = collect
        yield messages


def check_number(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    finite: bool = True,
) -> float:
    """`value` as a float, if it is a number within the limits. NaN never is."""
    try:
        number = math.nan if isinstance(value, bool | str) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if (
        (math.isfinite(number) if finite else not math.isnan(number))
        and (at_least is None or number >= at_least)
        and (above is None or number > above)
        and (at_most is None or number <= at_most)
        and (below is None or number < below)
    ):
        return number
    limits = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    wanted = " and ".join(f"{word} {x:g}" for word, x in limits.items() if x is not None)
    noun = "a finite number" if finite else "a number"
    raise InputError(f"{name} must be {noun}{', ' if wanted else ''}{wanted}; got {value!r}")


def check_delta(value: Any) -> float:
    delta = check_number("delta", value, above=0, below=1)
    for message in delta_warnings(delta):
        warn(message)
    return delta


def delta_warnings(delta: float) -> tuple[str, ...]:
    message = (
        f"delta is the chance that the certificate FAILS, so with {delta:g} it may be false more "
        f"often than true. For a confidence of {delta:g}, pass delta={1 - delta:.10g}."
    )
    return (message,) * (delta > 0.5)


def check_integer(name: str, value: Any, *, at_least: int = 1) -> int:
    """`value` as an int, if it is a whole number of at least `at_least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < at_least:
        raise InputError(f"{name} must be a whole number, at least {at_least}; got {value!r}")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
