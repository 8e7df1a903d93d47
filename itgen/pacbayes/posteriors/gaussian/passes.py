"""Running a network under drawn weights: with one draw for each row, or one for a batch.

A row that is certified or predicted always runs as a batch of one, under `vmap` where that works.
So its output is a function of its own draw and of itself, whatever the network does with a batch.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.calling import (
    call_model,
    can_vectorize,
    eagerly,
    map_tensors,
    scores,
    tensors_in,
    with_tensors,
)
from itgen.core.checksums import checksum
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError
from itgen.models.copying import independent_copy, same_outputs
from itgen.pacbayes.records import Inputs, Records, batch_of, singles_of

# Standard normal numbers of a shape.
Normal = Callable[..., Tensor]

_PROBED_ROWS = 4
_CHUNK_VALUES, _MOST_ROWS, _LOOPED_ROWS = 1 << 21, 8192, 64
# Rough nanoseconds on one core. They only size the number of draws, so they never vary.
_FOR_A_NORMAL, _FOR_A_VALUE, _FOR_A_PRODUCT, _FOR_A_CALL, _FOR_A_RECORD = 12, 3, 0.1, 6e4, 2e4


@dataclass(frozen=True)
class Gaussian:
    """One tensor of weights, drawn as `mean + unit * ratio * ε`."""

    mean: Tensor
    ratio: Tensor
    unit: Tensor

    def at(self, noise: Tensor) -> Tensor:
        return torch.addcmul(self.mean, self.unit * self.ratio, noise)

    def fixed(self) -> Tensor:
        """Like a draw, but the same on every machine."""
        places = torch.arange(self.mean.numel(), dtype=torch.float64)
        return self.at(places.mul(2.4).cos().view(self.mean.shape).to(self.mean)).detach()


Weights = Mapping[str, Gaussian]


def normals(generator: np.random.Generator, like: Tensor) -> Normal:
    return lambda *shape: torch.from_numpy(generator.standard_normal(shape, np.float32)).to(like)


def logits_of(outputs: Any, rows: int, classes: int) -> Tensor:
    """Shaped (rows, classes). Of two classes, a single output is the logit of the second."""
    found = scores(outputs)
    if isinstance(found, Tensor) and found.is_floating_point():
        if found.numel() == rows * classes and found.shape[-1:] == (classes,):
            return found.reshape(rows, classes)
        if found.numel() == rows and classes == 2:
            return nn.functional.pad(found.reshape(rows, 1), (1, 0))
    shape = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
    raise InputError(
        f"the network must give {classes} scores for each row, one for each class; for {rows:,} "
        f"rows it gave {shape}"
    )


def copy_of(network: nn.Module) -> nn.Module:
    try:
        return independent_copy(network)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"itgen works on copies of the network, and copy.deepcopy fails on it: {error}"
        ) from None


def _is_plain(module: nn.Module, kind: type) -> bool:
    own = vars(module)
    altered = own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own
    return type(module) is kind and not altered


def _in_sequence(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.Sequential) and _is_plain(module, nn.Sequential):
        return [part for child in module for part in _in_sequence(child)]
    return [module]


class _Stage:
    """A part of the network that runs once, and shares no drawn weights with another part."""

    def __init__(self, module: nn.Module, names: Mapping[int, str]) -> None:
        self.module = module
        self.names = {own: names[id(p)] for own, p in module.named_parameters() if id(p) in names}
        drawn = len(self.names) == len(list(module.parameters()))
        self._places = [
            (table, key, names[id(parameter)], parameter)
            for table in (vars(part)["_parameters"] for part in module.modules())
            for key, parameter in table.items()
            if id(parameter) in names
        ]
        self._linear = _is_plain(module, nn.Linear) and drawn

    def reads_one_vector(self, inputs: Any, rows: int) -> bool:
        """Only then are a row's outputs independent Gaussians, which replace the weights' draw."""
        if not (self._linear and isinstance(inputs, Tensor)):
            return False
        return inputs.numel() == rows * self.module.in_features  # type: ignore[operator]

    def drawn_outputs(self, inputs: Tensor, weights: Weights, normal: Normal) -> Tensor:
        weight = weights[self.names["weight"]]
        bias = weights[self.names["bias"]] if "bias" in self.names else None
        rows = inputs.reshape(-1, inputs.shape[-1])
        # The squares of tiny inputs would round to 0, and leave the outputs without their noise.
        size = rows.detach().abs().amax(1, keepdim=True).clamp(min=0 if bias is None else 1)
        variance = (rows / size.where(size > 0, 1)).square() @ weight.ratio.square().T
        if bias is not None:
            variance = variance + (bias.unit / weight.unit * bias.ratio / size).square()
        deviation = variance.clamp(min=torch.finfo(rows.dtype).tiny).sqrt() * (size * weight.unit)
        mean = nn.functional.linear(rows, weight.mean, None if bias is None else bias.mean)
        return mean.addcmul(deviation, normal(*mean.shape)).view(*inputs.shape[:-1], -1)

    def draw(self, weights: Weights, normal: Normal, *rows: int) -> dict[str, Tensor]:
        mine = {name: weights[name] for name in self.names.values()}
        return {name: x.at(normal(*rows, *x.mean.shape)) for name, x in mine.items()}

    def call(self, drawn: dict[str, Tensor], inputs: Any) -> Any:
        # torch's functional_call leaves the drawn weights in a module that is listed twice.
        try:
            for table, key, name, _ in self._places:
                table[key] = drawn[name]
            return call_model(self.module, inputs)
        finally:
            for table, key, _, parameter in self._places:
                table[key] = parameter

    def vectorized(self, drawn: dict[str, Tensor], inputs: Any, *, last: bool) -> Any:
        def one(own: dict[str, Tensor], tensors: list[Tensor]) -> Any:
            outputs = self.call(own, with_tensors(inputs, tensors))
            return scores(outputs) if last else outputs

        return torch.vmap(one, randomness="different")(drawn, tensors_in(inputs))


def _stages(network: nn.Module, names: Mapping[int, str]) -> list[_Stage]:
    stages = [_Stage(module, names) for module in _in_sequence(network)]
    if sorted(name for stage in stages for name in stage.names.values()) != sorted(names.values()):
        return [_Stage(network, names)]  # Tied weights need the same draw in all their places.
    merged = []
    for random, group in itertools.groupby(stages, lambda stage: bool(stage.names)):
        run = list(group)
        merged += run if random else [_Stage(nn.Sequential(*(x.module for x in run)), names)]
    return merged


class Passes:
    """A copy of the network in evaluation mode, so that nothing it notes outlasts its use.

    Args:
        trial: rows on which the copy must give the same outputs for as long as it is used.
    """

    def __init__(self, network: nn.Module, weights: Weights, classes: int, trial: Inputs) -> None:
        self._network, self._classes = copy_of(network).eval(), classes
        names = {id(p): name for name, p in self._network.named_parameters() if name in weights}
        self._whole, self._stages = _Stage(self._network, names), _stages(self._network, names)
        self._trial = trial[:_PROBED_ROWS]
        self._like = next(iter(weights.values())).mean.detach()
        self._fixed = {name: x.fixed() for name, x in weights.items()}
        self._can_vectorize: bool | None = None
        self._sums, self._outputs = self._checksums(), self._probe()

    @contextmanager
    def _running(self) -> Iterator[None]:
        with eagerly(), torch.autocast(self._like.device.type, enabled=False):
            yield

    def together(
        self, inputs: Any, rows: int, weights: Weights, shared: Normal, own: Normal
    ) -> Tensor:
        """The logits of a batch whose rows may share weights: for training, or for a single row."""
        with self._running():
            for stage in self._stages:
                if stage.reads_one_vector(inputs, rows):
                    inputs = stage.drawn_outputs(inputs, weights, own)
                else:
                    inputs = stage.call(stage.draw(weights, shared), inputs)
        return logits_of(inputs, rows, self._classes)

    @torch.no_grad()
    def apart(self, inputs: Inputs, weights: Weights, generator: np.random.Generator) -> Tensor:
        """The class of each row, by a network that is drawn for that row alone."""
        normal = normals(generator, self._like)
        with seeded_globals(int(generator.integers(1 << 62)), device=self._like.device):
            if self._vectorizes(weights):
                logits = self._vectorized(inputs, weights, normal)
            else:
                singles = singles_of(inputs, self._like)
                logits = torch.cat([self.together(x, 1, weights, normal, normal) for x in singles])
        return logits.nan_to_num(nan=-torch.inf).argmax(1)

    def _vectorized(self, inputs: Inputs, weights: Weights, normal: Normal) -> Tensor:
        rows = len(inputs)
        values = map_tensors(lambda tensor: tensor[:, None], batch_of(inputs, self._like))
        with self._running(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            for stage in self._stages:
                if stage.reads_one_vector(values, rows):
                    values = stage.drawn_outputs(values, weights, normal)
                else:
                    drawn = stage.draw(weights, normal, rows)
                    values = stage.vectorized(drawn, values, last=stage is self._stages[-1])
        return logits_of(values, rows, self._classes)

    def _vectorizes(self, weights: Weights) -> bool:
        if self._can_vectorize is None:
            self._can_vectorize = self._try_vectorized(weights)
        return self._can_vectorize

    @torch.no_grad()
    def _try_vectorized(self, weights: Weights) -> bool:
        trial = self._trial[np.zeros(3, np.int64)]
        if isinstance(trial, Records) and trial.collated:
            return False
        try:
            with seeded_globals(0, "trial", device=self._like.device):
                self._vectorized(trial, weights, lambda *shape: self._like.new_zeros(shape))
        except Exception:  # vmap refuses in many ways. The loop shows a fault of the network's own.
            return False
        return can_vectorize(batch_of(trial, self._like), len(trial))

    @torch.no_grad()
    def cost(self, weights: Weights) -> tuple[float, int]:
        """The time of one draw, from sizes; and how many rows to run at once."""
        drawn, values, products = [], [], []

        def normal(*shape: int) -> Tensor:
            drawn.append((noise := self._like.new_zeros(shape)).numel())
            return noise

        def note(module: nn.Module, inputs: Any, outputs: Any) -> None:
            weight = getattr(module, "weight", None)
            fan_in = weight[0].numel() if isinstance(weight, Tensor) and weight.ndim > 1 else 0
            values.append(size := sum(x.numel() for x in tensors_in(outputs)))
            products.append(size * fan_in)

        single = functools.partial(batch_of, self._trial[:1], self._like)
        with seeded_globals(0, "trial", device=self._like.device), ExitStack() as hooks:
            self.together(single(), 1, weights, normal, normal)
            calls = [module for module in self._network.modules() if not [*module.children()]]
            for module in calls:
                hooks.enter_context(module.register_forward_hook(note))
            call_model(self._network, single())
        size = sum(values) + sum(x.numel() for x in tensors_in(single()))
        time = _FOR_A_NORMAL * sum(drawn) + _FOR_A_VALUE * size + _FOR_A_PRODUCT * sum(products)
        time += _FOR_A_RECORD * isinstance(self._trial, Records)
        if not self._vectorizes(weights):
            return time + _FOR_A_CALL * (2 + len(calls)), _LOOPED_ROWS
        return time, min(_MOST_ROWS, max(1, _CHUNK_VALUES // (sum(drawn) + size)))

    def check_unchanged(self) -> None:
        sums = self._checksums()
        if changed := [
            name for name in sums | self._sums if sums.get(name) != self._sums.get(name)
        ]:
            raise InputError(
                f"the network's buffer or parameter {changed[0]!r} changes in a forward pass, even "
                "in evaluation mode, so it would learn from the rows unaccounted; keep it fixed"
            )
        if not same_outputs([self._outputs], [self._probe()]):
            raise InputError(
                "with the same weights the network now gives other outputs than before: it "
                "remembers something of the rows that it has seen, outside its weights; remove "
                "that state"
            )

    def _checksums(self) -> dict[str, int]:
        tensors = (*self._network.named_parameters(), *self._network.named_buffers())
        return {name: int(checksum(tensor)) for name, tensor in tensors}

    @torch.no_grad()
    def _probe(self) -> Tensor:
        with self._running(), seeded_globals(0, "probe", device=self._like.device):
            outputs = self._whole.call(self._fixed, batch_of(self._trial, self._like))
        return logits_of(outputs, len(self._trial), self._classes).clone()
