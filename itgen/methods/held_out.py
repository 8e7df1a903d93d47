"""The plain baseline: the same network without noise, certified on rows that it never saw."""

from typing import Any

import torch

from itgen.config.schema import Config
from itgen.core.evaluation import mean_loss
from itgen.core.examples import Examples
from itgen.core.ranks import Ranks
from itgen.core.samplers import Sampler
from itgen.core.torch_streams import seeded_torch
from itgen.data import Split
from itgen.errors import InputError
from itgen.methods.method import Words
from itgen.methods.network import NetworkMethod, count_parameters, network_for
from itgen.methods.problem import Problem, as_dataset
from itgen.theory import Bound, Report, held_out_bound

_BATCH_SIZE = 256
_CONDITIONS = (
    "Clopper and Pearson (1934), on {:,} test rows that took no part in training; "
    "it bounds the risk on the source of those rows"
)


class HeldOut(NetworkMethod):
    name, folder = "held_out", "held-out"
    sections = ("data", "features", "model")
    needs_test_rows = True
    words = Words(
        label="held-out",
        subject="the classifier trained without noise",
        evidence="Clopper-Pearson bound from {n:,} held-out examples",
        condition="The held-out bound speaks of the source of the test rows. If those came as a "
        "file of their own, it may not be the source of the training rows.",
        on_errors="The held-out bound starts from the test error, so it has no such split.",
    )

    def __init__(self, config: Config, problem: Problem, *, device: str = "cpu") -> None:
        if problem.test is None:
            raise InputError("the held-out bound needs test rows; set data.test_size")
        self.config, self._task, self._shape = config, problem.task, problem.shape
        self._network = network_for(config, self._task, problem.shape).to(device)
        self._train, self._test = (Examples(as_dataset(x)) for x in (problem.train, problem.test))
        self._steps = min(3000, max(300, 20 * len(self._train) // _BATCH_SIZE))
        self.parameters = count_parameters(self._network)

    def train(self) -> None:
        config, network, n = self.config, self._network, len(self._train)
        linear = config.model.kind == "linear" and config.model.factory is None
        optimizer = torch.optim.Adam(network.parameters(), lr=0.1 if linear else 3e-3)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self._steps)
        sampler = Sampler("shuffle", n=n, batch_size=min(n, _BATCH_SIZE), seed=config.seed)
        like = next(network.parameters())
        with seeded_torch(config.seed, "held-out dropout"):
            for step in range(1, self._steps + 1):
                inputs, targets = self._train.gather(sampler.indices(step), like)
                optimizer.zero_grad()
                self._task.loss(network(inputs), targets, reduction="none").mean().backward()
                optimizer.step()
                decay.step()

    def evaluate(self) -> tuple[Report, dict[str, Any]]:
        config, n = self.config, len(self._test)
        with seeded_torch(config.seed, "held-out evaluation"):
            train_error, test_error = (
                mean_loss(self._network, rows, self._task.evaluated_loss, 4 * _BATCH_SIZE, Ranks())
                for rows in (self._train, self._test)
            )
        risk = held_out_bound(round(test_error * n), n=n, delta=config.delta / config.candidates)
        bound = Bound(
            kind="certificate",
            risk=risk,
            delta=config.delta,
            vacuous=risk >= 1,
            conditions=_CONDITIONS.format(n),
        )
        bounds, rows = {"certificate": bound}, len(self._train)
        report = Report(n=rows, steps=self._steps, train_error=train_error, bounds=bounds)
        return report, {"test_error": test_error}

    def store(self, split: Split) -> dict[str, Any]:
        return self._stored(self._network, self._shape)
