"""Priors that are learned: on a split of the rows, or on another task."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from itgen.core.groups import Grouping
from itgen.core.samplers import set_aside
from itgen.data import Rows
from itgen.data.overlap import Sketch, Values
from itgen.errors import InputError, check_integer, check_number
from itgen.pacbayes.groups import groups_are_unseen, note_groups
from itgen.pacbayes.independence import dataset_repeats, input_marks, note_prior_rows, table_repeats
from itgen.pacbayes.posteriors.base import Posterior, prior_sums, set_by_hand
from itgen.pacbayes.posteriors.gaussian.network import GaussianNetwork
from itgen.pacbayes.posteriors.gaussian.trials import check_before_learning
from itgen.pacbayes.posteriors.sign.network import SignNetwork
from itgen.pacbayes.records import table_of
from itgen.pacbayes.rows import (
    Data,
    embed_rows,
    grouping_of,
    index_warnings,
    note_augmentation,
    training_weights,
    unpack,
)

Network = TypeVar("Network", SignNetwork, GaussianNetwork)


def split_rows(
    model: Posterior, rows: Data, *, fraction: float, seed: int = 0, groups: Any = None
) -> list[Rows]:
    """The prior's `fraction` of the rows and the rest, dealt at random and blind to the labels.

    Rows without ids get their positions as ids. Groups are dealt whole.
    """
    inputs, targets, ids = unpack(model, rows)
    if ids is None and model.seen.size:
        raise InputError(
            "this prior has been learned before. To start again, build a new model; to go on with "
            "other rows, these need ids: (inputs, labels, ids)"
        )
    grouping = grouping_of(rows, len(targets), groups)
    n, unit = (len(targets), "rows") if grouping is None else (len(grouping), "groups")
    count = round(n * check_number("the prior's fraction", fraction, above=0, at_most=1))
    if count < 2 or (fraction < 1 and count == n):
        raise InputError(
            f"a fraction of {fraction:g} gives the prior {count:,} of the {n:,} {unit}; it needs "
            "at least 2, and the certificate at least 1. Change the fraction, or use a random prior"
        )
    ids = np.arange(len(targets)) if ids is None else ids
    kept = inputs.cpu().numpy() if isinstance(inputs, torch.Tensor) else inputs
    whole = Rows(kept, targets, ids, groups=None if grouping is None else grouping.owners)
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
        model: a `SignNetwork` or a `GaussianNetwork`, which is changed in place.
        rows: (inputs, labels), (inputs, labels, ids), a dataset or `itgen.data.Rows`.
        fraction: the share of the rows that trains the prior.
        steps: the steps of that training; by default from the number of rows.
        seed: the seed of the split and of the training.
        groups: each row's group. The prior then takes whole groups, and the rows that are returned
            know theirs.
        class_weights: a weight for each class.

    Returns:
        The rows that the prior never saw, to give to a `Learner`.

    Examples:
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> model = itgen.pacbayes.SignNetwork(2)
        >>> rest = itgen.pacbayes.learn_prior(model, (x, y), fraction=0.25, steps=3)
        >>> itgen.pacbayes.Learner(model, rest).fit(3).report().n
        150
    """
    own, rest = split_rows(model, rows, fraction=fraction, seed=seed, groups=groups)
    note_augmentation(model, rows)
    check_before_learning(model, rest or own)
    repeats = dataset_repeats(model, rows, grouping_of(rows, len(own) + len(rest), groups))
    ids = np.append(own.ids, rest.ids)
    owners = (
        None if own.groups is None or rest.groups is None else np.append(own.groups, rest.groups)
    )
    unseen = groups_are_unseen(model, ids, owners)
    fit_prior(model, own, steps=steps, seed=seed, class_weights=class_weights)
    note_groups(model, rest, unseen=unseen)
    tables = [table_of(model.read(part.inputs)) for part in (own, rest) if part]
    # Copies that the split has parted show in neither part.
    labels = np.append(own.targets, rest.targets)
    repeats = repeats or table_repeats(torch.cat(tables), labels, Grouping.of(owners, len(ids)))
    note_prior_rows(model, tables[0], own.targets, repeats + index_warnings(rows, groups))
    if rest and np.array_equal(np.sort(ids), np.arange(len(ids))):
        model.origin.left_marks = input_marks(tables[1]).tolist()
    values = Values([table.numpy() for table in tables])
    model.sketches = [*model.sketches, Sketch.of(values, seen=slice(len(own)), cleared=ids)]
    return rest


