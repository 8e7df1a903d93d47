"""Settings and callbacks of a Trainer that would get around the release."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

from itgen.core.examples import Examples
from itgen.errors import InputError
from itgen.lightning.loop import check_replicated
from itgen.sgld.certifier.guards import stepping
from itgen.sgld.certifier.setting import Setting

_AVERAGES = (
    "Certify averages the weights itself, takes batch-norm statistics from reserved rows, and "
    "certifies that average"
)
_CALLBACKS = {
    "StochasticWeightAveraging": "is weight averaging that reads the training rows for batch norm, "
    f"without noise; {_AVERAGES}",
    "WeightAveraging": f"would replace the certified weights by its own average; {_AVERAGES}",
    "LearningRateFinder": "picks the learning rate by the training loss, without noise",
    "ModelPruning": "changes the weights outside the optimizer's step; prune before the fit",
    "BatchSizeFinder": "trains on batches of its own",
    "GradientAccumulationScheduler": "changes the batches of a step, of which each fold needs one",
}
_PLATEAU = (
    "the learning-rate scheduler follows {!r}, which {}, so the training rows would reach the "
    "weights without noise; follow a metric that validation_step logs, or the step count"
)


def check_trainer(trainer: Any) -> None:
    check_replicated(trainer)
    if getattr(trainer.precision_plugin, "scaler", None) is not None:
        raise InputError(f"{stepping.SCALER}; pass precision='bf16-mixed' or '32-true'")
    if trainer.overfit_batches:
        raise InputError("overfit_batches validates on the training rows; leave it out")
    for callback in trainer.callbacks:
        for kind in type(callback).__mro__:
            if fault := _CALLBACKS.get(kind.__name__):
                raise InputError(f"remove {type(callback).__name__}, since it {fault}")


def only_optimizer(trainer: Any) -> Any:
    if len(trainer.optimizers) != 1:
        raise InputError(stepping.SECOND_OPTIMIZER)
    if type(trainer.optimizers[0]).__name__ == "_MockOptimizer":
        raise InputError("Certify needs configure_optimizers to return an optimizer")
    return trainer.optimizers[0]


class _Measured:
    """The objects in `callback_metrics` that hold what the last validation logged.

    While Lightning validates, each look at them makes new tensors, so they are known by name and
    value.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.logged: dict[str, Any] = {}

    def __iter__(self) -> Iterator[Any]:
        metrics = self._trainer.callback_metrics
        for name, value in self.logged.items():
            yield value
            if name in metrics and _equal(metrics[name], value):
                yield metrics[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # A copy of the optimizer must not take the trainer along.


def _equal(first: Any, second: Any) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return False
    return torch.equal(first.cpu().nan_to_num(), second.cpu().nan_to_num())


class Validation:
    """Tells which metrics were measured on rows outside the certified ones."""

    def __init__(self, trainer: Any, setting: Setting) -> None:
        self._trainer, self._setting = trainer, setting
        self._checked: list[Any] = []
        self._is_outside, self._before = True, dict[str, Any]()
        self._measured = _Measured(trainer)
        setting.settings.trust(self._measured)
        if not trainer.enable_validation and (monitors := self._followed()):
            raise InputError(_PLATEAU.format(monitors[0], "no validation measures"))
        self.check_rows()

    def check_rows(self) -> None:
        for loader in _flattened(self._trainer.val_dataloaders):
            dataset = getattr(loader, "dataset", None)
            if any(dataset is known for known in self._checked):
                continue
            self._checked.append(dataset)
            if (examples := _examples(loader)) is None:
                self._is_outside = False
            else:
                self._setting.check_outside(examples)

    def begin(self) -> None:
        self.check_rows()
        self._before = dict(self._trainer.callback_metrics)

    def end(self) -> None:
        metrics = self._trainer.callback_metrics
        new = {name: x for name, x in metrics.items() if x is not self._before.get(name)}
        self._measured.logged = new if self._is_outside else {}

    def reactive_scheduler(self) -> str | None:
        """The fault, if a scheduler is about to follow another metric."""
        for name in self._followed():
            value = self._trainer.callback_metrics.get(name)
            if value is not None and not any(value is known for known in self._measured):
                return _PLATEAU.format(name, "was not measured on a map-style validation set")
        return None

    def _followed(self) -> list[str]:
        configs = self._trainer.lr_scheduler_configs
        return [c.monitor for c in configs if c.reduce_on_plateau and c.monitor]


def _flattened(loaders: Any) -> list[Any]:
    loaders = getattr(loaders, "flattened", loaders)
    parts = list(loaders.values()) if isinstance(loaders, dict) else loaders
    if isinstance(parts, list | tuple):
        return [loader for part in parts for loader in _flattened(part)]
    return [] if loaders is None else [loaders]


def _examples(loader: Any) -> Examples | None:
    """None if its rows cannot be compared with the training rows."""
    if not isinstance(loader, DataLoader):
        return None
    picked = getattr(loader.sampler, "indices", None)
    dataset = loader.dataset if picked is None else Subset(loader.dataset, picked)
    for collate_fn in (None, list):
        try:
            return Examples(dataset, collate_fn=collate_fn)
        except InputError:
            continue
    return None
