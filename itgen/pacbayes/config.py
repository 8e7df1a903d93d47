"""The `pacbayes` section of a config."""

from dataclasses import dataclass
from typing import Any

from itgen._options import option
from itgen.errors import InputError, check_choice, check_integer, check_number

AGGREGATIONS = ("auto", "quadrature", "enumeration", "sampling")
NETWORKS = ("sign", "model")
OBJECTIVES = ("catoni", "linear")
POSTERIORS = ("shared", "tree")
MAX_ENUMERATED_WIDTH = 20
_COUNTS = ("steps", "prior_steps", "decay_steps", "batch_size", "samples", "draws")
_SIGN_KEYS = (
    *("hidden", "posterior", "bias", "input_scale", "weight_scale", "prior_steps"),
    *("extractor", "extractor_epochs", "extractor_shift", "aggregation"),
)


@dataclass(frozen=True, kw_only=True)
class PacBayesConfig:
    """The PAC-Bayes learner. Its arguments are the `pacbayes` keys of a config.

    A key that is left at None follows from the sizes of the data alone.

    Examples:
        >>> itgen.pacbayes.PacBayesConfig(network="model", prior_fraction=0.5).objective
        'catoni'
    """

    network: str = option("sign", "sign, or model for Gaussian weights in the model section's one")
    prior_scale: float | list[float] | None = option(
        None,
        "with model: the prior's deviation over the size of its weights, or a list to pick from",
    )
    hidden: list[int] | None = option(None, "widths of the sign layers; [] is a linear model")
    posterior: str = option("shared", "with two or more sign layers: shared or tree")
    bias: bool = option(True, "give each unit a bias, a Gaussian weight on a constant input")
    input_scale: float = option(5.0, "multiplies the features; larger makes the bias less noisy")
    weight_scale: float = option(10.0, "deviation of the random prior's mean after the first layer")

    prior_fraction: float | None = option(
        None, "share of the training rows that trains the prior and leaves n; 0 is a random prior"
    )
    prior_run: str | None = option(None, "a finished PAC-Bayes run, whose posterior is the prior")
    independent_prior: bool = option(
        False, "your word that prior_run, or the weights from model.factory, never saw these rows"
    )
    prior_steps: int | None = option(None, "optimizer steps on the prior")
    extractor: list[int] | None = option(
        None, "channels of a CNN that is trained on the prior's rows and frozen as the feature map"
    )
    extractor_epochs: int = option(10, "passes of that CNN over the prior's rows")
    extractor_shift: int = option(2, "its training images are shifted by up to this many pixels")

    objective: str = option("catoni", "catoni (with C learned) or linear (error + KL/lam)")
    lam: float | None = option(None, "the linear objective's lambda")
    steps: int | None = option(None, "optimizer steps on the posterior")
    batch_size: int | None = option(None, "rows in a step, over all devices")
    lr: float | None = option(None, "Adam's learning rate at the first step")
    decay_steps: int | None = option(None, "steps over which the rate falls to a fiftieth")
    warmup_steps: int = option(0, "steps over which the KL's weight rises; helps units to differ")
    aggregation: str = option("auto", f"how training sums over signs: {', '.join(AGGREGATIONS)}")
    samples: int | None = option(None, "sign vectors for each row, where training samples them")
    draws: int | None = option(None, "networks drawn for each row, where the error is sampled")
    evaluate_every: int | None = option(None, "steps between certificates")

    def __post_init__(self) -> None:
        for key in ("hidden", "extractor"):
            if getattr(self, key) is not None:
                check_widths(f"pacbayes.{key}", getattr(self, key))
        check_choice("pacbayes.network", self.network, NETWORKS)
        if self.prior_scale is not None:
            check_scales("pacbayes.prior_scale", self.prior_scale)
        check_choice("pacbayes.posterior", self.posterior, POSTERIORS)
        check_choice("pacbayes.objective", self.objective, OBJECTIVES)
        check_choice("pacbayes.aggregation", self.aggregation, AGGREGATIONS)
        for key in ("bias", "independent_prior"):
            if not isinstance(value := getattr(self, key), bool):
                raise InputError(f"pacbayes.{key} must be true or false; got {value!r}")
        for key in ("input_scale", "weight_scale"):
            check_number(f"pacbayes.{key}", getattr(self, key), above=0, at_most=1e4)
        for key in ("lam", "lr"):
            if getattr(self, key) is not None:
                check_number(f"pacbayes.{key}", getattr(self, key), above=0)
        for key in (*_COUNTS, "evaluate_every"):
            if getattr(self, key) is not None:
                check_integer(f"pacbayes.{key}", getattr(self, key))
        check_integer("pacbayes.extractor_epochs", self.extractor_epochs)
        check_integer("pacbayes.warmup_steps", self.warmup_steps, at_least=0)
        check_integer("pacbayes.extractor_shift", self.extractor_shift, at_least=0)
        if self.prior_fraction is not None:
            check_number("pacbayes.prior_fraction", self.prior_fraction, at_least=0, below=1)
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.network == "sign" and self.prior_scale is not None:
            raise InputError("pacbayes.prior_scale needs pacbayes.network=model")
        for key in _SIGN_KEYS if self.network == "model" else ():
            if getattr(self, key) != getattr(PacBayesConfig(), key):
                raise InputError(
                    f"pacbayes.{key} is for sign networks; leave it out. With pacbayes.network="
                    "model, keys such as model.kind, model.hidden and model.epochs set the network "
                    "and the training of its prior"
                )
        if self.lam is not None and self.objective != "linear":
            raise InputError("pacbayes.lam needs pacbayes.objective=linear; Catoni's C is learned")
        if self.extractor and self.prior_fraction == 0:
            raise InputError(
                "pacbayes.extractor is trained on the prior's rows: raise pacbayes.prior_fraction"
            )
        if self.extractor and self.prior_run is not None:
            raise InputError(
                "pacbayes.prior_run brings its own feature map: set pacbayes.extractor to null"
            )
        if self.aggregation == "enumeration":
            check_enumerable(self.hidden or [])


def check_scales(name: str, given: Any) -> tuple[float, ...]:
    """A smaller deviation would be lost when the weights are rounded."""
    given = given.tolist() if hasattr(given, "tolist") else given
    listed = given if isinstance(given, list | tuple) and given else [given]
    return tuple(sorted({check_number(name, x, at_least=1e-4, at_most=1e4) for x in listed}))


def check_widths(name: str, widths: object) -> None:
    if not isinstance(widths, list | tuple):
        raise InputError(f"{name} must be a list of widths, such as [10]; got {widths!r}")
    for width in widths:
        check_integer(f"each entry of {name}", width)


def check_enumerable(widths: list[int] | tuple[int, ...]) -> None:
    if (width := max(widths, default=0)) > MAX_ENUMERATED_WIDTH:
        raise InputError(
            f"enumeration of {width} signs takes 2^{width} terms, and the limit is "
            f"{MAX_ENUMERATED_WIDTH} signs; use quadrature, which is exact at any width"
        )
