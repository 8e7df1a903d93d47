"""The models and the contenders of benchmark.py. Each contender is a function that takes a step."""

import warnings
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from benchmark_timing import Step
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import itgen

TOKENS, LENGTH, WIDTH = 1000, 32, 64
LR, NOISE = 0.01, 1e-4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(TOKENS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, 10)

    def forward(self, ids: Tensor) -> Tensor:
        positions = torch.arange(LENGTH, device=ids.device).expand_as(ids).contiguous()
        return self.head(self.blocks(self.tokens(ids) + self.positions(positions)).mean(1))


def network(kind: str) -> nn.Module:
    torch.manual_seed(0)
    if kind == "transformer":
        return Transformer()
    if kind == "mlp":
        hidden = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(512, 10))
    first = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.Flatten(), nn.Linear(1600, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*first, *second, *head)


def _torch_sgld(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    from torch_sgld import SGLD

    return SGLD(parameters, lr=LR, temperature=NOISE**2 / (2 * LR))


class Case:
    """One model, batch size and random training set, for which each method builds a contender."""

    def __init__(self, kind: str, batch_size: int, *, n: int = 16_384, device: str = "cpu") -> None:
        self.kind, self.batch_size, self.device = kind, batch_size, device
        torch.manual_seed(0)
        tokens = kind == "transformer"
        inputs = torch.randint(TOKENS, (n, LENGTH)) if tokens else torch.rand(n, 1, 28, 28)
        self.data = TensorDataset(inputs.to(device), torch.randint(10, (n,), device=device))

    def _network(self) -> nn.Module:
        return network(self.kind).to(self.device)

    def _loop(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, loss_fn: Callable[..., Tensor]
    ) -> Step:
        def step() -> None:
            rows = torch.randint(len(self.data), (self.batch_size,), device=self.device)
            inputs, targets = (tensor.index_select(0, rows) for tensor in self.data.tensors)
            optimizer.zero_grad()
            loss_fn(model(inputs), targets).backward()
            optimizer.step()

        return step

    def plain_sgd(self) -> Step:
        model = self._network()
        return self._loop(model, torch.optim.SGD(model.parameters(), lr=LR), F.cross_entropy)

    def torch_sgld(self) -> Step:
        model = self._network()
        return self._loop(model, _torch_sgld(model.parameters()), F.cross_entropy)

    def opacus(self, mode: str) -> Step:
        from opacus import PrivacyEngine

        model = self._network()
        warnings.filterwarnings("ignore", "Secure RNG|Full backward hook")
        parts = PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=LR),
            criterion=nn.CrossEntropyLoss(),
            data_loader=torch.utils.data.DataLoader(self.data, batch_size=self.batch_size),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )
        return self._loop(parts[0], parts[1], parts[2] if mode == "ghost" else F.cross_entropy)

    def optimizer_alone(self, library: str) -> Step:
        parameters = list(self._network().parameters())
        for parameter in parameters:
            parameter.grad = 1e-3 * torch.randn_like(parameter)
        if library == "itgen":
            return itgen.SGLD(parameters, lr=LR, noise_std=NOISE, seed=0).step
        return _torch_sgld(parameters).step

    def accountant(
        self, clip_norm: float | None = 1.0, folds: int | None = None
    ) -> itgen.Accountant:
        """Poisson batches and the default number of folds, so that every bound is accounted."""
        model = self._network()
        optimizer = itgen.SGLD(model.parameters(), lr=LR, noise_std=NOISE, seed=0)
        return itgen.Accountant(
            model,
            optimizer,
            self.data,
            loss_fn=F.cross_entropy,
            sampling="poisson",
            batch_size=self.batch_size,
            clip_norm=clip_norm,
            folds=folds,
        )


def stepper(accountant: itgen.Accountant) -> Step:
    batches = accountant.batches(steps=10**9)

    def step() -> None:
        accountant.backward(next(batches))
        accountant.optimizer.step()

    return step
