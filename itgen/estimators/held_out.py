"""The held-out bound, for a model that was trained in any way."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from itgen.core import provenance
from itgen.core.calling import own_ways_to_predict, scores
from itgen.core.claims import (
    OWN_RULE,
    Claim,
    check_claims,
    given_indices,
    rule_warnings,
    spelled_out,
    with_masks,
)
from itgen.core.evaluated_loss import ZERO_ONE, EvaluatedLoss, unscored_warnings
from itgen.core.evaluation import check_rule, fit_claims, fit_zero_one, loss_table, try_claims
from itgen.core.examples import Examples
from itgen.core.groups import Grouping, by_example
from itgen.core.guards.threshold import Reading
from itgen.core.held_out import held_out_bounds
from itgen.core.ranks import Ranks
from itgen.core.torch_streams import seeded_torch
from itgen.data.frames import forgotten_groups, index_of, misaligned
from itgen.errors import InputError, check_delta, check_integer, check_number, delta_warnings, warn
from itgen.estimators.predictions import (
    NEEDS_A_CAP,
    as_array,
    as_tensor,
    copied,
    is_unsteady,
    label_keys,
    labels_of,
    positions,
    predictions_of,
    table_of,
)
from itgen.estimators.repeats import mark_of, repeated_rows
from itgen.pacbayes.posteriors.base import Posterior
from itgen.theory.bound import Bound, ClaimBound

_CHUNK_ROWS = 256
_EVALUATION_MODE = "It is about the module in evaluation mode, so call eval() before you predict"
_OWN_STEP = (
    "The module has its own {}, but the bound is about {}. If they predict otherwise, THE "
    "BOUND IS NOT ABOUT trainer.predict; pass a function that predicts as you do."
)
_POSTERIOR = (
    "a PAC-Bayes posterior is no single predictor; pass a function that predicts as you do, such "
    "as lambda x: itgen.pacbayes.predict(model, x)"
)
_TRAINING_ROWS = (
    "itgen has just trained this model on these very rows, so they are not held out, and THE BOUND "
    "DOES NOT HOLD. Pass rows that it never saw, or quote the certificate of its training."
)
_UNSTEADY = (
    "The predictor gave other predictions when it was asked for some of the rows again. If it "
    "draws afresh for each row, the bound holds. If one draw serves a whole call, or it takes "
    "statistics over the rows of a call, THE BOUND DOES NOT HOLD."
)


@dataclass(frozen=True, kw_only=True)
class HeldOutBound(Bound):
    """A certificate, whose `risk` is the figure to quote.

    Attributes:
        error: the mean loss that was measured.
        n: the number of examples: rows, or groups.
        claims: the further certificates, by name.
        warnings: what may overturn them all.
    """

    error: float
    n: int
    claims: Mapping[str, ClaimBound] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


def certify_held_out(
    predictor: Any,
    inputs: Any,
    targets: Any,
    delta: float = 0.05,
    *,
    groups: Any = None,
    claims: Sequence[Claim | str] = (),
    classes: Any = None,
    cap: float | None = None,
    evaluated_loss: EvaluatedLoss | None = None,
    candidates: int = 1,
) -> HeldOutBound:
    """Certify a model that was trained in any way, from rows that it never saw.

    The rows must be independent draws that had no say in the predictor: not in its training, its
    preprocessing or its settings. itgen cannot check that.

    Args:
        predictor: an object with `predict`, else a torch module or a function. It gives a label, a
            number, or a score for each class, for each row of `inputs`.
        inputs: the held-out rows, in the form that the predictor takes.
        targets: the label or number of each row.
        delta: the chance that the certificate or a claim may fail.
        groups: each row's group. The predictor must have seen no row of these groups.
        claims: what to certify beside the error: `recall`, `precision`, or any `Claim`.
        classes: the labels, in the order of the scores; by default the predictor's `classes_`.
        cap: for a regression. The error is then the mean of min(|prediction − target|, cap).
        evaluated_loss: any other loss with a range, of (predictions, targets).
        candidates: the number of predictors that this one is chosen from by these rows.

    Returns:
        A `Bound`. With probability 1 − `delta`, the predictor's error on new examples is at most
        its `risk`. It also has the measured `error`, the number of examples `n`, the `claims` by
        name, and `warnings`.

    Examples:
        >>> rows = np.linspace(-1, 1, 200)[:, None]
        >>> bound = itgen.certify_held_out(lambda x: x[:, 0] > 0, rows, rows[:, 0] > 0)
        >>> bound.error, round(bound.risk, 4)
        (0.0, 0.0149)
    """
    # The targets may be a view of inputs that the predictor overwrites.
    delta, true = check_delta(delta), as_array(targets).copy()
    count = len(true) if true.ndim else 0
    if isinstance(inputs, Mapping) and not hasattr(inputs, "shape"):
        raise InputError("inputs must be rows, not a dict of columns; pass a data frame of them")
    if not count or (np.shape(inputs)[0] if hasattr(inputs, "shape") else len(inputs)) != count:
        raise InputError("inputs and targets must have the same number of rows, at least 1")
    grouping, listed = Grouping.of(groups, count), check_claims(claims, count)
    loss = _loss(cap, evaluated_loss)
    warnings, reading = repeated_rows(inputs, true, grouping, labels=loss is None), list[str]()
    indices = {"targets": index_of(targets), "groups": index_of(groups), **given_indices(listed)}
    warnings += misaligned(inputs, indices)
    warnings += forgotten_groups(inputs, in_columns=True) if groups is None else []
    warnings += [_TRAINING_ROWS] * _fitted_on(predictor, inputs)
    classes = _own_classes(predictor) if classes is None else classes
    # A layer that is named predict is only a part of the model.
    has_method = not isinstance(getattr(predictor, "predict", None), nn.Module | None)
    if isinstance(predictor, nn.Module):
        own = [name for name in own_ways_to_predict(predictor) if name != "predict"]
        called = "predict" if has_method else "forward"
        warnings += [_OWN_STEP.format(", ".join(own), called)] * bool(own)
        warnings += [_TRAINING_ROWS] * (has_method and _trained_on(predictor, inputs, true))
    plain_module = isinstance(predictor, nn.Module) and not has_method
    if plain_module and isinstance(predictor, Posterior):
        raise InputError(_POSTERIOR)
    if plain_module and any(True for _ in predictor.parameters()):
        table, spelled, reading = _module_table(predictor, inputs, true, loss, listed, classes)
        warnings, mode = warnings + reading[1:], [_EVALUATION_MODE]
    else:
        call = predictor.predict if has_method else predictor
        if not callable(call):
            raise InputError("the predictor must be a function, or have a predict method")
        # The predictor may overwrite the rows that a condition reads afterwards.
        fed = copied(inputs) if any(map(_has_a_condition, listed)) else inputs
        outputs, mode = predictions_of(call, fed, count), []
        table, spelled = table_of((inputs, outputs, true), loss, listed, classes)
        width = outputs.size // count
        if loss is not None and width > 1 and any(isinstance(x, str) for x in listed):
            mode = [OWN_RULE.rstrip(".")]
            warnings += rule_warnings(table[:, 0], *labels_of(outputs, true, classes))
        reads_classes = loss is None or any(isinstance(claim, str) for claim in listed)
        if reads_classes and classes is None and width > 1:
            numbers = [key for key in label_keys(true) if isinstance(key, int | float)]
            warnings += unscored_warnings(max(numbers, default=0), width)
        warnings += [_UNSTEADY] * is_unsteady(call, inputs, outputs)
    table = with_masks(table, spelled)
    certificate, stated = held_out_bounds(
        table,
        loss or ZERO_ONE,
        spelled,
        grouping,
        counts_errors=loss is None,
        delta=delta,
        candidates=check_integer("candidates", candidates),
    )
    losses = by_example(table[:, 0], grouping)
    capped = [] if cap is None else [f"Each absolute error is capped at {cap:,.15g}"]
    conditions = ". ".join([certificate.conditions, *capped, *mode, *filter(None, reading[:1])])
    return HeldOutBound(
        **vars(replace(certificate, conditions=conditions)),
        error=float(losses.mean()),
        n=len(losses),
        claims=stated,
        warnings=(*delta_warnings(delta), *map(warn, warnings)),
    )


def _own_classes(predictor: Any) -> Any:
    """Also from the owner of a method such as `predict_proba`."""
    return getattr(getattr(predictor, "__self__", predictor), "classes_", None)


def _has_a_condition(claim: Claim | str) -> bool:
    return isinstance(claim, Claim) and callable(claim.given)


def _loss(cap: float | None, given: EvaluatedLoss | None) -> EvaluatedLoss | None:
    """None stands for the share of wrong labels."""
    if cap is not None and given is not None:
        raise InputError("give either cap or evaluated_loss, not both")
    if cap is not None:
        cap = check_number("cap", cap, above=0)
        return EvaluatedLoss(functools.partial(_capped_error, cap=cap), low=0, high=cap)
    if given is not None and not (isinstance(given, EvaluatedLoss) and given.bounded):
        raise InputError("evaluated_loss must be an itgen.EvaluatedLoss with low and high")
    return given


def _capped_error(outputs: Any, targets: Any, *, cap: float) -> Tensor:
    outputs = scores(outputs)
    if not all(isinstance(x, Tensor) and x.numel() == len(x) for x in (outputs, targets)):
        raise InputError(
            "with cap, predictions and targets must be one number for each row, or NaN for none"
        )
    errors = (outputs.double().flatten() - targets.double().flatten()).abs()
    return errors.nan_to_num(cap).clamp(max=cap)


def _module_table(
    model: nn.Module,
    inputs: Any,
    true: np.ndarray,
    loss: EvaluatedLoss | None,
    listed: Sequence[Claim | str],
    classes: Any,
) -> tuple[np.ndarray, tuple[Claim, ...], list[str]]:
    """Through the checks of every other evaluation, which refuse a model that mixes its rows."""
    labels = None if classes is None else label_keys(np.asarray(classes))
    if labels is not None:
        given, true = true, positions(label_keys(true), labels)
        # Of two classes, -1 would be read as the first, and not as a label that is never predicted.
        if (unlisted := true < 0).all() or (unlisted.any() and len(labels) == 2):
            raise InputError(
                f"the target {given[unlisted].tolist()[0]!r} is none of classes; list the labels "
                "as the targets spell them, in the order of the scores"
            )
        loss, listed = _given_labels(loss, listed, given, true)
    rows = inputs if isinstance(inputs, Tensor) else as_tensor(as_array(inputs))
    if not all(isinstance(x, Tensor) for x in (rows, as_tensor(true))):
        raise InputError("a torch module needs numbers; for labels that are text, pass classes")
    examples = Examples(TensorDataset(rows.cpu(), as_tensor(true)))
    counts_errors = loss is None
    reads_classes = counts_errors or any(isinstance(claim, str) for claim in listed)
    if loss is None:
        if true.dtype.kind == "f" and np.isnan(true).any():
            raise InputError("some targets are NaN; leave out the rows that have no label")
        if true.dtype.kind == "f" and (true % 1).any():
            raise InputError(NEEDS_A_CAP)
        loss = fit_zero_one(model, examples, None)[0]
    if classes is None:
        claims = fit_claims(model, examples, None, listed)
    else:
        errors = fit_zero_one(model, examples, None)[0]
        claims = spelled_out(listed, list(map(str, np.asarray(classes).tolist())), errors)
    if claims:
        try_claims(model, examples, loss, claims)
    with seeded_torch(0, "held-out evaluation", device=next(model.parameters()).device):
        table = loss_table(model, examples, loss, claims, _CHUNK_ROWS, Ranks())
        reading = fit_zero_one(model, examples, None)[1] if reads_classes else Reading()
    doubts = reading.warnings(model, examples, _CHUNK_ROWS)
    doubts += [_TRAINING_ROWS] * _trained_on(model, rows, true)
    doubts += check_rule(model, examples, (loss, claims), _CHUNK_ROWS)
    note = reading.note if counts_errors or not reads_classes else reading.claims_note
    return table, claims, [note, *doubts]


def _fitted_on(predictor: Any, inputs: Any) -> bool:
    """For one of itgen's estimators, which may have won a search or may end a pipeline."""
    predictor = getattr(predictor, "__self__", predictor)  # if its predict method was given
    predictor = getattr(predictor, "best_estimator_", predictor)
    last = predictor[-1] if isinstance(predictor, Pipeline) else predictor
    if (trained := getattr(getattr(last, "best_estimator_", last), "_trained_rows", None)) is None:
        return False
    if last is not predictor and len(predictor) > 1:
        inputs = predictor[:-1].transform(copied(inputs))
    return bool(trained == mark_of(inputs))


