"""One `trainer.fit` under `Certify`: the certified run, fitted into Lightning's loop.

Lightning accumulates over as many batches as a step has. The run takes each batch's gradient away
before the next begins, so nothing is ever summed or averaged outside the release.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from types import MethodType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from itgen.core.checksums import checksum
from itgen.core.guards import evaluation_mode
from itgen.errors import InputError
from itgen.lightning.certify import predicting, trainers
from itgen.lightning.certify.module import attached, batch_hooks, rehearse, swap_in
from itgen.lightning.certify.rebuilding import rebuilding_warnings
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
        optimizer = trainers.only_optimizer(trainer)
        hooks = batch_hooks(trainer)
        self.setting = Setting(trainer.strategy.model, optimizer, loader, steps, options, hooks)
        self.first_settings = self.setting.settings.state_dict()
        self.validation = trainers.Validation(trainer, self.setting)
        self._begun: tuple[CertifiedRun, Results] | None = None
        self._iterate: dict[Tensor, Tensor] | None = None
        self._lent: dict[Tensor, int] = {}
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
        self.take_back()
        with closing(
            self.run.batches(self.run.steps + self.setting.sizes.steps_per_pass)
        ) as batches:
            for batch in batches:
                yield batch
                self.take_back()

    def end_batch(self) -> None:
        if self.run.open is not None:
            self.run.step()

    def agrees_with_trainer(self) -> bool:
        """Whether the module under its trainer is the one that is certified. It warns if not."""
        with self.results.predicting():
            probe = self.setting.view.fixed_probe()
            certified = probe(None)
            with attached(self._trainer.lightning_module, self._trainer):
                same = same_outputs(certified, probe(None))
        self.setting.warn([] if same else [_READS_TRAINER])
        return same

    def check_predict_step(self) -> None:
        """With the predictor's weights. At the start it was tried with outputs near a tie."""
        with self.results.predicting():
            self._compare_predict_step()

    def trained_names(self) -> frozenset[str]:
        """The entries of the module's `state_dict` that the run has changed."""
        statistics = self.setting.statistics
        layers = [statistics.layers[number] for number in statistics.trained]
        measured = (x for layer in layers for x in (layer.running_mean, layer.running_var))
        changed = set(map(id, (*self.run.contributions.parameters, *measured)))
        entries = self._trainer.lightning_module.state_dict(keep_vars=True)
        return frozenset(name for name, value in entries.items() if id(value) in changed)

    def lend_predictor(self) -> None:
        """Hooks that save or score the module between batches get the predictor's weights."""
        self.take_back()
        self.hold_predictor()
        self._lent = {tensor: int(checksum(tensor)) for tensor in self._iterate or ()}

    def take_back(self) -> None:
        """Go on with the iterate. What a hook has written stays, for the guards to find."""
        written, self._lent = self._written(), {}
        self.hold_iterate()
        swap_in(written)

    def _written(self) -> dict[Tensor, Tensor]:
        return {t: t.detach().clone() for t, mark in self._lent.items() if int(checksum(t)) != mark}

    def hold_predictor(self) -> None:
        """Put the predictor's weights into the module, until `hold_iterate`."""
        if self._iterate is None:
            self._iterate = swap_in(self.results.predictor_tensors())

    def hold_iterate(self) -> dict[Tensor, Tensor] | None:
        """Returns the values that stood in its place."""
        if self._iterate is None:
            return None
        held, self._iterate = swap_in(self._iterate), None
        self.run.isolation.buffers.put_back()
        return held

    @contextmanager
    def holding(self, *, predictor: bool) -> Iterator[None]:
        """Afterwards the module is as it was, also if other weights had been loaded into it."""
        if self._written():
            self.take_back()
        held, lent, self._lent = self.hold_iterate(), self._lent, {}
        try:
            if predictor:
                self.hold_predictor()
            yield
        finally:
            self.hold_iterate()
            if held is not None:
                self._iterate, self._lent = swap_in(held), lent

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
        with self._trainer.precision_plugin.forward_context():
            run.autocast.look()
        try:
            with self._alone(), run.isolation.pristine(), evaluation_mode(self.setting.model):
                self.setting.view.probe()
        except (RuntimeError, AttributeError):
            self._needs_trainer = True
            self.setting.warn([_NEEDS_TRAINER])
        with self.results.trying():
            self._compare_predict_step()
            lost = rebuilding_warnings(self._trainer.lightning_module, self.setting.view)
        self.setting.warn(lost)
        return self._begun

    def _compare_predict_step(self) -> None:
        """With `losses` the certified classes are unknown, and the rule is the user's anyway."""
        module, view = self._trainer.lightning_module, self.setting.view
        if self.setting.options.losses is None and predicting.has_own_step(module):
            size = max(8, 2 * self.setting.sizes.batch_size)
            with attached(module, self._trainer):
                self.setting.warn(predicting.step_warnings(module, view, size))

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
