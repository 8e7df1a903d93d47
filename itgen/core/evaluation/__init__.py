"""Scoring a model with frozen weights on a dataset."""

from itgen.core.evaluation.classes import (
    commonest_class_error,
    fit_claims,
    fit_zero_one,
    read_labels,
)
from itgen.core.evaluation.losses import (
    check_rule,
    check_targets_keep,
    example_losses,
    loss_table,
    mean_loss,
    range_warnings,
    trial_table,
    try_claims,
)

__all__ = [
    "check_rule",
    "check_targets_keep",
    "commonest_class_error",
    "example_losses",
    "fit_claims",
    "fit_zero_one",
    "loss_table",
    "mean_loss",
    "range_warnings",
    "read_labels",
    "trial_table",
    "try_claims",
]
