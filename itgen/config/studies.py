"""The sections of a config that only studies of many runs read."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from itgen._options import option
from itgen.errors import InputError, check_choice, check_integer, check_number

METHODS = ("sgld", "pacbayes")
MAX_RUNS = 100_000
MAX_CANDIDATES = 1_000
_WORKERS = "runs at a time; by default one for each GPU or core, unless the runs are very short"


def check_run_counts(supersamples: Any, splits: Any, prefix: str = "") -> None:
    reasons = (
        ("supersamples", supersamples, "an interval, which is taken over supersamples"),
        ("splits", splits, "an estimate of information, which compares runs on one supersample"),
    )
    for key, count, purpose in reasons:
        if check_integer(prefix + key, count, at_least=0) < 2:
            raise InputError(f"{prefix}{key}={count} is too few for {purpose}; use at least 2")
    if supersamples * splits > MAX_RUNS:
        raise InputError(
            f"{supersamples:,} supersamples of {splits:,} splits are more than {MAX_RUNS:,} runs; "
            f"lower {prefix}supersamples or {prefix}splits"
        )


@dataclass(frozen=True, kw_only=True)
class GapConfig:
    """`itgen gap`. Its n is `data.train_size`: by default, as many as keep supersamples apart."""

    method: str = option("sgld", "the learner: sgld or pacbayes")
    supersamples: int = option(5, "supersamples of n pairs, over which intervals are taken")
    splits: int = option(30, "runs on each supersample, each with its own coins")
    workers: int | None = option(None, _WORKERS)

    def __post_init__(self) -> None:
        check_choice("gap.method", self.method, METHODS)
        check_run_counts(self.supersamples, self.splits, "gap.")
        if self.workers is not None:
            check_integer("gap.workers", self.workers)


@dataclass(frozen=True, kw_only=True)
class PlanConfig:
    """What `itgen plan` solves for."""

    gap: float | None = option(None, "a wanted bound on the expected gap")
    information: float | None = option(None, "a wanted bound on the information, in nats")
    solve: str = option("noise", "what is changed to meet it: noise or steps")
    bound: str | None = option(None, "the a priori bound that must meet it; null: the tightest")
    parameters: int | None = option(
        None, "d; with data.train_size and sgld.lr it spares reading the data"
    )
    radius: float | None = option(None, "convex schedule: B, the largest norm of the comparator")
    lipschitz: float | None = option(None, "convex schedule: the loss's Lipschitz constant")
    sub_gaussian: float | None = option(None, "convex schedule: R, the loss's for every weight")
    json: bool = option(False, "print JSON")

    def __post_init__(self) -> None:
        check_choice("plan.solve", self.solve, ("noise", "steps"))
        convex = ("radius", "lipschitz", "sub_gaussian")
        for key in ("gap", "information", *convex):
            if getattr(self, key) is not None:
                check_number(f"plan.{key}", getattr(self, key), above=0, at_most=1e30)
        if self.parameters is not None:
            check_integer("plan.parameters", self.parameters)
        if not isinstance(self.json, bool):
            raise InputError(f"plan.json must be true or false; got {self.json!r}")
        if self.gap is not None and self.information is not None:
            raise InputError("set only one of plan.gap and plan.information")
        if self.gap is None and self.information is None and (self.solve == "steps" or self.bound):
            raise InputError(
                "plan.solve and plan.bound need a budget: plan.gap or plan.information"
            )
        missing = [f"plan.{key}" for key in convex if getattr(self, key) is None]
        if 0 < len(missing) < len(convex):
            raise InputError(f"the convex schedule also needs {' and '.join(missing)}")


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """The grid of `itgen sweep`."""

    method: str = option("sgld", "the learner: sgld or pacbayes")
    grid: dict[str, Any] = option(
        {},
        "a list of values for each swept key, as in --sweep.grid.sgld.lr=[5,20]; by default "
        "multiples of SGLD's noise, or PAC-Bayes widths",
    )
    workers: int | None = option(None, _WORKERS)

    def __post_init__(self) -> None:
        check_choice("sweep.method", self.method, METHODS)
        if self.workers is not None:
            check_integer("sweep.workers", self.workers)
        if not isinstance(self.grid, Mapping):
            raise InputError(
                f"sweep.grid must give a list for each key, as in --sweep.grid.sgld.lr=[5,20]; "
                f"got {self.grid!r}"
            )
        object.__setattr__(self, "grid", dict(_axes(self.grid)))
        if (size := math.prod(map(len, self.grid.values()))) > MAX_CANDIDATES:
            raise InputError(
                f"sweep.grid has {size:,} candidates, and the limit is {MAX_CANDIDATES:,}; "
                "list fewer values"
            )


def _axes(grid: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Each swept key, dotted even if it was nested, with its values."""
    for name, values in grid.items():
        key = f"{prefix}{name}"
        if isinstance(values, Mapping):
            yield from _axes(values, f"{key}.")
        elif not isinstance(values, list | tuple) or not values:
            raise InputError(f"sweep.grid.{key} must be a list of values; got {values!r}")
        elif len(values) > MAX_CANDIDATES:
            raise InputError(f"sweep.grid.{key} has more than {MAX_CANDIDATES:,} values")
        elif repeated := [x for index, x in enumerate(values) if x in values[:index]]:
            raise InputError(f"sweep.grid.{key} lists {repeated[0]!r} twice; remove one")
        else:
            yield key, list(values)
