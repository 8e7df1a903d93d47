"""Default settings of SGLD, from the sizes of a run and from rows that no bound counts.

The noise that certifies best differs tenfold between data sets. A model has more to learn if there
are more classes and more directions in the inputs, and each nat pays better if the task is easy.
The constants were fitted to linear models on thirty sets; see docs/results.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from itgen.core.samplers import check_batch_size
from itgen.errors import InputError, check_integer, check_number, warn
from itgen.schedules import Polynomial

_MOMENTUM = 0.8
# The noise falls as t to minus this, since late gradients are small and cost less than their bound.
NOISE_DECAY = 0.2
_FEWEST_ROWS, _MOST_ROWS = 10, 1000
_FEWEST_STEPS, _MOST_STEPS, _MOST_SMALL_STEPS = 40, 150, 2000
# The square of the constant input that a built-in network's last bias multiplies.
_BIAS = 1 / 16
# Near its optimum a mean absolute error is flat, so noise costs it little. Fitted on five tables.
_REGRESSION_SHARE = 1 / 8
# A start from half of the rows leaves so little to gain that a sixty-fourth of the nats is best.
_START_POWER = 6


@dataclass(frozen=True, kw_only=True)
class Difficulty:
    """What the defaults know of a task. The values given here are those of a typical table.

    Attributes:
        outputs: the number of classes, or 1 for a regression.
        common_classes: how many equally common classes would mix the labels as well; if not
            known, all count.
        directions: how many directions the inputs vary in, as (Σλ)²/Σλ² over their second moment.
        unexplained: the share of the targets' variance that a ridge regression leaves over, when
            it predicts each row from the others.
        norm: the typical norm of a row, or 1 if it is smaller.
        weight, squared_weight: the means of the rows' class weights, which shorten each gradient.
    """

    outputs: int
    common_classes: float = math.inf
    directions: float = 12.0
    unexplained: float = 0.75
    norm: float = 1.0
    weight: float = 1.0
    squared_weight: float = 1.0

    @property
    def classes(self) -> float:
        """Rare classes add little to learn, so they hardly count. A regression counts as two."""
        return max(2, min(self.outputs, self.common_classes))

    @classmethod
    def measure(cls, inputs: np.ndarray, targets: np.ndarray, *, outputs: int) -> "Difficulty":
        """On rows that no bound counts. Integer targets are classes, and -1 is an unknown one."""
        classifies = targets.dtype.kind != "f"
        usable = np.flatnonzero(targets >= 0) if classifies else np.arange(len(targets))
        # Evenly spaced, since rows that come from Python may be sorted.
        usable = usable[:: max(1, math.ceil(len(usable) / _MOST_ROWS))]
        if (count := len(usable)) < _FEWEST_ROWS:
            return cls(outputs=outputs)
        rows = inputs[usable].reshape(count, -1).astype(np.float64)
        kernel = rows @ rows.T
        own = float(np.diag(kernel).mean())
        between = float((kernel[~np.eye(count, dtype=bool)] ** 2).mean())
        wanted = targets[usable].reshape(count, -1)
        wanted = (wanted == np.unique(wanted) if classifies else wanted).astype(np.float64)
        alike = float(wanted.sum(0) @ (wanted.sum(0) - 1)) if classifies else 0
        return cls(
            outputs=outputs,
            common_classes=count * (count - 1) / alike if alike else math.inf,
            directions=float(np.clip(own**2 / max(between, 1e-300), 1, rows.shape[1])),
            unexplained=_unexplained(kernel / max(1.0, own), wanted),
            norm=math.sqrt(max(1.0, own)),
        )


def _unexplained(kernel: np.ndarray, targets: np.ndarray) -> float:
    if not (variance := ((targets - targets.mean(0)) ** 2).sum()):
        return 1.0
    inverse = np.linalg.inv(kernel + _BIAS + np.eye(len(kernel)))
    left_out_errors = inverse @ targets / np.diag(inverse)[:, None]
    return float(np.clip((left_out_errors**2).sum() / variance, 0.1, 1))


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The defaults of one run. Each follows the settings before it, whoever chose those."""

    difficulty: Difficulty
    n: int
    batch_size: int
    smoothing: float = 0.0
    hidden_layers: bool = False
    clip_norm: float = 1.0
    start_fraction: float = 0.0

    @property
    def left_to_learn(self) -> float:
        """1 from scratch, and far less after a learned start, which noise would only spoil."""
        return (1 - self.start_fraction) ** _START_POWER

    @property
    def _sampling_cost(self) -> float:
        """How many times as far the folds' sums scatter as they would in full batches."""
        memory = (1 - self.smoothing) / (1 + self.smoothing)
        return 1 + (self.n / self.batch_size - 1) * memory

    @property
    def information(self) -> float:
        """The nats that the run may spend, counted as if every gradient had the clipping norm."""
        task = self.difficulty
        useful = 4 * ((task.classes - 1) * task.directions) ** 0.75 / task.unexplained**3
        affordable = 70 * self.n**0.3
        share = _REGRESSION_SHARE if task.outputs == 1 else 1.0
        # Under harder clipping more of the gradients do have that norm.
        share *= min(1.0, self.clip_norm) * self.left_to_learn
        return share * min(useful, affordable) / self._sampling_cost**0.7

    @property
    def _distance(self) -> float:
        """The sum of the step sizes, with momentum. Beyond it the noise carries the weights off."""
        left, reach = self.left_to_learn, math.sqrt(self.n * self.information)
        distance = 200 * left + (2.2 - 1.95 * (1 - left)) * reach
        return distance / self.difficulty.norm / min(1, self.clip_norm)

    def _largest_lr(self, momentum: float) -> float:
        """The curvature is about 1/classes, times the variance along the inputs' main direction."""
        task = self.difficulty
        # The units of a hidden layer share a main direction, whatever the inputs.
        directions = min(task.directions, 9) if self.hidden_layers else task.directions
        largest = 0.8 * min(task.classes, 30) * math.sqrt(directions) / task.norm
        # Momentum and smoothing together make the weights swing.
        return largest * (1 - min(momentum, self.smoothing))

    def momentum(self) -> float:
        return 0.0 if self.smoothing else _MOMENTUM

    def steps(self, momentum: float) -> int:
        return self.small_steps(self._distance * (1 - momentum) / self._largest_lr(momentum))

    def small_steps(self, full_steps: float) -> int:
        """The steps on this run's batches that stand for about so many on full ones."""
        steps = min(_MOST_STEPS, max(_FEWEST_STEPS * (1 + self.left_to_learn) / 2, full_steps))
        # The average needs a few passes over the rows, and smoothing a few times its memory.
        steps = max(steps * math.sqrt(self.n / self.batch_size), 10 / (1 - self.smoothing))
        return min(_MOST_SMALL_STEPS, round(steps))

    def lr(self, steps: int, momentum: float) -> float:
        return _rounded(min(self._largest_lr(momentum), self._distance * (1 - momentum) / steps))

    def noise_scale(self, rates: Sequence[float], momentum: float, gradient_norm: float) -> float:
        """σ at step 1, such that steps of these sizes spend `information`, or less if short."""
        # An easy task is cheap only once it is learned. A run that stops far short of that is not.
        length = sum(rates) * self.difficulty.weight / (1 - momentum) / self._distance
        unlearned = replace(self, difficulty=replace(self.difficulty, unexplained=1.0))
        information = max(min(1, 2 * length) * self.information, unlearned.information)
        # Longer steps from a start get more nats, so that their noise does not carry it off.
        information *= min(1 / self.left_to_learn, max(1, length**2))
        spent = sum((rate * t**NOISE_DECAY) ** 2 for t, rate in enumerate(rates, start=1))
        return _rounded(gradient_norm * math.sqrt(spent / (2 * self.n * information)))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What `default_settings` chose. The names are those of `SGLD` and `Accountant`."""

    steps: int
    lr: float
    noise_std: Polynomial
    momentum: float
    average_power: float = 3.0
    clip_norm: float = 1.0


def default_settings(
    inputs: ArrayLike,
    targets: ArrayLike,
    *,
    n: int,
    classes: int | None = None,
    batch_size: int | None = None,
    smoothing: float = 0.0,
) -> Settings:
    """The settings that `itgen train` would choose for a linear model, for a loop of your own.

    They suit centred rows of norm about 1. The rows given here shape the settings, so **they must
    not be among the n training examples**: set a few hundred aside at random, or fifty if you have
    few.

    Args:
        inputs: the rows that were set aside, as the model reads them.
        targets: their classes, as integers from 0; floats stand for a regression.
        n: the number of training examples.
        classes: how many there are; by default one more than the largest of `targets`.
        batch_size: left out for full batches.
        smoothing: that of the `Accountant`.

    Returns:
        A record with `lr`, `noise_std`, `momentum` and `average_power` for `SGLD`, `clip_norm` for
        the `Accountant`, and `steps` for its `batches`.

    Examples:
        >>> rows = np.random.default_rng(0).normal(size=(100, 16)) / 4
        >>> itgen.default_settings(rows, (rows[:, 0] > 0).astype(int), n=2000).steps
        71
    """
    rows, labels = np.asarray(inputs), np.asarray(targets)
    if not (rows.ndim >= 2 and labels.ndim >= 1 and len(rows) == len(labels) >= _FEWEST_ROWS):
        raise InputError(
            f"default_settings needs at least {_FEWEST_ROWS} rows of inputs, and a target for "
            f"each; got shapes {rows.shape} and {labels.shape}"
        )
    if any(x.dtype.kind not in "biuf" or not np.isfinite(x).all() for x in (rows, labels)):
        raise InputError("inputs and targets must be finite numbers; encode them as for the model")
    if labels.dtype.kind == "f" and classes is None:
        outputs = 1
    elif labels.size != len(labels):
        raise InputError(f"targets must hold one class for each row; got shape {labels.shape}")
    else:
        labels = labels.astype(np.int64).ravel()
        outputs = max(2, int(labels.max()) + 1) if classes is None else classes
    if (n := check_integer("n", n, at_least=2)) == len(rows):
        warn(
            f"default_settings got {n:,} rows, as many as n. If they are the training rows, the "
            "settings are tuned on them and the bounds do not hold; give it rows set aside."
        )
    rule = Rule(
        difficulty=Difficulty.measure(rows, labels, outputs=check_integer("classes", outputs)),
        n=n,
        batch_size=n if batch_size is None else check_batch_size("poisson", batch_size, n),
        smoothing=check_number("smoothing", smoothing, at_least=0, below=1),
    )
    momentum = rule.momentum()
    lr = rule.lr(steps := rule.steps(momentum), momentum)
    noise_std = Polynomial(rule.noise_scale([lr] * steps, momentum, rule.clip_norm), NOISE_DECAY)
    return Settings(steps=steps, lr=lr, noise_std=noise_std, momentum=momentum)
