"""Noticing what a model, a loss or a transform learns outside the weights that SGLD trains.

Such state may be anywhere: in a list, an array, a number, a closure. So it is not searched for. The
same weights must give the same results on the same rows as they did at the first step.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.calling import call_loss, call_model, count_examples, eagerly, map_tensors
from itgen.core.checksums import checksums
from itgen.core.claims import Claim, meets
from itgen.core.evaluated_loss import ZERO_ONE, EvaluatedLoss
from itgen.core.examples import Examples, like_of, place
from itgen.core.guards import evaluation_mode
from itgen.core.guards.generators import Generators
from itgen.core.guards.mixing import TRIAL_ROWS
from itgen.core.guards.probes import (
    PROBE_ROWS,
    Judge,
    Reading,
    TransformWatch,
    same_verdicts,
    verdicts,
)
from itgen.core.guards.randomness import steadied
from itgen.core.ranks import Ranks
from itgen.core.torch_streams import seeded_torch
from itgen.core.training_loss import ExampleLoss, restore_batch
from itgen.sgld.audit.replicas import replica_warnings
from itgen.sgld.certifier.guards import attributes
from itgen.sgld.gradients.engine import GradientEngine
from itgen.sgld.precision import full_precision
from itgen.sgld.release import Release

_EARLY_GLANCES, _STEPS_FOR_EACH_GLANCE = (2, 16, 128), 1024
# A schedule that the loop stores looks the same as something learned, so these only warn.
_FIX = (
    "If it was learned or tuned on the training rows, THE BOUNDS DO NOT HOLD: keep it fixed, or "
    "register it with the model and train it with SGLD. A schedule of the step count is harmless; "
    "to avoid this warning, compute it from optimizer.steps where it is used."
)
_MODEL = (
    "The model gives other outputs than at first for the same weights and rows, so something that "
    "is not registered with it has changed, such as a layer in a plain list, or a tensor or number "
    f"in an attribute or a closure. {_FIX}"
)
_LOSS = (
    "loss_fn gives other values than at first for the same weights and rows, so it has parameters "
    f"or other state that changed. {_FIX}"
)
_TRANSFORM = (
    "The dataset or its collate_fn makes other rows than at first of the same random numbers, so "
    f"a transform has changed. {_FIX}"
)
_JUDGE = (
    "evaluated_loss, or a claim, gives other values than at first for the same outputs; choose any "
    "threshold before training, or on other rows, and leave it as it is"
)
_SWAPPED = (
    "The earlier steps were taken with another evaluated_loss, or with other claims of the same "
    "names. If the new one was picked or tuned by what the run showed on its training rows, THE "
    "BOUNDS DO NOT HOLD. Choose it before training; or fix a list of losses beforehand, and count "
    "them in candidates."
)


@dataclass(frozen=True, eq=False)
class _Pass:
    """Some batches, in evaluation mode or as in training, with `optimizer.steps` held at `step`."""

    batches: list[tuple[Any, Any]]
    step: int
    training: bool


class Behaviour:
    """Compares results at the first step with those whenever the ledger is settled."""

    def __init__(
        self,
        model: nn.Module,
        release: Release,
        rows: Examples,
        loss: ExampleLoss,
        evaluated_loss: EvaluatedLoss,
        claims: Sequence[Claim | str],
    ) -> None:
        self._model, self._release, self._rows, self._loss = model, release, rows, loss
        self._judges = _judges(evaluated_loss, claims)
        # Where itgen brings the rows, the loop and every layer, no code of the user's runs.
        self._needless = getattr(rows.dataset, "checked_for_repeats", False) and all(
            type(module).__module__.startswith(("torch.nn.", "itgen."))
            for module in model.modules()
        )
        self._trained: Sequence[Tensor] = ()
        self._weights: list[tuple[Tensor, Tensor]] = []

    def follow(self, engine: GradientEngine, *, step: int | None = None) -> None:
        """Call it at each `step`, and before each evaluation. An engine has checked the model."""
        if self._needless or not (step or self._release.steps):
            return
        if engine.parameters is not self._trained:
            self._cover(engine.parameters, engine.chunk_size)
        # A few rows at a few steps, for state that is gone again by the next report.
        elif step and (step in _EARLY_GLANCES or step % _STEPS_FOR_EACH_GLANCE == 0):
            self.check(whole=False)

    def check(self, *, whole: bool = True) -> None:
        """Warn, or withdraw the bounds, if anything has changed."""
        if not self._weights or self._release.recorder.ledger.why_void("all"):
            return
        self._note_evaluated_loss()
        try:
            reason = self._change(whole)
        except Exception:
            # A model that cannot run now must still be saved. It gets no certificate either.
            return
        # What is registered has a guard of its own, which knows of states that were loaded.
        if reason and self._fixed != self._fixed_state():
            self._weights, self._trained = [], ()
        elif reason is _JUDGE:
            self._release.void(reason)
            self._release.warn(f"There will be no bound: {reason}.")
        elif reason:
            self._release.warn(reason)

    def compare_ranks(self, ranks: Ranks) -> None:
        def probe() -> Any:
            with Generators(self._rows.dataset, self._rows.collate_fn).seeded(0):
                like = like_of(self._model)
                inputs, _ = self._rows.gather(self._rows.drawn_rows(TRIAL_ROWS), like)
            return call_model(self._model, inputs)

        for message in [] if self._needless else replica_warnings(self._model, ranks, probe):
            self._release.warn(message)

    def _cover(self, trained: Sequence[Tensor], chunk_size: int) -> None:
        followed = [parameter for parameter, _ in self._weights]
        known = set(map(id, followed))
        if new := [parameter for parameter in trained if id(parameter) not in known]:
            if self._release.watch is not None:  # an earlier accountant's, or for fewer weights
                self._release.watch()
            try:
                self._begin(followed + new, chunk_size)
            except BaseException:
                self._weights = []
                raise
            self._release.watch = self.check
        self._trained = trained

    def _begin(self, parameters: list[Tensor], size: int) -> None:
        release, rows = self._release, self._rows
        indices = rows.varied_rows(PROBE_ROWS)
        with Generators(rows.dataset, rows.collate_fn).seeded(0):
            self._judged = rows.gather(indices[:TRIAL_ROWS])
            many = [rows.gather(part) for part in np.array_split(indices, -(-len(indices) // size))]
        few = [self._judged]
        # A schedule may keep some state out of the results at first, or at last.
        late = max(release.steps, (release.recorder.ledger.planned or 1) - 1)
        passes = [_Pass(few, release.steps, True), *(_Pass(many, late, x) for x in (True, False))]
        self._modes = [(module, module.training) for module in self._model.modules()]
        # A layer that starts at zero hides all below it, but some weights must stay positive.
        for shake in (0.1, 0.0):
            self._weights = [(p, _shaken(p, shake, number)) for number, p in enumerate(parameters)]
            with self._as_at_first():
                self._readings = [(one, *self._read(one)) for one in passes]
                self._verdicts = self._judge()
            if not any(x.has_nan for _, outputs, _ in self._readings for x in outputs):
                break
        self._fixed, self._transform = self._fixed_state(), TransformWatch(rows)
        self._note_evaluated_loss()

    def _note_evaluated_loss(self) -> None:
        """The release keeps its verdicts, for an accountant that takes over or resumes the run."""
        release, own = self._release, self._verdicts
        if not release.steps or release.loss_verdicts is None:
            release.loss_verdicts = own
        elif not same_verdicts(release.loss_verdicts, own):
            release.warn(_SWAPPED)

    def _change(self, whole: bool) -> str | None:
        with self._as_at_first():
            for one, outputs, losses in self._readings[: None if whole else 1]:
                new_outputs, new_losses = self._read(one)
                if any(map(Reading.differs, outputs, new_outputs)):
                    return _MODEL
                if losses.differs(new_losses):
                    return _LOSS
            if whole and not same_verdicts(self._verdicts, self._judge()):
                return _JUDGE
        return _TRANSFORM if whole and not self._transform.holds() else None

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        """The first weights and modes; afterwards all is as now, cached activations too."""
        device = self._weights[0][0].device
        modes = [(module, module.training) for module, _ in self._modes]
        with torch.inference_mode(False), torch.no_grad(), eagerly(), full_precision(device):
            weights = [(parameter, parameter.detach().clone()) for parameter, _ in self._weights]
            try:
                with attributes.preserved(self._model):
                    _install(self._weights, self._modes)
                    yield
            finally:
                _install(weights, modes)

    def _forward(self, batch: tuple[Any, Any]) -> tuple[Any, Any, Any]:
        like = self._weights[0][0]
        inputs, targets = map_tensors(lambda tensor: place(tensor, like).clone(), batch)
        return inputs, restore_batch(call_model(self._model, inputs), targets), targets

    def _read(self, one: _Pass) -> tuple[list[Reading], Reading]:
        """Each batch's outputs, and the training loss."""
        outputs, losses = [], []
        mode = contextlib.nullcontext() if one.training else evaluation_mode(self._model)
        with mode, self._release.showing(one.step), steadied(0, self._weights[0][0].device):
            for batch in one.batches:
                _, own, targets = self._forward(batch)
                outputs.append(Reading.of(own))
                if one.training:
                    losses.append(self._losses(own, targets))
        return outputs, Reading.of(losses)

    def _losses(self, outputs: Any, targets: Any) -> Tensor:
        with torch.enable_grad():  # A loss may differentiate by the outputs.
            outputs = map_tensors(
                lambda t: t.clone().requires_grad_(t.is_floating_point()), outputs
            )
            return self._loss(map_tensors(torch.clone, outputs), targets).detach()

    def _judge(self) -> list[float]:
        if not self._judges:
            return []
        with evaluation_mode(self._model), steadied(0, self._weights[0][0].device):
            batch = self._forward(self._judged)
        with self._release.showing(0):
            return [mean for judge in self._judges for mean in verdicts(judge, *batch)]

    def _fixed_state(self) -> tuple[list[int], torch.dtype]:
        followed = {id(parameter) for parameter, _ in self._weights}
        state = (*self._model.parameters(), *self._model.buffers())
        sums = checksums((t for t in state if id(t) not in followed), torch.device("cpu"))
        return sums.tolist(), self._weights[0][0].dtype


