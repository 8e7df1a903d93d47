"""Calling a user's LightningModule outside Lightning's own loop, and swapping its weights."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from itgen.core.calling import is_users
from itgen.core.guards import evaluation_mode
from itgen.sgld.certifier.evaluation import BatchHooks

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def _batch_hook(trainer: Any, name: str) -> Callable[..., Any] | None:
    for owner in (trainer.datamodule, trainer.lightning_module):
        hook = getattr(owner, name, None)
        if hook is not None and is_users(hook):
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


def batch_hooks(trainer: Any) -> BatchHooks | None:
    """What validation does to a loader's batch, if any of its hooks is the user's own."""
    before, transfer, after = (_batch_hook(trainer, name) for name in _BATCH_HOOKS)
    if not (before or transfer or after):
        return None
    module = trainer.lightning_module

    @torch.no_grad()
    def apply(batch: Any) -> Any:
        stage, trainer.validating = trainer.state.stage, True
        try:
            with attached(module, trainer), evaluation_mode(module):
                batch = trainer.precision_plugin.convert_input(batch)
                batch = before(batch, 0) if before else batch
                batch = (transfer or module.transfer_batch_to_device)(batch, module.device, 0)
                return after(batch, 0) if after else batch
        finally:
            trainer.state.stage = stage

    return BatchHooks(apply, whole=bool(before or after))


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
