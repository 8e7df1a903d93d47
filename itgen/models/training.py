"""Ordinary training without noise: of a learned start, a learned prior and the held-out model."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.examples import like_of
from itgen.core.groups import Grouping
from itgen.core.guards import evaluation_mode
from itgen.core.samplers import Sampler
from itgen.core.streams import stream, stream_seed
from itgen.core.torch_streams import seeded_globals
from itgen.data import Rows
from itgen.errors import InputError
from itgen.models.config import ModelConfig

_BATCH_SIZE, _EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 128, 20, 300, 3000
_SHORTER, _FEWEST_JUDGING, _CLEAR_GAIN = 8, 20, 0.02
_FACTORY_RATE = 3e-3
# Weight decay alone would shrink each weight by e to this power over the run.
_SHRINKING = 1.0


def train_plainly(
    network: nn.Module,
    config: ModelConfig,
    rows: Rows,
    loss: Callable[..., Tensor],
    *,
    seed: int,
    class_weights: Sequence[float] | None = None,
) -> int:
    """AdamW with one cycle of the learning rate. Returns the number of steps.

    Each group of rows counts the same, and the network's layers stay in the mode that they are in.

    Args:
        config: the section that built `network`.
        rows: in random order.
        loss: called as `loss(outputs, targets, reduction="none")`.
    """
    if config.shift and rows.inputs.ndim != 4:
        raise InputError(
            f"model.shift moves images, but the rows are shaped {rows.inputs.shape[1:]}; set it "
            "to 0, or leave out features.whiten, which flattens them"
        )
    train = functools.partial(_train, network, config, loss, seed, class_weights)
    steps = math.ceil(len(rows) / _BATCH_SIZE) * (config.epochs or _EPOCHS)
    steps = max(10, steps) if config.epochs else min(_MOST_STEPS, max(_FEWEST_STEPS, steps))
    linear = config.kind == "linear" and config.factory is None
    if config.epochs or linear or len(rows) < 10 * _FEWEST_JUDGING:
        return train(rows, steps)

    # On noisy labels a long run overfits. It is made only if doubling a short one clearly helps.
    judging, others = rows.take(slice(len(rows) // 10)), rows.take(slice(len(rows) // 10, None))
    initial, losses = copy.deepcopy(network.state_dict()), {}
    for length in (short := steps // _SHORTER, 2 * short):
        train(others, length)
        losses[length] = _mean_loss(network, judging, loss, class_weights)
        network.load_state_dict(initial)
    if losses[2 * short] < (1 - _CLEAR_GAIN) * losses[short]:
        return train(rows, steps)
    return train(rows, min(losses, key=lambda length: losses[length]))


@torch.no_grad()
def _mean_loss(
    network: nn.Module,
    rows: Rows,
    loss: Callable[..., Tensor],
    class_weights: Sequence[float] | None,
) -> float:
    """It tells two networks apart on far fewer rows than their count of errors would."""
    like, weights, total = like_of(network), _row_weights(rows, class_weights), 0.0
    with evaluation_mode(network):
        for batch in np.array_split(np.arange(len(rows)), math.ceil(len(rows) / _BATCH_SIZE)):
            inputs, targets = _batch(rows, batch, like)
            losses = loss(network(inputs), targets, reduction="none").flatten()
            total += float(losses.cpu().numpy() @ weights[batch])
    return total / len(rows)


def _batch(rows: Rows, batch: np.ndarray, like: Tensor) -> tuple[Tensor, Tensor]:
    targets = torch.from_numpy(rows.targets[batch]).to(like.device)
    inputs = torch.as_tensor(rows.inputs[batch]).to(like)
    return inputs, targets.to(like) if targets.is_floating_point() else targets


def _train(
    network: nn.Module,
    config: ModelConfig,
    loss: Callable[..., Tensor],
    seed: int,
    class_weights: Sequence[float] | None,
    rows: Rows,
    steps: int,
) -> int:
    n, batch_size = len(rows), min(len(rows), _BATCH_SIZE)
    groups = _parameter_groups(network, config, steps)
    like = groups[0]["params"][0]
    optimizer = torch.optim.AdamW(groups, fused=like.device.type in ("cpu", "cuda"))
    peaks = [group["lr"] for group in groups]
    sampler = Sampler("shuffle", n=n, batch_size=batch_size, seed=stream_seed(seed, "plain"))
    weights, moves = _row_weights(rows, class_weights), stream(seed, "plain shifts")
    with seeded_globals(seed, "plain dropout", device=like.device), torch.enable_grad():
        for step in range(1, steps + 1):
            batch = np.sort(sampler.indices(step))
            if len(batch) == 1 < n:  # A pass may end with one row, which batch norm refuses.
                continue
            inputs, targets = _batch(rows, batch, like)
            if config.shift:
                offsets = moves.integers(-config.shift, config.shift + 1, (2, len(batch)))
                inputs = shifted(inputs, torch.from_numpy(offsets).to(like.device))
            losses = loss(network(inputs), targets, reduction="none").flatten()
            (losses @ like.new_tensor(weights[batch]) / batch_size).backward()
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * _one_cycle(step / (steps + 1))
            optimizer.step()
            optimizer.zero_grad()
    return steps


def _one_cycle(progress: float) -> float:
    return min(10 * progress, (1 - progress) / 0.9)


def _parameter_groups(network: nn.Module, config: ModelConfig, steps: int) -> list[dict[str, Any]]:
    """Adam's steps do not follow the scale of the weights, so each layer's rate must."""
    if config.factory is not None:
        layers = [([p for p in network.parameters() if p.requires_grad], _FACTORY_RATE)]
    else:
        *hidden, last = (m for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d))
        layers = [(list(layer.parameters()), 0.1 * config.init_scale) for layer in hidden]
        layers.append((list(last.parameters()), 2 / math.sqrt(last.weight.shape[1])))
    if not layers[0][0]:
        raise InputError("none of the network's parameters requires a gradient")
    return [
        {"params": own, "lr": rate, "weight_decay": 2 * _SHRINKING / (rate * steps)}
        for own, rate in layers
    ]


def _row_weights(rows: Rows, class_weights: Sequence[float] | None) -> np.ndarray:
    grouping = Grouping.of(rows.groups, len(rows))
    weights = np.ones(len(rows)) if grouping is None else grouping.shares()
    if class_weights is not None:
        weights = weights * np.array(class_weights)[rows.targets.clip(0)]
    return weights / weights.mean()


def shifted(images: Tensor, offsets: Tensor) -> Tensor:
    """Each image moved by its (down, right) offsets, repeating the border."""
    height, width = images.shape[2:]
    rows = (torch.arange(height, device=images.device) - offsets[0, :, None]).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) - offsets[1, :, None]).clamp(0, width - 1)
    images = images.gather(2, rows[:, None, :, None].expand_as(images))
    return images.gather(3, columns[:, None, None, :].expand_as(images))
