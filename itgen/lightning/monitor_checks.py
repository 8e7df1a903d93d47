"""What a `Monitor` can find out about the user's rows and module.

It does not know the form of the batches, or what the training step does with them. So a check that
cannot run is left out, and none of them stops the training.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler

from itgen.core import guards
from itgen.core.calling import call_model, eagerly, scores, tensors_in
from itgen.core.checksums import digest
from itgen.core.evaluated_loss import EvaluatedLoss, NotClassificationError
from itgen.core.evaluation import fit_zero_one, range_warnings
from itgen.core.examples import Examples, like_of
from itgen.core.seen_rows import SeenRows
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError
from itgen.lightning.certify.module import batch_hooks
from itgen.sgld.certifier.evaluation import BatchHooks
from itgen.sgld.certifier.guards import attributes
from itgen.sgld.certifier.guards.hidden import HiddenState
from itgen.sgld.certifier.scorers import as_pair, log_loss
from itgen.sgld.release import Release

_PROBED_ROWS = 64
_CHANGED = (
    "The module predicts otherwise than at first for the same weights and rows, so it reads "
    "something else that has changed, such as a tensor in a plain attribute. If that was learned "
    "from the training rows, THE BOUNDS DO NOT HOLD: make it a parameter, for the optimizer to "
    "train. A schedule of the step count is harmless."
)
_NO_CLASSES = (
    "The module does not give one class for each row, but the gaps are for a loss between 0 and 1. "
    "THEY DO NOT HOLD for a loss with a wider range, such as the squared error; for yours, pass "
    "Monitor(evaluated_loss=...)."
)
_TOO_MANY = (
    "n is {:,}, but the loader's dataset has {:,} rows. Unless other processes or later epochs "
    "read the rest, THE BOUNDS DO NOT HOLD: n must count the training examples alone."
)
_UNCHECKED = (
    "itgen could not call the module's forward on the loader's rows, or could not score its "
    "outputs. So it has not checked that the initial weights do not know the rows, and may have "
    "missed state that learns beside the optimizer."
)
_RESIZED = (
    "The training set has changed its size. The bounds are about the error on the {:,} rows of the "
    "first epoch, and NOT ON THOSE THAT ARE READ NOW."
)
_PART = (
    "The Trainer reads only the same first {} in each epoch. The bounds are about the "
    "error on all {:,} rows, and not on those that it reads; for these, pass Monitor(n=...)."
)


class Checks:
    """Made when training starts. What it finds goes to the warnings of `release`."""

    def __init__(self, trainer: Any, release: Release, n: int) -> None:
        self._model, self._release = trainer.lightning_module, release
        self._hidden: HiddenState | None = None
        self._pairs: Examples | None = None
        self._checked_start, self._start_failed, self._left_range = "", False, False
        loader = trainer.train_dataloader
        if not isinstance(loader, DataLoader):
            return
        with suppress(TypeError):
            count = len(loader.dataset)  # type: ignore[arg-type]
            self._warn([_TOO_MANY.format(n, count)] * (n > count))
        self._chunk, collate = loader.batch_size or _PROBED_ROWS, loader.collate_fn
        whole = functools.partial(as_pair, collate)
        if (rows := _examples(loader, collate) or _examples(loader, whole)) is not None:
            with suppress(Exception), seeded_globals(0, "fingerprint"):
                release.rows = SeenRows.of(rows, rows.fingerprint())
            # A smaller n is the user's own count of the separate examples.
            if n >= len(rows):
                self._check_repeats(rows)
        if (hooks := batch_hooks(trainer)) is not None:
            collate = functools.partial(_hooked, hooks, collate)
        with suppress(Exception), attributes.preserved(self._model):
            self._pairs = _examples(loader, collate)
            self._hidden = HiddenState(self._model, self._trained(), self._probe, nullcontext)
        self.check_start()

    @property
    def notes(self) -> tuple[str, ...]:
        return (_UNCHECKED,) * (self._hidden is None or self._start_failed)

    def check_start(self) -> None:
        """Also just before the first step, since the module's own hooks may load weights."""
        release, model = self._release, self._model
        if release.steps or release.independent_start or self._hidden is None:
            return
        if (weights := digest([*model.parameters(), *model.buffers()])) != self._checked_start:
            self._checked_start, self._start_failed = weights, True
            with (
                suppress(Exception),
                attributes.preserved(model),
                guards.trial_weights(model, self._trained(), shake=0),
                guards.evaluation_mode(model),
            ):
                self._warn(guards.check_start(model, self._pairs, _any_loss, self._chunk))  # type: ignore[arg-type]
                self._start_failed = False

    def check_classification(self) -> None:
        """For a monitor that was given no `evaluated_loss`."""
        if self._hidden is None or self._pairs is None:
            return
        with suppress(Exception), attributes.preserved(self._model):
            try:
                with guards.trial_weights(self._model, self._trained(), shake=0):
                    fit_zero_one(self._model, self._pairs, None)
            except NotClassificationError:
                self._warn([_NO_CLASSES])

    def check_range(self, loss: EvaluatedLoss) -> None:
        if self._pairs is not None and not self._left_range:
            with suppress(Exception), attributes.preserved(self._model):
                self._warn(found := range_warnings(self._model, self._pairs, loss))
                self._left_range = bool(found)

    def check_size(self, loader: Any, n: int) -> None:
        """A Trainer may fetch another loader for each epoch."""
        with suppress(TypeError, AttributeError):
            self._warn([_RESIZED.format(n)] * (len(loader.dataset) != n))

    def check_state(self) -> None:
        if self._hidden is not None:
            with suppress(Exception), attributes.preserved(self._model):
                self._hidden.has_moved()
                self._warn([_CHANGED] * bool(self._hidden.warnings()))

    def _check_repeats(self, rows: Examples) -> None:
        with suppress(Exception):
            try:
                self._warn(guards.check_repeats(rows))
            except InputError as error:
                if "must be a pair" not in str(error):  # Rows of another form tell nothing.
                    self._warn([f"THE BOUNDS DO NOT HOLD if, as it seems, {error}."])

    def _trained(self) -> list[Tensor]:
        return [p for group in self._release.trainable() for p in group]

    @torch.no_grad()
    def _probe(self) -> Any:
        assert self._pairs is not None
        like = like_of(self._model)
        with eagerly(), seeded_globals(0, "probe", device=like.device):
            rows = self._pairs.drawn_rows(min(self._chunk, _PROBED_ROWS))
            return call_model(self._model, self._pairs.gather(rows, like)[0])

    def _warn(self, messages: list[str]) -> None:
        for message in messages:
            self._release.warn(message)


