"""A Gaussian posterior and prior over a linear classifier or a network of sign units."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.streams import stream
from itgen.errors import InputError, check_choice, check_integer, check_number
from itgen.pacbayes import defaults
from itgen.pacbayes.config import AGGREGATIONS, POSTERIORS, check_enumerable, check_widths
from itgen.pacbayes.posteriors.base import Embedded, Errors, Posterior, TrainingLoss, prior_sums
from itgen.pacbayes.posteriors.sign import evaluation, gibbs, prior
from itgen.pacbayes.posteriors.sign.layers import GaussianLayer, Signs
from itgen.pacbayes.rows import training_weights

# Only breaks ties between units: a larger first layer is noise that the posterior pays to undo.
_FIRST_LAYER_SCALE = 0.05


class SignNetwork(Posterior):
    """The posterior N(θ, I) over sgn(W_L·sgn(… sgn(W_1·φ(x)))), with its prior N(θ_0, I).

    With more than two classes the largest output wins. A bias is a Gaussian weight on a constant
    input, so it counts in the KL and in the noise. θ starts at θ_0, which is 0 for a linear model
    and random otherwise. No argument may depend on the rows that will be certified.

    Args:
        features: the number of values in φ(x).
        hidden: the widths of the sign layers; none makes a linear classifier.
        classes: their number, for the labels 0, 1, …; or the labels, such as (-1, 1).
        posterior: with two or more hidden layers, `shared` is the ordinary network, and `tree`
            gives each unit private copies of all below it (Letarte et al., 2019).
        feature_map: φ, which must treat each row on its own; a frozen copy is kept. If it was
            trained, tell `exclude` on which rows, or give the learner `independent_prior=True`.
        bias: whether each unit has a bias.
        input_scale: multiplies φ(x). The bias adds the noise of one input of size 1.
        weight_scale: the standard deviation of θ_0's entries after the first layer.
        seed: the seed of θ_0.

    Examples:
        >>> model = itgen.pacbayes.SignNetwork(2, hidden=[4], classes=("no", "yes"))
        >>> model.describe()
        'shared Gaussian posterior over a sign network of width 4'
        >>> model.kl().item(), model.sampled
        (0.0, False)
    """

    def __init__(
        self,
        features: int,
        hidden: Sequence[int] = (),
        *,
        classes: int | Sequence[Any] = 2,
        posterior: str = "shared",
        feature_map: nn.Module | None = None,
        bias: bool = True,
        input_scale: float = 5.0,
        weight_scale: float = 10.0,
        seed: int = 0,
    ) -> None:
        super().__init__(classes, feature_map)
        check_widths("hidden", hidden)
        check_choice("posterior", posterior, POSTERIORS)
        check_number("weight_scale", weight_scale, above=0)
        self.features = check_integer("features", features)
        self.hidden = tuple(map(int, hidden))
        self.posterior, self.bias = posterior, bool(bias)
        self.input_scale = check_number("input_scale", input_scale, above=0)

        outputs = 1 if len(self.classes) == 2 else len(self.classes)
        layers = []
        for k, (width, units) in enumerate(itertools.pairwise((features, *hidden, outputs))):
            scale = weight_scale if k else _FIRST_LAYER_SCALE * bool(hidden)
            means = np.zeros((units, width + self.bias), np.float32)
            means[:, :width] = scale * stream(seed, "prior", k).standard_normal((units, width))
            layers.append(GaussianLayer(torch.from_numpy(means), bias=self.bias))
        self.stack = nn.ModuleList(layers)
        self.origin.prior_sums = prior_sums(self)

    @property
    def layers(self) -> list[GaussianLayer]:
        return [layer for layer in self.stack if isinstance(layer, GaussianLayer)]

    @property
    def weights(self) -> list[Tensor]:
        return [layer.mean for layer in self.layers]

    @property
    def binary(self) -> bool:
        return len(self.classes) == 2

    @property
    def _signs(self) -> Signs:
        return Signs(self.layers, self.hidden, self.posterior, self.input_scale)

    @property
    def sampled(self) -> bool:
        """Whether the Gibbs error has to be sampled, because it cannot be computed exactly."""
        return self._signs.sampled

    def describe(self) -> str:
        """Describe the posterior in words.

        Returns:
            A phrase with its kind and its widths.
        """
        if not self.hidden:
            return "Gaussian posterior over a linear classifier"
        widths = "-".join(map(str, self.hidden))
        kind = self.posterior if len(self.hidden) > 1 else "shared"
        return f"{kind} Gaussian posterior over a sign network of width {widths}"

    def settings(self) -> dict[str, Any]:
        return {
            "features": self.features,
            "hidden": list(self.hidden),
            "classes": list(self.classes),
            "posterior": self.posterior,
            "bias": self.bias,
            "input_scale": self.input_scale,
        }

    def kl(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """KL(Q‖P) = ½·Σ_k copies_k·‖θ_k − θ_0,k‖².

        In a tree, a layer has one copy for each path from it to the output. Several outputs read
        the same signs, so they count as one.

        Args:
            dtype: the precision in which to compute it.

        Returns:
            A differentiable scalar, in nats.
        """
        terms = [
            (layer.mean.to(dtype) - layer.prior.to(dtype)).square().sum()
            * float(math.prod(self.hidden[k + 1 :]) if self.posterior == "tree" else 1)
            for k, layer in enumerate(self.layers)
        ]
        return torch.stack(terms).sum() / 2

    def embed(self, inputs: Any) -> Tensor:
        """φ(x), shaped (rows, features), on the model's device."""
        mapped = super().embed(inputs).flatten(1)
        if mapped.shape != (len(inputs), self.features):
            raise InputError(
                f"the model reads {self.features} features, but rows shaped "
                f"{tuple(np.shape(inputs)[1:])} give {mapped.shape[1]}"
            )
        if not (mapped.norm(dim=1) * self.input_scale).square().isfinite().all():
            raise InputError("the features hold NaN, infinite or huge values: impute or scale them")
        return mapped

    def training_loss(self, *, aggregation: str, samples: int) -> TrainingLoss:
        check_choice("aggregation", aggregation, AGGREGATIONS)
        if aggregation == "enumeration":
            check_enumerable(self.hidden)
        return gibbs.GibbsLoss(self._signs, aggregation, samples)

    def measure(
        self, rows: Embedded, *, draws: int | None, key: tuple[Any, ...], quick: bool = False
    ) -> Errors:
        return evaluation.measure(self._signs, rows, draws, key, quick)

    def classify(self, features: Tensor, *, vote: bool, generator: np.random.Generator) -> Tensor:
        return evaluation.predictions(self._signs, features, vote, generator)

    def undecided(self, features: Tensor) -> np.ndarray:
        return self._signs.silent(features).cpu().numpy()

    def fit_prior(
        self, rows: Embedded, *, steps: int | None, seed: int, class_weights: Any = None
    ) -> None:
        steps = steps or defaults.default_prior_steps(rows.n)
        weights = training_weights(self, rows.targets.cpu().numpy(), rows.grouping, class_weights)
        if weights is not None:
            # No bound counts these rows, so each may simply be repeated as often as it weighs.
            edges = np.floor(np.cumsum(weights / weights.mean()) + 0.5).astype(np.int64)
            rows = rows.take(np.arange(len(weights)).repeat(np.diff(edges, prepend=0)))
        prior.fit(self._signs, rows, steps, seed, sharpened=self.sharpened)
        self.sharpened = True
