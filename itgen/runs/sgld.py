"""One SGLD run."""

import os

from torch import nn
from torch.utils.data import TensorDataset

from itgen.config.schema import Config
from itgen.errors import InputError
from itgen.lightning.sgld import SGLDModule
from itgen.models import build_network
from itgen.runs.fit import Run, open_run
from itgen.runs.folder import RunFolder
from itgen.runs.prepare import Prepared, cross_entropy
from itgen.runs.result import network_state
from itgen.runs.sgld_settings import resolve_sgld, sgld_plan, sgld_rates
from itgen.sgld.accountant import Accountant
from itgen.sgld.optimizer import SGLD
from itgen.sgld.update import smallest_noise


def network_for(config: Config, prepared: Prepared) -> nn.Module:
    shape, classes = prepared.features.output_shape, len(prepared.split.classes)
    return build_network(config.model, input_shape=shape, classes=classes, seed=config.seed)


def count_parameters(network: nn.Module) -> int:
    return sum(p.numel() for p in network.parameters() if p.requires_grad)


def build_accountant(config: Config, network: nn.Module, train_set: TensorDataset) -> Accountant:
    """For a config that `resolve_sgld` has filled in."""
    sgld, (lr, noise_std) = config.sgld, sgld_rates(config)
    assert sgld.sampling is not None
    optimizer = SGLD(
        network.parameters(),
        lr=lr,
        noise_std=noise_std,
        momentum=sgld.momentum,
        weight_decay=sgld.weight_decay,
        average_power=sgld.average_power,
        seed=config.seed,
    )
    return Accountant(
        network,
        optimizer,
        train_set,
        loss_fn=cross_entropy,
        sampling=sgld.sampling,
        batch_size=sgld.batch_size,
        clip_norm=sgld.clip_norm,
        folds=sgld.folds,
        delta=config.delta,
        candidates=config.candidates,
    )


def _check_noise(config: Config, network: nn.Module, n: int) -> None:
    """Refuse now a schedule that the optimizer would refuse at the end of a long run."""
    weights = list(network.parameters())
    least = smallest_noise([*(p.detach() for p in weights), weights[0].new_ones(1)])
    for step, noise_std in enumerate(sgld_plan(config, n=n, parameters=1).noise_std, start=1):
        if 0 < noise_std < least:
            raise InputError(
                f"sgld.noise_std falls to {noise_std:.3g} at step {step:,}, which rounding would "
                f"lose; give it a floor well above {least:.3g}, or set trainer.precision=64"
            )


def fit_sgld(run: Run) -> None:
    prepared = run.prepared
    network = network_for(run.config, prepared).to(run.dtype)
    n, classes = len(prepared.split.train), len(prepared.split.classes)
    parameters = count_parameters(network)
    config = resolve_sgld(run.config, n=n, classes=classes, parameters=parameters)
    _check_noise(config, network, n)
    accountant = build_accountant(config, network, prepared.train)
    accountant._engine()  # Refuses a model that cannot be accounted, before anything is written.
    assert config.sgld.steps is not None
    module = SGLDModule(
        accountant,
        steps=config.sgld.steps,
        test_set=prepared.test,
        evaluate_every=config.sgld.evaluate_every,
    )
    run.fit(config, module)
    run.finish(
        module,
        model=network_state(config, accountant.predictor()),
        fields={"parameters": parameters, "gradient_path": accountant.gradient_path},
    )


def run_sgld(config: Config, out: str | os.PathLike[str], *, resume: bool = False) -> RunFolder:
    """Train with SGLD, and store the bounds, the certificate and the predictor in `out`.

    `out` must be new or empty, unless `resume` continues the run that it holds.
    """
    with open_run("sgld", config, out, resume=resume) as run:
        fit_sgld(run)
    return RunFolder(out)
