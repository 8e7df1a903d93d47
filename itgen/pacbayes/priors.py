"""Priors that are learned: on a split of the rows, or on another task."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from itgen.core.samplers import set_aside
from itgen.data import Rows
from itgen.data.overlap import Sketch, Values
from itgen.errors import InputError, check_integer, check_number
from itgen.pacbayes import defaults
from itgen.pacbayes.posteriors.base import Posterior, prior_sums, set_by_hand
from itgen.pacbayes.posteriors.sign.network import SignNetwork
from itgen.pacbayes.rows import Data, embed_rows, grouping_of, training_weights, unpack


def split_rows(
    model: Posterior, rows: Data, *, fraction: float, seed: int = 0, groups: Any = None
) -> list[Rows]:
    """The prior's `fraction` of the rows and the rest, dealt at random and blind to the labels.

    Rows without ids get their positions as ids. Groups are dealt whole.
    """
    inputs, targets, ids = unpack(model, rows)
    if ids is None and model.seen.size:
        raise InputError("this prior has seen other rows, so these need ids: (inputs, labels, ids)")
    grouping = grouping_of(rows, len(targets), groups)
    n, unit = (len(targets), "rows") if grouping is None else (len(grouping), "groups")
    count = round(n * check_number("the prior's fraction", fraction, above=0, at_most=1))
    if count < 2 or (fraction < 1 and count == n):
        raise InputError(
            f"a fraction of {fraction:g} gives the prior {count:,} of the {n:,} {unit}; it needs "
            "at least 2, and the certificate at least 1. Change the fraction, or use a random prior"
        )
    ids = np.arange(len(targets)) if ids is None else ids
    whole = Rows(
        inputs.cpu().numpy(), targets, ids, groups=None if grouping is None else grouping.owners
    )
    parts = set_aside(n, count, seed=seed)
    return [whole.take(part if grouping is None else grouping.rows_of(part)) for part in parts]


def learn_prior(
    model: Posterior,
    rows: Data,
    *,
    fraction: float = 0.5,
    steps: int | None = None,
    seed: int = 0,
    groups: Any = None,
    class_weights: Any = None,
) -> Rows:
    """Train the prior on a random `fraction` of the rows, and return the others.

    The model remembers the rows that it saw, and a `Learner` refuses them. The posterior starts
    anew at the prior.

    Args:
        rows: (inputs, labels), (inputs, labels, ids) or `itgen.data.Rows`.
        steps: by default from the number of rows.
        groups: each row's group. The prior then takes whole groups, and the rows that are returned
            know theirs.
        class_weights: a weight for each class.
    """
    own, rest = split_rows(model, rows, fraction=fraction, seed=seed, groups=groups)
    fit_prior(model, own, steps=steps, seed=seed, class_weights=class_weights)
    values, ids = Values([own.inputs, rest.inputs]), np.append(own.ids, rest.ids)
    model.sketches = [*model.sketches, Sketch.of(values, seen=slice(len(own)), cleared=ids)]
    return rest


def fit_prior(
    model: Posterior, rows: Rows, *, steps: int | None, seed: int, class_weights: Any = None
) -> None:
    embedded = embed_rows(model, rows)
    steps = defaults.default_prior_steps(embedded.n) if steps is None else steps
    check_integer("steps", steps)
    weights = training_weights(model, rows.targets, embedded.grouping, class_weights)
    if weights is not None:
        # No bound counts these rows, so each may simply be repeated as often as it weighs.
        edges = np.floor(np.cumsum(weights / weights.mean()) + 0.5).astype(np.int64)
        embedded = embedded.take(np.arange(len(rows)).repeat(np.diff(edges, prepend=0)))
    model.seen, by_hand = np.union1d(model.seen, rows.ids), set_by_hand(model)
    model.fit_prior(embedded, steps=steps, seed=seed)
    model.fitted, model.fitted_without_ids = np.empty(0, np.int64), False
    model.origin.prior_sums, model.origin.fitted = [] if by_hand else prior_sums(model), []


def transfer_prior(
    source: SignNetwork, *, classes: int | Sequence[object] | None = None, seed: int = 0
) -> SignNetwork:
    """A new model whose prior is the posterior of `source`, with the same feature map.

    It counts as seen every row that shaped `source`, its certified ones included. With another
    number of `classes`, the output layer is random.
    """
    if source.fitted_without_ids:
        raise InputError(
            "the source was trained on rows without ids, or loaded without them, so nothing could "
            "keep them out of a later certificate: train it on (inputs, labels, ids), and load its "
            "whole state_dict"
        )
    settings = source.settings()
    if classes is not None:
        settings["classes"] = classes
    model = SignNetwork(**settings, feature_map=source.feature_map, seed=seed)
    model.to(source.layers[0].mean)
    with torch.no_grad():
        for layer, old in zip(model.layers, source.layers, strict=True):
            if layer.mean.shape == old.mean.shape:
                layer.prior.copy_(layer.mean.copy_(old.mean))
    model.seen, model.sharpened = np.union1d(source.seen, source.fitted), source.sharpened
    ids_only = [Sketch(cleared=source.fitted)] if source.fitted.size else []
    model.sketches = [*source.sketches, *(source.origin.fitted or ids_only)]
    by_hand = set_by_hand(source) or (not source.fitted.size and bool(source.kl() > 0))
    sums = [] if by_hand else prior_sums(model)
    model.origin = replace(source.origin, prior_sums=sums, fitted=[])
    return model
