"""What a `Monitor` can find out about the user's rows and module.

It does not know the form of the batches, or what the training step does with them. So a check that
cannot run is left out, and none of them stops the training.
"""

import functools
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

from itgen.core import guards
from itgen.core.calling import call_model, eagerly
from itgen.core.examples import Examples, like_of
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError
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
_PART = (
    "The Trainer reads only the same first {:,} batches in each epoch. The bounds are about the "
    "error on all {:,} rows, and not on those that it reads; for these, pass Monitor(n=...)."
)


class Checks:
    """Made when training starts. What it finds goes to the warnings of `release`."""

    def __init__(self, model: nn.Module, release: Release, loader: Any, n: int) -> None:
        self._model, self._release = model, release
        self._hidden: HiddenState | None = None
        if not isinstance(loader, DataLoader) or (rows := _examples(loader)) is None:
            return
        self._rows, self._chunk = rows, loader.batch_size or _PROBED_ROWS
        with suppress(Exception), seeded_globals(0, "fingerprint"):
            release.loader_rows = rows.fingerprint()
        # A smaller n is the user's own count of the separate examples.
        if n >= len(rows):
            self._check_repeats()
        if getattr(rows.collate_fn, "func", None) is not as_pair:
            with suppress(Exception), attributes.preserved(model):
                self._check_model()

    def check_state(self) -> None:
        if self._hidden is not None:
            with suppress(Exception), attributes.preserved(self._model):
                self._warn([_CHANGED] * self._hidden.has_moved())

    def _check_repeats(self) -> None:
        with suppress(Exception):
            try:
                self._warn(guards.check_repeats(self._rows))
            except InputError as error:
                self._warn([f"THE BOUNDS DO NOT HOLD if, as it seems, {error}."])

    def _check_model(self) -> None:
        release = self._release
        trained = [p for group in release.trainable() for p in group]
        self._hidden = HiddenState(self._model, trained, self._probe, nullcontext)
        if not (release.steps or release.independent_start):
            model = self._model
            with guards.trial_weights(model, trained, shake=0), guards.evaluation_mode(model):
                self._warn(guards.check_start(model, self._rows, log_loss, self._chunk))  # type: ignore[arg-type]

    @torch.no_grad()
    def _probe(self) -> Any:
        like = like_of(self._model)
        with eagerly(), seeded_globals(0, "probe", device=like.device):
            rows = self._rows.drawn_rows(min(self._chunk, _PROBED_ROWS))
            return call_model(self._model, self._rows.gather(rows, like)[0])

    def _warn(self, messages: list[str]) -> None:
        for message in messages:
            self._release.warn(message)


def partial_epoch_warnings(trainer: Any, n: int) -> list[str]:
    """For `limit_train_batches` on a loader that does not shuffle, and for `overfit_batches`."""
    loader = trainer.train_dataloader
    sampler, read = loader.sampler, trainer.num_training_batches
    in_order = isinstance(sampler, SequentialSampler) or not getattr(sampler, "shuffle", True)
    return [_PART.format(read, n)] * (
        in_order and loader.batch_size is not None and read < len(loader)
    )


def _examples(loader: DataLoader) -> Examples | None:
    """As pairs of input and target, or else as whole batches."""
    for collate_fn in (loader.collate_fn, functools.partial(as_pair, loader.collate_fn)):
        with suppress(Exception), seeded_globals(0, "form"):
            rows = Examples(loader.dataset, collate_fn=collate_fn)
            rows.gather(rows.drawn_rows(2))
            return rows
    return None
