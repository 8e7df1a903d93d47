"""The plain baseline: the same network without noise, certified on rows that it never saw."""

from pathlib import Path

import torch

from itgen.config.loading import config_text
from itgen.config.schema import Config
from itgen.core.evaluated_loss import ZERO_ONE
from itgen.core.evaluation import mean_loss
from itgen.core.examples import Examples
from itgen.core.ranks import Ranks
from itgen.core.samplers import Sampler
from itgen.core.torch_streams import seeded_torch
from itgen.runs import folder
from itgen.runs.prepare import Prepared, cross_entropy
from itgen.runs.result import network_state, write_result
from itgen.runs.sgld import count_parameters, network_for
from itgen.theory import Bound, Report, held_out_bound

_BATCH_SIZE = 256
_CONDITIONS = (
    "Clopper and Pearson (1934), on {:,} test rows that took no part in training; "
    "it bounds the risk on the source of those rows"
)


def fit_held_out(config: Config, prepared: Prepared, path: Path) -> None:
    network = network_for(config, prepared)
    train, test = Examples(prepared.train), Examples(prepared.test)
    n = len(train)
    steps = min(3000, max(300, 20 * n // _BATCH_SIZE))
    linear = config.model.kind == "linear" and config.model.factory is None
    optimizer = torch.optim.Adam(network.parameters(), lr=0.1 if linear else 3e-3)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    sampler = Sampler("shuffle", n=n, batch_size=min(n, _BATCH_SIZE), seed=config.seed)
    with seeded_torch(config.seed, "held-out dropout"):
        for step in range(1, steps + 1):
            inputs, targets = train.gather(sampler.indices(step))
            optimizer.zero_grad()
            cross_entropy(network(inputs), targets, reduction="none").mean().backward()
            optimizer.step()
            decay.step()
        train_error, test_error = (
            mean_loss(network, rows, ZERO_ONE, 4 * _BATCH_SIZE, Ranks()) for rows in (train, test)
        )
    errors, delta = round(test_error * len(test)), config.delta / config.candidates
    risk = held_out_bound(errors, n=len(test), delta=delta)
    bound = Bound(
        kind="certificate",
        risk=risk,
        delta=config.delta,
        vacuous=risk >= 1,
        conditions=_CONDITIONS.format(len(test)),
    )
    text = config_text(prepared.resolved(config), ("data", "features", "model"))
    folder.write_bytes(path / folder.CONFIG, text.encode())
    write_result(
        path,
        method="held_out",
        config=config,
        prepared=prepared,
        report=Report(n=n, steps=steps, train_error=train_error, bounds={"certificate": bound}),
        model=network_state(config, network),
        fields={"test_error": test_error, "parameters": count_parameters(network)},
    )
