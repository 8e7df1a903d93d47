"""Calling a user's LightningModule outside Lightning's own loop, and swapping its weights."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from itgen.core.calling import call_model, scores, split_batch
from itgen.core.evaluated_loss import zero_one
from itgen.errors import InputError

_ONE_OUTPUT = (
    "behind a batch transfer hook, itgen cannot tell whether a single output is a logit or a "
    "probability; give Certify the rule, as in losses=lambda module, batch: "
    "(module(batch[0]).flatten() > 0.5) != batch[1].flatten()"
)
_BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


def _batch_hook(trainer: Any, name: str) -> Callable[[Any, int], Any] | None:
    for owner in (trainer.datamodule, trainer.lightning_module):
        hook = getattr(owner, name, None)
        if hook is not None and not getattr(hook, "__module__", "").endswith(".core.hooks"):
            return hook
    return None


@contextmanager
def attached(module: Any, trainer: Any) -> Iterator[None]:
    """Inside this block the module has that trainer, or with None has none."""
    former, module.trainer = vars(module)["_trainer"], trainer
    try:
        yield
    finally:
        module.trainer = former


def with_batch_hooks(trainer: Any, losses: Any) -> Any:
    """`losses` on batches as validation sees them, if hooks change batches on their way."""
    hooks = [hook for name in _BATCH_HOOKS if (hook := _batch_hook(trainer, name))]
    if not hooks:
        return losses

    def hooked(model: Any, batch: Any) -> Any:
        stage, trainer.validating = trainer.state.stage, True
        try:
            with attached(trainer.lightning_module, trainer):
                for hook in hooks:
                    batch = hook(batch, 0)
        finally:
            trainer.state.stage = stage
        if losses is not None:
            return losses(model, batch)
        inputs, targets = split_batch(batch)
        outputs = scores(call_model(model, inputs))
        if isinstance(outputs, Tensor) and outputs.numel() == len(outputs):
            raise InputError(_ONE_OUTPUT)
        return zero_one(outputs, targets)

    return hooked


def rehearse(trainer: Any, batch: Any) -> None:
    """Run `training_step` and its backward pass, with no effect on logs, optimizer or scheduler."""
    module = trainer.lightning_module
    optimizer = mock.MagicMock(param_groups=trainer.optimizers[0].param_groups)
    optimizer.step = lambda closure=None: closure and closure()
    stand_ins = {
        "log": mock.Mock(),
        "log_dict": mock.Mock(),
        "lr_schedulers": mock.MagicMock(),
        "optimizers": mock.Mock(return_value=optimizer),
        "manual_backward": Tensor.backward,
    }
    batch = trainer.precision_plugin.convert_input(batch)
    if hook := _batch_hook(trainer, _BATCH_HOOKS[0]):
        batch = hook(batch, 0)
    arguments = [trainer.strategy.batch_to_device(batch, dataloader_idx=0)]
    if len(inspect.signature(module.training_step).parameters) > 1:
        arguments.append(trainer.fit_loop.batch_idx)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(vars(module), stand_ins))
        stack.enter_context(trainer.precision_plugin.train_step_context())
        outputs = module.training_step(*arguments)
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if module.automatic_optimization and loss is not None:
        loss.backward()


@torch.no_grad()
def swap_in(values: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """Give the tensors these values, and return those that they had."""
    former = {tensor: tensor.detach().clone() for tensor in values}
    for tensor, value in values.items():
        if 0 not in tensor.stride():  # An expanded constant cannot be written to.
            tensor.data.copy_(value)
    return former
