"""The `pacbayes` section of a config."""

from dataclasses import dataclass

from itgen._options import option
from itgen.errors import InputError, check_integer, check_number


@dataclass(frozen=True, kw_only=True)
class PacBayesConfig:
    """A PAC-Bayes run. A key left at None follows from the sizes of the data alone."""

    hidden: list[int] | None = option(None, "widths of the sign layers; [] is a linear model")
    prior_fraction: float | None = option(
        None, "share of the training rows that trains the prior and leaves n; 0 is a random prior"
    )
    steps: int | None = option(None, "optimizer steps on the posterior")

    def __post_init__(self) -> None:
        if self.hidden is not None:
            if not isinstance(self.hidden, list | tuple):
                raise InputError(f"pacbayes.hidden must be a list of widths; got {self.hidden!r}")
            for width in self.hidden:
                check_integer("each width in pacbayes.hidden", width)
        if self.prior_fraction is not None:
            check_number("pacbayes.prior_fraction", self.prior_fraction, at_least=0, below=1)
        if self.steps is not None:
            check_integer("pacbayes.steps", self.steps)
