"""The gradient engine that fits a model as it is now, and the checks that come with a new one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from itgen.core import guards
from itgen.core.checksums import all_modules, digest
from itgen.core.training_loss import ExampleLoss
from itgen.errors import InputError
from itgen.sgld.audit.ledger import FOLD_SUMS, Setup
from itgen.sgld.folds import can_hold
from itgen.sgld.gradients.engine import GradientEngine, WrongGradientsError
from itgen.sgld.gradients.units import Units
from itgen.sgld.precision import full_precision
from itgen.sgld.release import Release


class Engines:
    """Builds an engine anew when the model is moved, frozen in part or switched.

    Attributes:
        notes: on the objective, for the report.
    """

    def __init__(
        self,
        model: nn.Module,
        release: Release,
        units: Units,
        loss: ExampleLoss,
        *,
        example_norms: bool | None,
        chunk_size: int | None,
    ) -> None:
        self._model, self._release, self._units, self._loss = model, release, units, loss
        self._example_norms, self._chunk_size = example_norms, chunk_size
        self._built: list[tuple[Any, GradientEngine]] = []
        self._checked_start: str | None = None
        self.notes: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        # An engine's buffers are views of one another, which a pickle would take apart.
        return vars(self) | {"_built": []}

    def current(self, setup: Setup) -> GradientEngine:
        groups = self._release.trainable()
        key = (
            [(id(module), module.training) for module in all_modules(self._model)],
            [[(id(p), p.device, p.dtype) for p in group] for group in groups],
            setup,
            hold_folds := self._holds_folds(groups, setup),
        )
        for known, engine in self._built:
            if known == key:
                return engine
        guards.check_layers(self._model)
        if not any(groups):
            raise InputError("none of the optimizer's parameters requires a gradient")
        # The one for the same weights in the other mode stays, for loops that switch to and fro.
        self._built = [pair for pair in self._built[-1:] if pair[0][1:] == key[1:]]
        with self.withdrawing():
            engine = GradientEngine(
                self._model,
                groups,
                self._units,
                self._loss,
                setup=setup,
                example_norms=self._example_norms,
                chunk_size=self._chunk_size,
                hold_folds=hold_folds,
            )
        with full_precision(engine.parameters[0].device):
            warnings, self.notes = guards.check_objective(
                self._model,
                self._units.rows,
                self._loss,
                chunk_size=engine.chunk_size,
                clipped_at=engine.clipped_at,
            )
        self._built.append((key, engine))
        self._warn(warnings)
        return engine

    def check_start(self, setup: Setup) -> None:
        """Before the first step, and again if other weights were loaded since."""
        if self._release.steps or self._release.independent_start:
            return
        if (weights := digest(self._model.parameters())) != self._checked_start:
            # The rows of one group would make one piece of luck count many times.
            engine, rows = self.current(setup), self._units.independent_rows()
            with full_precision(engine.parameters[0].device):
                self._warn(guards.check_start(self._model, rows, self._loss, engine.chunk_size))
            self._checked_start = weights

    @contextmanager
    def withdrawing(self) -> Iterator[None]:
        """A fault that a check finds late may have been there from the first step."""
        try:
            yield
        except (guards.MixingError, WrongGradientsError) as error:
            if self._release.steps:
                mixes = isinstance(error, guards.MixingError)
                self._release.void(str(error), scope="all" if mixes else "batches")
            raise

    def _holds_folds(self, groups: Sequence[Sequence[Tensor]], setup: Setup) -> bool:
        """Whether the run keeps Γ and r. Its first step settles that, from the sizes."""
        if (ledger := self._release.recorder.ledger).steps:
            return bool(setup.smoothing) or ledger.total(FOLD_SUMS) is not None
        if self._release.steps and self._built:  # The first steps still wait for their entries.
            return self._built[-1][1].fold_rows is not None
        fits = can_hold(setup.folds, sum(p.numel() for group in groups for p in group))
        if (setup.smoothing or setup.claims) and not fits:
            need = "smoothing keeps" if setup.smoothing else "claims keep"
            raise InputError(
                f"{need} a gradient for each of the {setup.folds:,} folds, which are too many for "
                "that; use fewer folds"
            )
        return fits

    def _warn(self, messages: list[str]) -> None:
        for message in messages:
            self._release.warn(message)