def sampler_of(loader: DataLoader) -> Any:
    """What picks the rows, also from inside a batch sampler."""
    given = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(given, "sampler", given)


def partial_epoch_warnings(trainer: Any, n: int) -> list[str]:
    """For a short sampler, `overfit_batches`, and `limit_train_batches` without shuffling."""
    loader = trainer.train_dataloader
    sampler, read = sampler_of(loader), trainer.num_training_batches
    source = getattr(sampler, "data_source", getattr(sampler, "dataset", loader.dataset))
    if len(source) < n:
        return [_PART.format(f"{len(source):,} rows", n)]
    in_order = isinstance(sampler, SequentialSampler) or not getattr(sampler, "shuffle", True)
    batches = "batch" if read == 1 else f"{read:,} batches"
    return [_PART.format(batches, n)] * (in_order and read < len(loader))


def _any_loss(outputs: Any, targets: Tensor) -> Tensor:
    """Stands in for the training loss: of a regression, of labels by position, or of one label."""
    first, rows = tensors_in(scores(outputs))[0], len(targets)
    if first.numel() == targets.numel():
        first, targets = first.reshape(rows, -1), targets.reshape(rows, -1).to(first)
        if ((targets == 0) | (targets.abs() == 1)).all():
            return F.softplus(-first * (2 * (targets > 0) - 1)).mean(1)
        return (first - targets).square().mean(1)
    if targets.numel() > rows:
        logits = first.movedim(-1, 1) if first.shape[:-1] == targets.shape else first
        return F.cross_entropy(logits, targets, reduction="none").reshape(rows, -1).mean(1)
    return log_loss(first, targets)


def _hooked(hooks: BatchHooks, collate_fn: Callable[[Any], Any], rows: Any) -> Any:
    return hooks.apply(collate_fn(rows))


def _examples(loader: DataLoader, collate_fn: Callable[[Any], Any]) -> Examples | None:
    """None unless `collate_fn` gives inputs and targets."""
    with suppress(Exception), seeded_globals(0, "form"):
        rows = Examples(loader.dataset, collate_fn=collate_fn)
        rows.gather(rows.drawn_rows(2))
        return rows
    return None
