"""From a config and rows to a learner that is ready for its first step."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from itgen.core.torch_streams import seeded_torch
from itgen.data import Rows
from itgen.errors import InputError
from itgen.pacbayes import defaults, extractor
from itgen.pacbayes.config import PacBayesConfig
from itgen.pacbayes.learner import Learner
from itgen.pacbayes.posteriors.base import Posterior
from itgen.pacbayes.posteriors.gaussian.trials import check_before_learning
from itgen.pacbayes.posteriors.sign.network import SignNetwork
from itgen.pacbayes.priors import fit_prior, split_rows, transfer_prior

_LEARNER_KEYS = (
    *("objective", "lam", "batch_size", "lr", "decay_steps", "warmup_steps"),
    *("aggregation", "samples", "draws", "independent_prior"),
)


class _SplitLearner(Learner):
    _from_split = True


def with_defaults(config: PacBayesConfig, *, rows: int, classes: int) -> PacBayesConfig:
    """`config` with every size filled in, for `rows` training rows that no prior has seen."""
    fraction = config.prior_fraction
    if fraction is None:
        fraction = defaults.default_prior_fraction(rows) if rows >= 8 else 0.0
    prior_rows = round(rows * fraction)
    n, learned = max(1, rows - prior_rows), fraction > 0 or config.prior_run is not None
    signs = config.network == "sign"
    steps = defaults.default_steps(n, learned=learned, signs=signs)
    filled = {
        "hidden": defaults.default_hidden(classes) if signs else None,
        "prior_fraction": fraction,
        "prior_steps": defaults.default_prior_steps(prior_rows) if fraction and signs else None,
        "steps": steps,
        "decay_steps": steps,
        "evaluate_every": max(steps, config.steps or 0) // 10,
        "batch_size": defaults.default_batch_size(n),
        "lr": defaults.default_lr(learned=learned, signs=signs),
    }
    missing = {key: value for key, value in filled.items() if getattr(config, key) is None}
    return dataclasses.replace(config, **missing)  # type: ignore[arg-type]


def build_model(
    config: PacBayesConfig,
    input_shape: Sequence[int],
    *,
    classes: int,
    seed: int,
    source: SignNetwork | None = None,
) -> SignNetwork:
    """The model of a filled-in config, before its prior sees a row of this task."""
    if source is not None:
        for key in ("hidden", "posterior", "bias", "input_scale"):
            wanted, found = getattr(config, key), source.settings()[key]
            if (list(wanted) if key == "hidden" else wanted) != found:
                raise InputError(
                    f"pacbayes.{key} is {wanted!r}, but the run in pacbayes.prior_run has "
                    f"{found!r}: use the same"
                )
        model = transfer_prior(source, classes=classes, seed=seed)
        model.sketches = source.sketches  # These know the run's rows by their columns' names.
        return model
    feature_map = None
    if config.extractor:
        with seeded_torch(seed, "extractor"):
            feature_map = extractor.Extractor(input_shape, config.extractor)
    return SignNetwork(
        math.prod(input_shape) if feature_map is None else extractor.FEATURES,
        config.hidden or (),
        classes=classes,
        posterior=config.posterior,
        feature_map=feature_map,
        bias=config.bias,
        input_scale=config.input_scale,
        weight_scale=config.weight_scale,
        seed=seed,
    )


def build_learner(
    config: PacBayesConfig,
    model: Posterior,
    rows: Rows,
    *,
    delta: float,
    candidates: int,
    seed: int,
    train_prior: bool = True,
    claims: Sequence[str] = (),
    class_weights: Sequence[float] | None = None,
) -> Learner:
    """Learn the prior that a filled-in config asks for, and hand the other rows to a learner.

    Args:
        train_prior: False if a saved state, which holds the prior, is about to be loaded.
    """
    if config.prior_fraction:
        own, rows = split_rows(model, rows, fraction=config.prior_fraction, seed=seed)
        check_before_learning(model, rows)
        if config.network == "sign":
            model.exclude(own.ids)
        else:  # `exclude` would also answer for the rows that a user's initial weights saw.
            model.seen = np.union1d(model.seen, own.ids)
        if train_prior:
            _train_prior(config, model, own, seed, class_weights)
    options = {key: getattr(config, key) for key in _LEARNER_KEYS}
    options |= {"claims": claims, "class_weights": class_weights}
    return _SplitLearner(model, rows, delta=delta, candidates=candidates, seed=seed, **options)


def _train_prior(
    config: PacBayesConfig,
    model: Posterior,
    rows: Rows,
    seed: int,
    class_weights: Sequence[float] | None,
) -> None:
    if config.extractor:
        assert isinstance(model.feature_map, extractor.Extractor)
        extractor.train_extractor(
            model.feature_map,
            rows,
            classes=len(model.classes),
            epochs=config.extractor_epochs,
            shift=config.extractor_shift,
            seed=seed,
        )
    fit_prior(model, rows, steps=config.prior_steps, seed=seed, class_weights=class_weights)
