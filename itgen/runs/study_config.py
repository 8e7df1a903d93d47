"""The sections of a config that only studies of many runs read."""

from dataclasses import dataclass

from itgen._options import option
from itgen.errors import check_integer


@dataclass(frozen=True, kw_only=True)
class GapConfig:
    supersamples: int = option(5, "independent supersamples of n pairs")
    splits: int = option(30, "coin splits of each supersample")

    def __post_init__(self) -> None:
        check_integer("gap.supersamples", self.supersamples)
        check_integer("gap.splits", self.splits)


@dataclass(frozen=True, kw_only=True)
class PlanConfig:
    """What `itgen plan` solves for."""


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """The grid of `itgen sweep`."""