def _install(weights: list[tuple[Tensor, Tensor]], modes: list[tuple[nn.Module, bool]]) -> None:
    for parameter, value in weights:
        parameter.data.copy_(value)
    for module, training in modes:
        module.training = training


def _shaken(parameter: Tensor, shake: float, number: int) -> Tensor:
    fan_in = parameter[0].numel() if parameter.ndim > 1 and parameter.numel() else 1
    with seeded_torch(number, "probe weights"):
        return parameter.detach().cpu() + torch.randn(parameter.shape) * (shake / fan_in**0.5)


def _judges(evaluated_loss: EvaluatedLoss, claims: Sequence[Claim | str]) -> list[Judge]:
    """The functions that a user wrote to score the outputs."""
    own = sorted((x for x in claims if isinstance(x, Claim)), key=lambda claim: claim.name)
    losses = [evaluated_loss, *(claim.loss for claim in own)]
    return [
        *(functools.partial(_loss, x) for x in losses if x is not None and x != ZERO_ONE),
        *(functools.partial(_meets, claim) for claim in own if callable(claim.given)),
    ]


def _loss(loss: EvaluatedLoss, inputs: Any, outputs: Any, targets: Any) -> Tensor:
    return call_loss(loss.function, outputs, targets)


def _meets(claim: Claim, inputs: Any, outputs: Any, targets: Any) -> Tensor:
    return meets(claim, inputs, outputs, targets, like=torch.empty(count_examples(targets)))