def fit_prior(
    model: Posterior, rows: Rows, *, steps: int | None, seed: int, class_weights: Any = None
) -> None:
    embedded = embed_rows(model, rows)
    steps = None if steps is None else check_integer("steps", steps)
    training_weights(model, rows.targets, None, class_weights)  # Refuses before a row is noted.
    model.seen, by_hand = np.union1d(model.seen, rows.ids), set_by_hand(model)
    model.fit_prior(embedded, steps=steps, seed=seed, class_weights=class_weights)
    model.fitted, model.fitted_without_ids = np.empty(0, np.int64), False
    model.origin.prior_sums, model.origin.fitted = [] if by_hand else prior_sums(model), []


def transfer_prior(
    source: Network, *, classes: int | Sequence[object] | None = None, seed: int = 0
) -> Network:
    """A new model whose prior is the posterior of `source`, with the same feature map.

    It counts as seen every row that shaped `source`, its certified ones included. With another
    number of `classes`, the output layer of a `SignNetwork` is random. A `GaussianNetwork` passes
    on its mean, and keeps its number of classes.

    Args:
        source: a trained posterior. Its rows must have had ids.
        classes: the new task's number of classes, or its labels; by default those of `source`.
        seed: the seed of a random output layer.

    Returns:
        A model of the same type, whose posterior starts at that prior.

    Examples:
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> source = itgen.pacbayes.SignNetwork(2)
        >>> learner = itgen.pacbayes.Learner(source, (x, y, np.arange(200))).fit(3)
        >>> model = itgen.pacbayes.transfer_prior(source)
        >>> model.kl().item(), len(model.seen)
        (0.0, 200)
    """
    if isinstance(source, GaussianNetwork):
        labels = source.classes if classes is None else classes
        model = GaussianNetwork(
            source.network_with({}), classes=labels, collate_fn=source.collate_fn
        )
        if len(model.classes) != len(source.classes):
            raise InputError(
                f"the source's network has outputs for {len(source.classes)} classes, so the new "
                "task needs as many"
            )
        model.built_from, model.first_weights = source.built_from, source.first_weights
        return continue_from(source, model)  # type: ignore[return-value]
    settings = source.settings()
    if classes is not None:
        settings["classes"] = classes
    network = SignNetwork(**settings, feature_map=source.feature_map, seed=seed)
    network.to(source.layers[0].mean)
    with torch.no_grad():
        for layer, old in zip(network.layers, source.layers, strict=True):
            if layer.mean.shape == old.mean.shape:
                layer.prior.copy_(layer.mean.copy_(old.mean))
    _inherit_past(source, network)
    return network


def continue_from(source: GaussianNetwork, model: GaussianNetwork) -> GaussianNetwork:
    """`model`, whose prior takes the mean of `source` for each tensor of equal name and shape."""
    own = model.to(source.shift).network.state_dict()
    learned = source.mean_network().state_dict()
    fitting = {k: x for k, x in learned.items() if k in own and np.shape(x) == np.shape(own[k])}
    model.network.load_state_dict(fitting, strict=False)
    model.restart(learned=len(fitting) == len(own))
    _inherit_past(source, model)
    return model


def _inherit_past(source: Posterior, model: Posterior) -> None:
    if source.fitted_without_ids:
        raise InputError(
            "the source was trained on rows without ids, or loaded without them, so nothing could "
            "keep them out of a later certificate: train it on (inputs, labels, ids), and load its "
            "whole state_dict"
        )
    model.seen, model.sharpened = np.union1d(source.seen, source.fitted), source.sharpened
    ids_only = [Sketch(cleared=source.fitted)] if source.fitted.size else []
    model.sketches = [*source.sketches, *(source.origin.fitted or ids_only)]
    by_hand = set_by_hand(source) or (not source.fitted.size and source.moved)
    sums = [] if by_hand else prior_sums(model)
    model.origin = replace(source.origin, prior_sums=sums, fitted=[], groups_unseen=False)
