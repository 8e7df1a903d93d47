"""The steps of a certified run, which a plain loop and a Lightning Trainer drive alike.

A step takes one batch from each fold. Each batch is opened by `batches` and closed by `step`, and
after the last the optimizer gets the release as its gradient.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from itgen.core.guards import evaluation_mode
from itgen.errors import InputError
from itgen.sgld.certifier.contributions import Contributions
from itgen.sgld.certifier.guards import averaging, stepping, usage
from itgen.sgld.certifier.guards.autocast import Autocast
from itgen.sgld.certifier.guards.buffers import check_layers
from itgen.sgld.certifier.guards.isolation import Isolation
from itgen.sgld.certifier.guards.loaders import OtherLoaders
from itgen.sgld.certifier.loading import Request
from itgen.sgld.certifier.predictor import Average
from itgen.sgld.certifier.setting import Setting

# The costly checks run at steps 1, 2, 4, …, then this often, and for every report.
_CHECK_EVERY = 32

_NO_BATCH = (
    "certifier.step() needs a batch from certifier.batches(), and takes each once; batches from "
    "elsewhere mix the folds"
)
_NO_STEP = (
    "a batch was drawn but got no certifier.step(); call it after every batch, since it does the "
    "accumulating itself. To leave a batch out, call it without a backward pass"
)
_DIRECT_STEP = (
    "optimizer.step() would move the weights without noise; call certifier.step() in its place, "
    "and use no gradient scaler"
)
_OTHER_PARAMETERS = (
    "the set of trained parameters has changed, but the noise must reach the same weights in every "
    "step; freeze and unfreeze before the first step only"
)
_NO_GRADIENT = (
    "A batch's gradient was {}, and counts as zero. That does no harm to the certificate, but the "
    "model learns nothing from such a batch."
)


class CertifiedRun:
    """The state that changes from batch to batch. It is made just before the first of them.

    Args:
        rehearse: runs the user's training step on a batch, as far as the backward pass. By default
            only the model is run.

    Attributes:
        turn: the batches that this rank has closed in the present step.
        open: the batch that is being trained on.
        releasing: whether the optimizer is stepping on a release.
    """

    def __init__(self, setting: Setting, rehearse: Callable[[Any], None] | None = None) -> None:
        self.setting, self._rehearse = setting, rehearse
        model, optimizer = setting.model, setting.optimizer
        stepping.check_optimizer(optimizer, model)
        check_layers(model)
        trained = [p for group in setting.release.trainable() for p in group]
        self.contributions = Contributions(trained, setting.sizes.folds, setting.ranks)
        self.average = Average(trained, setting.options.average_power)
        self.isolation = Isolation(model, trained)
        self.autocast = Autocast(model)
        self.turn, self.releasing = 0, False
        self.open: Request | None = None
        self._gradient_sums: averaging.Checksums = []
        self._hook: Any = None
        self._other_loaders: OtherLoaders | None = None
        self._was_read: Callable[[], bool] = lambda: True

    @property
    def steps(self) -> int:
        return self.setting.release.steps

    @property
    def is_checking(self) -> bool:
        step = self.steps + 1
        return step & (step - 1) == 0 or step % _CHECK_EVERY == 0

    def batches(self, last_step: int) -> Generator[Any, None, None]:
        """Each batch from here to the end of `last_step`, opened."""
        self.stop()
        self.setting.meet_ranks()
        self._hook = hook = register_optimizer_step_pre_hook(self._on_any_step)
        try:
            while self.steps < last_step:
                for request, batch in self.setting.rows.between(
                    self.steps + 1, self.turn, last_step
                ):
                    if (request.step, request.turn) != (self.steps + 1, self.turn):
                        break  # The step was taken early.
                    self._open(request)
                    if self.is_checking:
                        batch, self._was_read = usage.traced(batch, self.setting.model)
                    self.autocast.watch_once()
                    yield batch
                    if self._hook is not hook:
                        raise InputError("this loop over the batches was replaced by a later one")
                    if self.open is not None:
                        raise InputError(_NO_STEP)
        finally:
            if self._hook is hook:
                self.stop()

    def stop(self) -> None:
        """End the loop over the batches. One that is open will be given again."""
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
        self._leave_other_loaders()
        if self.open is not None:
            self._close()

    def step(self, *, now: bool = False) -> bool:
        """Close the open batch, and step if it was the last; or `now`, with folds missing."""
        if (request := self.open) is None:
            raise InputError(_NO_BATCH)
        setting, checking = self.setting, self.is_checking
        if not self.turn or not self.isolation.modes:
            self.isolation.note_modes()
        if checking:
            has_gradient = any(p.grad is not None for p in self.contributions.parameters)
            if has_gradient and not self._was_read():
                self.refuse(usage.ELSEWHERE)
            setting.warn(self.isolation.learning_buffer())
            if setting.ranks.size > 1:
                self._gradient_sums.append(self.contributions.gradient_checksums())
        if not self.steps:
            self._watch_other_loaders()
        if not request.spare:
            self.contributions.add(request.fold, setting.levels.smoothing)
        self._close()
        self.turn += 1
        if not now and self.turn < setting.sizes.turns(setting.ranks.size):
            return False
        self._release(checking)
        return True

    def fault(self) -> str | None:
        """What has changed since the last step, though only a step may change it."""
        setting = self.setting
        if not setting.settings.are_explained():
            return stepping.REACTIVE
        buffer = None if self.open else self.isolation.changed_buffer()
        return self.isolation.changed_parameter() or buffer or setting.edited_rows(whole=False)

    def audit(self) -> None:
        """Withdraw the bounds if any check, the costly ones too, finds a way around the release."""
        setting = self.setting
        if self.steps and (
            fault := self.fault() or setting.edited_rows(whole=True) or self.carried()
        ):
            setting.release.void(fault)

    def carried(self) -> str | None:
        """The fault, if a plain attribute carries anything into a gradient or a prediction."""
        setting = self.setting
        request = setting.rows.request(self.steps + 1, self.turn)
        indices = setting.view.rows.drawn_rows(max(2, len(request.rows)))

        def predict() -> list[Tensor]:
            with torch.no_grad(), evaluation_mode(setting.model):
                return setting.view.outputs(indices)

        def differentiate() -> list[Tensor]:
            with self._own_gradients(), torch.enable_grad():
                outputs = []
                if self._rehearse is not None:
                    self._rehearse(setting.rows.read(request))
                else:
                    outputs = setting.view.outputs(indices)
                    if terms := [t.float().square().sum() for t in outputs if t.requires_grad]:
                        torch.stack(terms).sum().backward()
                return [*outputs, self.contributions.gradient()]

        fault, warnings = self.isolation.carried(differentiate, predict)
        setting.warn(warnings)
        return fault

    def refuse(self, reason: str) -> NoReturn:
        """The fault may have been there from the start, so no step keeps its certificate."""
        self.setting.release.void(reason)
        raise InputError(reason)

    def _open(self, request: Request) -> None:
        setting = self.setting
        setting.keep_gradients_local()
        if not self.turn and (fault := self.isolation.changed_buffer()):
            self.refuse(fault)
        # Late in the step, attributes hold the most, even if they are cleared now and then.
        is_last = self.turn + 1 == setting.sizes.turns(setting.ranks.size)
        if is_last and self.is_checking and (fault := self.carried()):
            self.refuse(fault)
        self.contributions.clear_gradients()
        self.isolation.enter(setting.release.seed, request.step, request.fold)
        self.open = request

    def _watch_other_loaders(self) -> None:
        """Over the batches of the first step, between which nothing is evaluated."""
        if not self.turn:
            self._other_loaders = OtherLoaders(self.setting.view.sources)
        elif self._other_loaders is not None:
            self.setting.warn(self._other_loaders.warnings())

    def _leave_other_loaders(self) -> None:
        if self._other_loaders is not None:
            self._other_loaders.close()
            self._other_loaders = None

    def _close(self) -> None:
        self.open = None
        self.autocast.stop()
        self.contributions.clear_gradients()
        self.isolation.leave()

    def _release(self, checking: bool) -> None:
        setting, contributions = self.setting, self.contributions
        release, self.turn = setting.release, 0
        self._leave_other_loaders()
        trained = [p for group in release.trainable() for p in group]
        if list(map(id, trained)) != list(map(id, contributions.parameters)):
            raise InputError(_OTHER_PARAMETERS)
        if fault := self.fault():
            self.refuse(fault)
        contributions.pool(setting.levels.smoothing)
        if checking:
            self._check_gradients()
        release.open()
        for parameter in release.parameters():
            parameter.grad = None  # The optimizer would also step a frozen weight that has one.
        contributions.set_gradients(contributions.release(release, setting.levels))
        self.releasing = True
        try:
            setting.optimizer.step()
        finally:
            self.releasing = False
            contributions.clear_gradients()
        release.close()
        setting.settings.accept()  # Some optimizers keep their own counters there.
        self.isolation.weights.accept()
        self.average.update(self.steps)
        self.isolation.buffers.accept(setting.statistics.follow(self.steps, self.isolation.modes))
        self.isolation.buffers.put_back()

    def _check_gradients(self) -> None:
        norms, ranks = self.contributions.norms, self.setting.ranks
        if not norms.isfinite().all():
            self.setting.warn([_NO_GRADIENT.format("not finite")])
        elif not norms.any():
            self.setting.warn([_NO_GRADIENT.format("zero or missing (is there a backward pass?)")])
        own, self._gradient_sums = self._gradient_sums, []
        trained, batch_size = self.contributions.parameters, self.setting.sizes.batch_size
        if ranks.size > 1 and averaging.are_averaged(ranks.gather(own), trained, batch_size):
            self.refuse(averaging.AVERAGED)
        # Later the batches may be fitted so well that only a penalty on the weights is left.
        if not self.steps and usage.are_identical(self.contributions.rows, batch_size):
            self.refuse(usage.IDENTICAL)

    def _on_any_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.releasing:
            return
        if optimizer is self.setting.optimizer:
            raise InputError(_DIRECT_STEP)
        if (self.open or self.turn) and optimizer not in stepping.certified_optimizers:
            self.setting.release.void(stepping.SECOND_OPTIMIZER)
            self.setting.warn([f"There is no certificate: {stepping.SECOND_OPTIMIZER}."])

    @contextlib.contextmanager
    def _own_gradients(self) -> Iterator[None]:
        kept = {p: p.grad for p in self.setting.model.parameters()}
        try:
            for parameter in kept:
                parameter.grad = None
            yield
        finally:
            for parameter, gradient in kept.items():
                parameter.grad = gradient
