"""One `trainer.fit` under `Certify`: the certified run, fitted into Lightning's loop.

Lightning accumulates over as many batches as a step has. The run takes each batch's gradient away
before the next begins, so nothing is ever summed or averaged outside the release.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from itgen.core.guards import evaluation_mode
from itgen.errors import InputError
from itgen.lightning.certify import trainers
from itgen.lightning.certify.module import attached, rehearse, swap_in, with_batch_hooks
from itgen.models.copying import same_outputs
from itgen.sgld.certifier.loading import batching
from itgen.sgld.certifier.plan import Options
from itgen.sgld.certifier.results import Results
from itgen.sgld.certifier.run import CertifiedRun
from itgen.sgld.certifier.setting import Setting
from itgen.sgld.certifier.state import check_state, load_run, save_run

_GATHERS = (
    "all_gather in a training step hands one fold's rows to another fold's gradient; compute the "
    "loss on this process's batch alone"
)
_OTHER_LOADER = (
    "the training loader was reloaded with other rows or another batch size; the folds are drawn "
    "once, so keep them the same for the whole run"
)
_READS_TRAINER = (
    "The module's predictions depend on its trainer, as through current_epoch or global_step. The "
    "certificate is about predictor() and loaded checkpoints, for which both are 0, and not about "
    "the module under a trainer. Read them only if self.training."
)
_NEEDS_TRAINER = (
    "The module cannot be evaluated without its trainer, so the certificate is about the module "
    "with this trainer, at this epoch and step. Keep self.trainer out of forward and of losses."
)


class Fitting:
    """Made when training starts. The run itself begins with the first batch, or from a `state`."""

    def __init__(self, trainer: Any, loader: DataLoader, steps: int, options: Options) -> None:
        self._trainer, self._loader = trainer, loader
        self._automatic = trainer.lightning_module.automatic_optimization
        self._rehearse = functools.partial(rehearse, trainer)
        options = dataclasses.replace(options, losses=with_batch_hooks(trainer, options.losses))
        optimizer = trainers.only_optimizer(trainer)
        self.setting = Setting(trainer.strategy.model, optimizer, loader, steps, options)
        self.first_settings = self.setting.settings.state_dict()
        self.validation = trainers.Validation(trainer, self.setting)
        self._begun: tuple[CertifiedRun, Results] | None = None
        self._iterate: dict[Tensor, Tensor] | None = None
        self._patches, self._needs_trainer = ExitStack(), False
        self._patch(optimizer, "step", self._optimizer_step)
        self._patch(trainer.strategy, "all_gather", self._all_gather)

    @property
    def has_begun(self) -> bool:
        return self._begun is not None

    @property
    def run(self) -> CertifiedRun:
        return self._begin()[0]

    @property
    def results(self) -> Results:
        return self._begin()[1]

    def epoch(self, loader: DataLoader) -> Iterator[Any]:
        if loader is not self._loader:
            same = batching(loader) == batching(self._loader)
            if not (same and self.setting.has_rows_of(loader)):
                raise InputError(_OTHER_LOADER)
        return self.run.batches(self.run.steps + self.setting.sizes.steps_per_pass)

    def end_batch(self) -> None:
        if self.run.open is not None:
            self.run.step()

    def agrees_with_trainer(self) -> bool:
        """Whether the module under its trainer is the one that is certified. It warns if not."""
        with self.results.predicting():
            certified = self.setting.view.probe()
            with attached(self._trainer.lightning_module, self._trainer):
                same = same_outputs(certified, self.setting.view.probe())
        self.setting.warn([] if same else [_READS_TRAINER])
        return same

    def hold_predictor(self) -> None:
        """Put the predictor's weights into the module, until `hold_iterate`."""
        if self._iterate is None:
            self._iterate = swap_in(self.results.predictor_tensors())

    def hold_iterate(self) -> None:
        if self._iterate is not None:
            swap_in(self._iterate)
            self._iterate = None
            self.run.isolation.buffers.put_back()

    @contextmanager
    def holding(self, *, predictor: bool) -> Iterator[None]:
        held = self._iterate is not None
        self.hold_predictor() if predictor else self.hold_iterate()
        try:
            yield
        finally:
            self.hold_predictor() if held else self.hold_iterate()

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint's own weights are the predictor's, so the iterate is kept here."""
        with self.holding(predictor=False):
            iterate = [p.detach().cpu().clone() for p in self.run.contributions.parameters]
            return save_run(self.run) | {"iterate": iterate, "first_settings": self.first_settings}

    def load_state_dict(self, state: Mapping[str, Any], *, new_optimizer: bool) -> None:
        check_state(self.setting, state)
        trained = [p for group in self.setting.release.trainable() for p in group]
        swap_in(dict(zip(trained, state["iterate"], strict=True)))
        run = load_run(self.setting, state, self._rehearse)
        self._adopt(run)
        # A rate other than the first fit's may have been picked by that fit's results.
        if new_optimizer and self.first_settings == state["first_settings"]:
            self.setting.settings.accept()
        self.first_settings = state["first_settings"]

    def close(self) -> None:
        self._patches.close()
        if self._begun is not None:
            self.run.stop()

    def _begin(self) -> tuple[CertifiedRun, Results]:
        if self._begun is not None:
            return self._begun
        self.setting.check_start()
        return self._adopt(CertifiedRun(self.setting, self._rehearse))

    def _adopt(self, run: CertifiedRun) -> tuple[CertifiedRun, Results]:
        self._begun = (run, Results(run, self._alone))
        try:
            with self._alone(), run.isolation.pristine(), evaluation_mode(self.setting.model):
                self.setting.view.probe()
        except (RuntimeError, AttributeError):
            self._needs_trainer = True
            self.setting.warn([_NEEDS_TRAINER])
        return self._begun

    def _alone(self) -> AbstractContextManager[None]:
        """Copies and loaded checkpoints have no trainer, so the module is certified without."""
        trainer = self._trainer
        return attached(trainer.lightning_module, trainer if self._needs_trainer else None)

    def _patch(self, owner: Any, name: str, replacement: Any) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)  # Keeps the mark by which schedulers know their optimizer.
        def method(_: Any, *args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        self._patches.enter_context(mock.patch.object(owner, name, MethodType(method, owner)))

    def _optimizer_step(self, original: Any, closure: Any = None) -> Any:
        """Whatever hooks and clipping do to a gradient happens here, before it joins the release.

        The optimizer itself sees neither the closure nor the loss.
        """
        if self.run.releasing:
            return original()
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self.run.open is None:
            raise InputError("the optimizer may step once for each batch of certify.loader(...)")
        self.run.step(now=self._automatic)
        return loss

    def _all_gather(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.setting.ranks.size > 1 and self.has_begun and self.run.open is not None:
            self.run.refuse(_GATHERS)
        return original(*args, **kwargs)