def _trained_on(model: nn.Module, inputs: Any, true: np.ndarray) -> bool:
    weights = list(model.parameters())
    inputs = as_tensor(inputs) if isinstance(inputs, np.ndarray) and weights else inputs
    if not (weights and isinstance(inputs, Tensor) and true.dtype.kind in "biuf"):
        return False
    rows, labels = inputs.cpu(), as_tensor(true)
    forms = (Examples(TensorDataset(rows, y)) for y in (labels, labels.long(), labels.float()))
    return any(provenance.came_from(weights, form) for form in forms)


def _given_labels(
    loss: EvaluatedLoss | None, listed: Sequence[Claim | str], labels: np.ndarray, true: np.ndarray
) -> tuple[EvaluatedLoss | None, list[Claim | str]]:
    """The user's functions, made to get `labels` where the rows hold their positions, `true`."""
    known, firsts = np.unique(true, return_index=True)

    def translated(function: Any) -> Any:
        if not callable(function):
            return function
        if known[0] < 0:
            raise InputError("with your own loss or condition, classes must list every label")

        def call(*arguments: Any) -> Any:
            *others, targets = arguments
            own = as_tensor(labels[firsts[np.searchsorted(known, targets.cpu().numpy().ravel())]])
            return function(*others, own.to(targets.device) if isinstance(own, Tensor) else own)

        return call

    def of_loss(own: EvaluatedLoss | None) -> EvaluatedLoss | None:
        return own and replace(own, function=translated(own.function))

    return of_loss(loss), [
        x if isinstance(x, str) else replace(x, given=translated(x.given), loss=of_loss(x.loss))
        for x in listed
    ]
