"""The losses of an accountant's predictor: that of the certificate, and those of its claims."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch import nn

from itgen.core.calling import own_way_notes
from itgen.core.claims import Claim, with_masks
from itgen.core.evaluated_loss import ZERO_ONE, EvaluatedLoss
from itgen.core.evaluation import (
    check_rule,
    commonest_class_error,
    fit_claims,
    fit_zero_one,
    loss_table,
    range_warnings,
    try_claims,
)
from itgen.core.examples import Examples
from itgen.core.groups import Grouping, by_example
from itgen.core.guards.threshold import Reading
from itgen.core.ranks import Ranks
from itgen.core.torch_streams import seeded_torch
from itgen.core.training_loss import ExampleLoss
from itgen.errors import InputError
from itgen.sgld.certifier.guards import attributes
from itgen.sgld.gradients.units import Units
from itgen.sgld.optimizer import SGLD
from itgen.sgld.precision import full_precision
from itgen.theory.bound import Bound, no_better_than_constant

_AVERAGED = (
    "The bounds are about the average of the iterates, which predictor() returns and a run folder "
    "stores, and not about the last iterate."
)


class Scoring:
    """The default loss, recall and precision are fitted to the model's output at first use."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: SGLD,
        units: Units,
        training_loss: ExampleLoss,
        evaluated_loss: EvaluatedLoss,
        claims: Sequence[Claim | str],
    ) -> None:
        if claims and not evaluated_loss.bounded:
            raise InputError("claims need a certificate, and so an evaluated_loss with a range")
        self._model, self._optimizer, self._units = model, optimizer, units
        self._training_loss, self._listed = training_loss, claims
        self._classifies = evaluated_loss is ZERO_ONE
        self._given = evaluated_loss
        self._fitted: tuple[EvaluatedLoss, Reading] | None = None
        self._claims: tuple[Claim, ...] | None = None if claims else ()
        self._constant_error: float | None = None
        self._range_is_due: float = 0

    @property
    def is_fitted(self) -> bool:
        return self._fitted is not None or not self._classifies

    def loss(self) -> EvaluatedLoss:
        """Raises NotClassificationError if the default one does not fit."""
        return self._zero_one()[0] if self._classifies else self._given

    def _zero_one(self) -> tuple[EvaluatedLoss, Reading]:
        if self._fitted is None:
            self._fitted = fit_zero_one(self._model, self._units.rows, self._training_loss)
        return self._fitted

    def claims(self) -> tuple[Claim, ...]:
        if self._claims is None:
            rows = self._units.rows
            claims = fit_claims(self._model, rows, self._training_loss, self._listed)
            with full_precision(next(self._model.parameters()).device):
                try_claims(self._model, rows, self.loss(), claims)
            self._claims = claims
        return self._claims

    def table(
        self, dataset: Any, groups: Any, chunk_size: int, ranks: Ranks, *, claims: bool
    ) -> np.ndarray:
        """A `loss_table` with a row for each example of `dataset`, by default the training set."""
        rows, grouping = self._units.rows, self._units.grouping
        if dataset is not None:
            rows = Examples(dataset, collate_fn=rows.collate_fn)
            grouping = Grouping.of(groups, len(rows))
        optimizer, loss = self._optimizer, self.loss()
        # A claim may draw random numbers, so leaving it out of the pass would give a second chance.
        listed = self.claims() if claims or dataset is None else ()
        device = optimizer.release.parameters()[0].device
        with (
            optimizer.predictor_weights(),
            full_precision(device),
            seeded_torch(optimizer.seed, "evaluation", optimizer.steps, ranks.rank, device=device),
        ):
            table = loss_table(self._model, rows, loss, listed, chunk_size, ranks)
            reads_classes = self._classifies or any(isinstance(x, str) for x in self._listed)
            if reads_classes and dataset is None and optimizer.steps:
                doubts = self._zero_one()[1].warnings(self._model, rows, chunk_size)
                for message in doubts + check_rule(self._model, rows, (loss, listed), chunk_size):
                    optimizer.release.warn(message)
        table = with_masks(table, listed, slice(None) if dataset is None else None)
        return by_example(table, grouping)

    def check_range(self, *, unless: bool) -> None:
        """For reports that evaluate nothing; less and less often, and until it has failed."""
        optimizer = self._optimizer
        if unless or self._classifies or optimizer.steps < self._range_is_due:
            return
        self._range_is_due = 2 * optimizer.steps + 1
        found: list[str] = []
        # Such a report needs no loss that runs.
        with suppress(Exception), attributes.preserved(self._model):
            found = range_warnings(self._model, self._units.rows, self._given)
        for message in found:
            self._range_is_due = np.inf
            optimizer.release.warn(message)

    def notes(self) -> list[str]:
        averaged = any("average" in state for state in self._optimizer.state.values())
        reading = ""
        if self._fitted:
            reading = self._fitted[1].note if self._classifies else self._fitted[1].claims_note
        return [reading, _AVERAGED * averaged, *own_way_notes(self._model)]

    def against_constant(self, certificate: Bound, chunk_size: int) -> str:
        """A note if the commonest class would do as well, unless the classes were weighed."""
        if not self._classifies or self._units.class_weights:
            return ""
        if self._constant_error is None:
            units = self._units
            self._constant_error = commonest_class_error(units.rows, chunk_size, units.grouping)
        return no_better_than_constant(certificate, self._constant_error)
