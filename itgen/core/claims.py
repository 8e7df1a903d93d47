"""Further things to certify beside the error: a mean loss, given a condition on one example."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from itgen.core.calling import scores
from itgen.core.checksums import digest
from itgen.core.evaluated_loss import ZERO_ONE, EvaluatedLoss, predicted_and_true
from itgen.errors import InputError
from itgen.theory.bound import ClaimBound

ERROR, RECALL, PRECISION = "error", "recall", "precision"
OWN_RULE = "Recall and precision take the largest score as the prediction, whatever the loss does."
_FEW_LOSSES = 16
_OTHER_RULE = (
    "evaluated_loss seems to predict by a rule of its own, such as a threshold. RECALL AND "
    "PRECISION ARE NOT ABOUT THAT RULE, but about the largest score, or a single output's usual "
    "threshold. Put your rule into the predictor, or list itgen.Claim(name, given=...), which "
    "takes your loss."
)


@dataclass(frozen=True, eq=False)
class Claim:
    """The mean of a loss among the examples that meet a condition, to be certified.

    Settle on a claim before you look at the certified rows. Whether a row meets the condition must
    follow from that row alone: `ages > 65` does, and `ages > ages.mean()` does not.

    Args:
        name: its key in `Report.claims`.
        given: the condition. Either a function of a batch's (inputs, outputs, targets) that gives a
            boolean for each example, or an array with a boolean for each certified row. By default
            every example meets it.
        loss: with a range; by default the loss of the certificate.

    Examples:
        >>> ages = np.arange(100)
        >>> older = itgen.Claim("over 65", given=ages > 65)
        >>> bound = itgen.certify_held_out(
        ...     lambda x: x[:, 0] > 40, ages[:, None], ages > 50, claims=[older]
        ... )
        >>> print(bound.claims["over 65"])
        at most 0.1029
    """

    name: str
    _: KW_ONLY
    given: Any = None
    loss: EvaluatedLoss | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name in ("", ERROR):
            raise InputError(f"a claim needs a name other than {ERROR!r}; got {self.name!r}")
        ranged = isinstance(self.loss, EvaluatedLoss) and self.loss.bounded
        if self.loss is not None and not ranged:
            raise InputError(
                f"the loss of the claim {self.name!r} must be an itgen.EvaluatedLoss with low and "
                "high"
            )
        if not (self.given is None or callable(self.given)):
            given = self.given.cpu() if isinstance(self.given, Tensor) else self.given
            mask = np.asarray(given).copy()
            if mask.dtype != bool or mask.ndim != 1:
                raise InputError(
                    f"given, in the claim {self.name!r}, must be a function of (inputs, outputs, "
                    f"targets) or one boolean for each row; got {mask.dtype} of shape {mask.shape}"
                )
            mask.flags.writeable = False
            object.__setattr__(self, "given", mask)
            object.__setattr__(self, "_index", given.index if hasattr(given, "iloc") else None)


def given_indices(claims: Sequence[Claim | str]) -> dict[str, Any]:
    """The pandas index that each condition came with, if any."""
    return {f"the claim {x.name!r}": vars(x).get("_index") for x in claims if isinstance(x, Claim)}


@dataclass(frozen=True, eq=False)
class ClassClaim(Claim):
    """Recall or precision: the 0-1 loss given the true or the predicted class, stated as 1 less."""

    _: KW_ONLY
    kind: str
    position: int


def class_claim(kind: str, position: int, label: str, loss: EvaluatedLoss = ZERO_ONE) -> ClassClaim:
    """`loss` is the 0-1 loss, with the threshold of a model that has a single output."""
    reading = getattr(loss.function, "keywords", {})
    given = functools.partial(_is_class, position=position, true=kind == RECALL, **reading)
    return ClassClaim(f"{kind}/{label}", given=given, loss=loss, kind=kind, position=position)


def _is_class(_: Any, outputs: Any, targets: Any, *, position: int, true: bool, **how: Any) -> Any:
    return predicted_and_true(outputs, targets, **how)[true] == position


def rule_warnings(losses: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> list[str]:
    """A warning if a user's loss counts errors, but not those of the `predicted` classes.

    A table of costs is constant for each pair of classes, and a smooth loss has many values.
    """
    pairs, cells = np.unique(np.stack([predicted, true], 1), axis=0, return_inverse=True)
    counts_errors = len(np.unique(losses)) <= _FEW_LOSSES
    for cell, (given, wanted) in enumerate(pairs):
        own = losses[cells.ravel() == cell]
        forgives = given != wanted and own.min() == losses.min()
        if own.min() < own.max() and (counts_errors or forgives):
            return [_OTHER_RULE]
        # A threshold that no score crosses makes being right cost as much as anything.
        costs_most = own.min() == losses[true == wanted].max() > losses.min()
        if counts_errors and given == wanted and costs_most:
            return [_OTHER_RULE]
    return []


def check_claims(claims: Any, rows: int) -> tuple[Claim | str, ...]:
    """A user's list, for so many certified rows. The error, always certified, is dropped."""
    single = isinstance(claims, str | Claim) or not isinstance(claims, Iterable)
    given = () if claims is None else (claims,) if single else tuple(claims)
    for claim in given:
        if not isinstance(claim, Claim):
            check_class_claim("claims", claim, also=", or itgen.Claim(...)")
        elif isinstance(claim.given, np.ndarray) and len(claim.given) != rows:
            raise InputError(
                f"the claim {claim.name!r} has {len(claim.given):,} booleans for {rows:,} rows"
            )
    return tuple(claim for claim in given if claim != ERROR)


