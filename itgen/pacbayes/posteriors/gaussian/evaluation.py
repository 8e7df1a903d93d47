"""The sampled errors of a frozen posterior, and its predictions.

Every draw of the weights meets one row. So M networks give M independent errors, and no more.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.ranks import Ranks
from itgen.core.streams import stream
from itgen.errors import InputError, check_integer
from itgen.pacbayes.posteriors.base import Embedded, Errors
from itgen.pacbayes.posteriors.gaussian.passes import Passes, Weights
from itgen.pacbayes.records import Inputs

_NANOSECONDS = 1.5e9
_FEWEST_NETWORKS, _MOST_NETWORKS, _MOST_DRAWS = 10_000, 500_000, 2_000
_QUICK_DIVISOR = 20
_VOTERS, _FEWEST_VOTERS = 101, 11


class Poll:
    """The frozen `weights` of a `network`, asked about some of the rows in `features`."""

    def __init__(
        self, network: nn.Module, weights: Weights, classes: int, features: Inputs
    ) -> None:
        if not all(x.mean.isfinite().all() and x.ratio.isfinite().all() for x in weights.values()):
            raise InputError(
                "the posterior's weights are not finite: train again with a lower lr; or, if the "
                "network masks scores with -inf, fill in -1e4 instead"
            )
        self._passes = Passes(network, weights, classes, features)
        self._weights, self._classes, self._features = weights, classes, features
        self._device = next(iter(weights.values())).mean.device
        self._cost, self._chunk = self._passes.cost(weights)

    def measure(
        self, rows: Embedded, draws: int | None, key: tuple[Any, ...], quick: bool
    ) -> Errors:
        """With `draws` networks for each row; or, if that is under one, on rows drawn at random."""
        n, count, ranks = rows.n, len(rows.targets), Ranks.current()
        networks = self._usual(count) if draws is None else count * check_integer("draws", draws)
        networks = math.ceil(networks / _QUICK_DIVISOR) if quick else networks
        shares = np.ones(count) / n if rows.grouping is None else rows.grouping.shares() / n
        targets, each = rows.targets.cpu().numpy(), networks // count

        def errors(label: str, voters: int, chosen: int | None = None) -> tuple[float, float]:
            """Of single networks and of their vote: on all rows, or on so many random ones."""
            asked, weights = np.arange(count), shares
            if chosen is not None:
                asked = stream(*key, label, "rows").choice(count, chosen, p=shares / shares.sum())
                weights = np.full(chosen, 1 / chosen)
            votes = self._votes(asked, voters, lambda k: stream(*key, label, k), ranks)
            right = np.take_along_axis(votes, (own := targets[asked]).clip(0)[:, None], 1)[:, 0]
            wrong = 1 - right * (own >= 0) / voters, votes.argmax(1) != own
            gibbs, vote = (float(np.clip(weights @ x, 0, 1)) for x in wrong)
            return gibbs, vote

        gibbs, vote = errors("gibbs", each) if each else errors("gibbs", 1, networks)
        if each < _FEWEST_VOTERS and not quick:
            chosen = math.ceil(networks / (2 * _FEWEST_VOTERS))
            vote = errors("vote", _FEWEST_VOTERS, chosen)[1]
        self._passes.check_unchanged()
        return Errors(
            n=n,
            gibbs=gibbs,
            vote=vote,
            draws=max(1, each),
            tolerance=0.0,
            networks=None if each else networks,
        )

    def predictions(self, vote: bool, generator: np.random.Generator) -> Tensor:
        asked, voters = np.arange(len(self._features)), _VOTERS if vote else 1
        votes = self._votes(asked, voters, lambda _: generator, Ranks())
        self._passes.check_unchanged()
        return torch.from_numpy(votes.argmax(1)).to(self._device)

    def _usual(self, rows: int) -> int:
        affordable = min(_MOST_NETWORKS, max(_FEWEST_NETWORKS, _NANOSECONDS / self._cost))
        return int(min(affordable, _MOST_DRAWS * rows))

    def _votes(
        self,
        asked: np.ndarray,
        voters: int,
        generator: Callable[[int], np.random.Generator],
        ranks: Ranks,
    ) -> np.ndarray:
        """How many of each row's networks pick each class. The ranks don't change the draws."""
        votes, total = np.zeros((len(asked), self._classes), np.int64), len(asked) * voters
        starts = range(0, total, self._chunk)
        for start in starts[ranks.share(len(starts))]:
            places = np.arange(start, min(total, start + self._chunk)) % len(asked)
            inputs = self._features[torch.from_numpy(asked[places])]
            picked = self._passes.apart(inputs, self._weights, generator(start))
            np.add.at(votes, (places, picked.cpu().numpy()), 1)
        return ranks.sum_(torch.from_numpy(votes).to(self._device)).cpu().numpy()
