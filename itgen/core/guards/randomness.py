"""Finding out how a model uses random numbers, and holding them still for a comparison.

Seeding two passes alike is not enough: batches of different shapes get different dropout masks.
"""

import functools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from itgen.core.calling import tensors_in
from itgen.core.examples import Sample
from itgen.core.streams import stream
from itgen.core.torch_streams import seeded_globals

# A computation on a batch of rows, from collating them on.
Pass = Callable[[Sample], Any]
# Another thread, such as Dask's, may draw while a pass runs. It hardly does so every time.
_TRIES = 3


@dataclass(frozen=True)
class Randomness:
    """How a pass uses random numbers.

    Attributes:
        draws: it uses some.
        shared: one draw may serve several examples of a batch.
        steadies: `steadied` can replace all its draws.
    """

    draws: bool
    shared: bool
    steadies: bool


def generator_states(device: torch.device) -> tuple[bytes, object]:
    """The states of torch's global generators, and those of numpy's and Python's."""
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    _, keys, *position = np.random.get_state()  # noqa: NPY002
    return torch.cat(states).numpy().tobytes(), (bytes(keys), position, random.getstate())  # type: ignore[arg-type]


def always_draws(call: Callable[[], Any], device: torch.device) -> bool:
    """Whether the global generators move each time that `call` is made."""
    for _ in range(_TRIES):
        before = generator_states(device)
        call()
        if generator_states(device) == before:
            return False
    return True


def find_randomness(run: Pass, sample: Sample, device: torch.device) -> Randomness:
    """Draws are the examples' own if their number grows in step with the size of the batch."""
    sizes, foreign, unknown = [], False, set()
    for copies in (2, 3):
        for _ in range(_TRIES):
            with seeded_globals(0, "randomness", device=device), _Steady(0.4).active() as mode:
                before = generator_states(device)[1]
                run(sample.take([0] * copies))
                if generator_states(device)[1] == before:
                    break
        else:
            foreign = True
        sizes.append([size / copies for size in mode.sizes])
        unknown |= mode.unknown
    return Randomness(
        draws=foreign or any(sizes),
        shared=foreign or sizes[0] != sizes[1] or "randperm" in unknown,
        steadies=not (foreign or unknown),
    )


@contextmanager
def steadied(seed: int, device: torch.device) -> Iterator[None]:
    """Seed all global generators, and replace torch's draws by values that ignore the shape."""
    # The first two seeds take both sides of any branch such as `if torch.rand(()) < 0.1`.
    level = (0.987, 0.013)[seed] if seed < 2 else stream(seed, "level").uniform(0.01, 0.99)
    with seeded_globals(seed, "steady", device=device), _Steady(level).active():
        yield


@functools.cache
def _signature(operation: Any) -> tuple[str, list[str], bool]:
    """Its name without variants, its arguments, and whether it can draw."""
    schema = operation._schema
    name = schema.name.partition("::")[2].removesuffix("_like").strip("_")
    seeded = torch.Tag.nondeterministic_seeded in operation.tags
    return name, [argument.name for argument in schema.arguments], seeded


class _Steady(TorchDispatchMode):
    """Turns dropout off, and gives every other draw the value at one `level` of its range."""

    def __init__(self, level: float) -> None:
        super().__init__()
        self._level = level
        self.sizes: list[int] = []
        self.unknown: set[str] = set()

    @contextmanager
    def active(self) -> Iterator["_Steady"]:
        # In inference mode torch would hand over whole layers in the place of their draws.
        grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad), self:
            yield self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, names, seeded = _signature(func)
        fused = [key for key in ("dropout_p", "dropout") if key in names]
        if not (seeded or fused):
            return func(*args, **(kwargs or {}))
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        chances = {"p": 0.5 if "p" in names else given.get("self")}
        active = given.get("train", given.get("training")) is not False
        if fused:
            active = active and bool(given.get(fused[0]))
        replaced = {"generator": None} | dict.fromkeys(fused, 0.0)
        if name.startswith("rrelu"):
            replaced |= {"lower": given.get("upper", 1 / 3)}
        values = [replaced.get(key, value) for key, value in given.items()]
        result = func(
            *values[: len(args)], **dict(list(zip(given, values, strict=True))[len(args) :])
        )
        if active:
            self.sizes.append(tensors_in(result)[0].numel())
            if not (fused or name.startswith("rrelu")):
                self._overwrite(name, chances | given, result)
        return result

    def _overwrite(self, name: str, given: dict[str, Any], result: Any) -> None:
        low, high = (given.get(a, given.get(b)) for a, b in (("from", "low"), ("to", "high")))
        if name == "native_dropout":
            result[0].copy_(given["input"] / max(1 - given["p"], 1e-9))
            result[1].fill_(True)
        elif name == "bernoulli":
            chance = given["p"]
            result.copy_(chance) if isinstance(chance, Tensor) else result.fill_(1)
        elif name in ("rand", "uniform"):
            # The slight slope keeps `rand(n).argsort()` from being the identity.
            slope = torch.linspace(1e-6, 0, result.numel(), device=result.device)
            low, high = low or 0, 1 if high is None else high
            result.copy_(low + (high - low) * (self._level + slope.view(result.shape)))
        elif name in ("randn", "normal"):
            result.fill_(self._level - 0.5).mul_(given.get("std", 1)).add_(given.get("mean", 0))
        elif name in ("randint", "random") and high is not None:
            result.fill_((low or 0) + int(self._level * (high - (low or 0))))
        elif name == "exponential":
            result.fill_(1)
        else:
            self.unknown.add(name)