def check_class_claim(key: str, claim: Any, also: str = "") -> None:
    if not isinstance(claim, str) or (
        claim != ERROR and claim.partition("/")[0] not in (RECALL, PRECISION)
    ):
        raise InputError(
            f"{key} takes a list of error, recall and precision, or one class's as in "
            f"recall/LABEL{also}; got {claim!r}"
        )


def signatures(claims: Sequence[Claim | str]) -> tuple[str, ...]:
    """What a resumed run must list again. Of a function, only its claim's name can be checked."""

    def signature(claim: Claim) -> str:
        parts = [] if claim.loss is None else [f"{claim.loss.low:g} to {claim.loss.high:g}"]
        if isinstance(claim.given, np.ndarray):
            parts.append(f"rows {digest([torch.tensor(claim.given)])[:8]}")
        return f"{claim.name} ({', '.join(parts)})" if parts else claim.name

    return tuple(sorted(x if isinstance(x, str) else signature(x) for x in claims))


def spelled_out(
    claims: Sequence[Claim | str], labels: Sequence[str], loss: EvaluatedLoss = ZERO_ONE
) -> tuple[Claim, ...]:
    """With a claim for each class in the place of `recall` and `precision`."""
    found: dict[str, Claim] = {}
    for claim in claims:
        for one in [claim] if isinstance(claim, Claim) else _of_classes(claim, labels, loss):
            earlier = found.setdefault(one.name, one)
            if earlier is not one and not {type(earlier), type(one)} <= {ClassClaim}:
                raise InputError(f"two claims are named {one.name!r}; give each its own name")
    return tuple(found.values())


def _of_classes(claim: str, labels: Sequence[str], loss: EvaluatedLoss) -> list[ClassClaim]:
    kind, one, label = claim.partition("/")
    if kind == ERROR:
        return []
    if one and label not in labels:
        shown = ", ".join(map(repr, labels[:10])) + ", …" * (len(labels) > 10)
        raise InputError(f"the claim {claim!r} names none of the classes, which are {shown}")
    return [class_claim(kind, k, x, loss) for k, x in enumerate(labels) if not one or x == label]


def meets(claim: Claim, inputs: Any, outputs: Any, targets: Any, like: Tensor) -> Tensor:
    """For each example of a batch, whether it meets a condition that is a function."""
    if not callable(claim.given):
        return torch.ones_like(like, dtype=torch.bool)
    try:
        answer = claim.given(inputs, outputs, targets)
    except (TypeError, AttributeError, KeyError):
        if scores(outputs) is outputs:
            raise
        answer = claim.given(inputs, scores(outputs), targets)
    met = torch.as_tensor(answer, device=like.device)
    if met.dtype != torch.bool or met.numel() != len(like):
        raise InputError(
            f"given, in the claim {claim.name!r}, must return one boolean for each of the "
            f"{len(like)} examples, but gave {met.dtype} of shape {tuple(met.shape)}"
        )
    return met.reshape(len(like))


def with_masks(
    table: np.ndarray, claims: Sequence[Claim], rows: np.ndarray | slice | None = slice(None)
) -> np.ndarray:
    """A `loss_table` under the conditions that are arrays.

    `rows` are the table's places in those arrays; None for other rows, of which they know nothing.
    """
    table = table.copy()
    for column, claim in enumerate(claims, start=1):
        if isinstance(claim.given, np.ndarray):
            table[slice(None) if rows is None else ~claim.given[rows], column] = np.nan
    return table


def measured(claim: Claim, losses: np.ndarray) -> float | None:
    """The claim's figure on some examples, from their losses; None if none meets its condition."""
    if not (counted := ~np.isnan(losses)).any():
        return None
    mean = float(losses[counted].mean())
    return max(0.0, 1 - mean) if isinstance(claim, ClassClaim) else mean


def to_unit(loss: EvaluatedLoss, losses: np.ndarray) -> np.ndarray:
    # Each loss was checked against the range; only rounding can take a mean outside.
    return np.clip((losses - (loss.low or 0)) / loss.span, 0, 1)


def claim_bound(
    claim: Claim,
    loss: EvaluatedLoss,
    losses: np.ndarray,
    unit_risk: Callable[[np.ndarray], float],
    delta: float,
) -> ClaimBound:
    """From each example's loss, NaN without the condition, and a bound for losses in [0, 1]."""
    loss = claim.loss or loss
    count = int(np.count_nonzero(~np.isnan(losses)))
    risk = unit_risk(to_unit(loss, losses)) if count else 1.0
    if isinstance(claim, ClassClaim):
        return ClaimBound(at_least=1 - risk, n=count, delta=delta, vacuous=risk >= 1)
    most = (loss.low or 0) + risk * loss.span
    return ClaimBound(at_most=most, n=count, delta=delta, vacuous=risk >= 1)


def share_of(delta: float, claims: Sequence[Any]) -> float:
    """The δ of the error, and of each further claim."""
    return delta / (1 + len(claims))


def sharing(claims: Sequence[Any], delta: float) -> str:
    """For the conditions of a certificate."""
    further = f"{len(claims):,} further claim{'s' * (len(claims) > 1)}"
    return f"; it shares a delta of {delta:g} equally with {further}" if claims else ""
