"""The measurements of a step on small models: clipping, folds, noise, memory and Lightning."""

import gc
import itertools
import logging
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from benchmark_cases import Case, stepper
from benchmark_timing import Measurement, Row, Step, clock, medians
from torch.utils.data import TensorDataset

import itgen

# itgen does some work once in 25 or 50 steps, which a median of shorter rounds would leave out.
LONG_ROUNDS = {"burst": 6, "turns": 7}


def optimizer_alone(device: str) -> Iterator[Row]:
    for kind in ("mlp", "cnn"):
        case = Case(kind, 128, n=128, device=device)
        t = medians({k: case.optimizer_alone(k) for k in ("itgen", "torch-sgld")}, device, 20, 50)
        yield f"{kind}: optimizer alone / torch-sgld", t["itgen"] / t["torch-sgld"], "≤", 1.05


def without_extra(step: Step) -> Step:
    def plain() -> None:
        with mock.patch.dict(os.environ, ITGEN_FAST="0"):
            step()

    return plain


def clipping_mlp(size: int, limit: float, device: str) -> Iterator[Row]:
    """Over 128 steps in a row, which hold one spot check, in turns of four."""
    case, label = Case("mlp", size, device=device), f"mlp, batch {size}"
    accountants = case.accountant(), case.accountant()
    fast, slow = stepper(accountants[0]), without_extra(stepper(accountants[1]))
    contenders = {"plain": case.plain_sgd(), "fast": fast, "slow": slow}
    for step in contenders.values():
        step()
    for accountant in accountants:
        accountant.bounds(evaluate=False)  # builds a table that all later steps read
    t = dict.fromkeys(contenders, 0.0)
    for _, (name, step) in itertools.product(range(32), contenders.items()):
        start = clock(device)
        for _ in range(4):
            step()
        t[name] += clock(device) - start
    yield f"{label}: clipped step / plain SGD", t["fast"] / t["plain"], "≤", limit
    yield f"{label}: the same without `itgen[fast]`", t["slow"] / t["plain"], "≤", None
    others = {"ghost": case.opacus("ghost"), "noise": case.torch_sgld()}
    ratio, t = t["fast"] / t["plain"], medians({"plain": contenders["plain"]} | others, device, 5)
    yield f"{label}: Opacus ghost / clipped step", t["ghost"] / t["plain"] / ratio, "≥", 1.4
    noise = t["noise"] / t["plain"]
    yield f"{label}: torch-sgld, which only adds noise / plain SGD", noise, "≤", None


def clipping(kind: str, size: int, limit: float | None, device: str) -> Iterator[Row]:
    case, label = Case(kind, size, device=device), f"{kind}, batch {size}"
    contenders = {"plain": case.plain_sgd(), "itgen": stepper(case.accountant())}
    t = medians(contenders | {"ghost": case.opacus("ghost")}, device, 7)
    yield f"{label}: clipped step / plain SGD", t["itgen"] / t["plain"], "≤", limit
    yield (
        f"{label}: Opacus ghost / clipped step",
        t["ghost"] / t["itgen"],
        "≥",
        1.4 if limit else 1,
    )
    if size == 128:
        t = medians(contenders | {"hooks": case.opacus("hooks")}, device, 3)
        yield f"{label}: Opacus hooks / clipped step", t["hooks"] / t["itgen"], "≥", None


def folds(device: str) -> Iterator[Row]:
    for kind in ("mlp", "cnn"):
        case = Case(kind, 2048, device=device)
        contenders = {"plain": case.plain_sgd(), "itgen": stepper(case.accountant(None))}
        t = medians(contenders, device, 3, **(LONG_ROUNDS if kind == "mlp" else {}))
        yield (
            f"{kind}, batch 2,048: unclipped step / plain SGD",
            t["itgen"] / t["plain"],
            "≤",
            1.15,
        )


def peak_tensor_bytes(build: Any, device: str) -> int:
    """Over building a contender and three steps: weights, gradients, buffers and activations."""
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        step = build()
        for _ in range(3):
            step()
    events = profile.profiler.kineto_results.events()
    changes = [
        e for e in events if e.name() == "[memory]" and e.device_type().name.lower() == device
    ]
    sizes = [event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]
    return int(torch.tensor(sizes).cumsum(0).max())


def _full_batch_bytes() -> int:
    torch.set_num_threads(1)
    stepper(Case("cnn", 60_000, n=60_000).accountant())()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def memory(device: str) -> Iterator[Row]:
    for kind in ("mlp", "cnn"):
        for size in (128, 512):
            case = Case(kind, size, device=device)
            ours = peak_tensor_bytes(lambda case=case: stepper(case.accountant()), device)
            ratio = ours / peak_tensor_bytes(case.plain_sgd, device)
            yield f"{kind}, batch {size}: peak tensor memory, clipped / plain SGD", ratio, "≤", 2.5
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        yield (
            "cnn, a full batch of 60,000: whole process, in GB",
            pool.apply(_full_batch_bytes) / 1e9,
            "≤",
            2,
        )


def lightning(device: str) -> Iterator[Row]:
    import pytorch_lightning as pl

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")

    class TakeTurns(pl.Callback):
        """Times stretches of the Trainer's steps, and as many of a plain loop between them."""

        def __init__(self, plain: Step, stretch: int) -> None:
            self.plain, self.stretch, self.marks = plain, stretch, []

        def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
            if trainer.global_step % self.stretch == 0:
                time.sleep(0.05)  # lets the logger's thread finish on the Trainer's account
                paused = clock(device)
                for _ in range(self.stretch):
                    self.plain()
                self.marks.append((paused, clock(device)))

    for kind, stretch in (("mlp", 50), ("cnn", 10)):
        case = Case(kind, 512, device=device)
        turns, steps = TakeTurns(stepper(case.accountant()), stretch), 8 * stretch + 1
        with tempfile.TemporaryDirectory() as folder:
            pl.Trainer(
                accelerator=device,
                devices=1,
                max_epochs=-1,
                default_root_dir=folder,
                callbacks=[turns],
                enable_progress_bar=False,
                enable_checkpointing=False,
                enable_model_summary=False,
            ).fit(itgen.lightning.SGLDModule(case.accountant(), steps=steps, evaluate_every=steps))
        ratios = [(b[0] - a[1]) / (b[1] - b[0]) for a, b in itertools.pairwise(turns.marks)]
        yield (
            f"{kind}, batch 512: Lightning, every step logged / plain loop",
            statistics.median(ratios),
            "≤",
            1.15,
        )


def long_run(device: str) -> Iterator[Row]:
    """On a tiny model, so that any cost that grows with the ledger would show."""

    def after(steps: int) -> Step:
        model = torch.nn.Linear(4, 2, device=device)
        optimizer = itgen.SGLD(model.parameters(), lr=0.1, noise_std=0.01, weight_decay=0.1, seed=0)
        data = TensorDataset(torch.randn(256, 4), torch.randint(2, (256,)))
        accountant = itgen.Accountant(
            model,
            optimizer,
            data,
            loss_fn=F.cross_entropy,
            sampling="poisson",
            batch_size=16,
            clip_norm=1,
        )
        step = stepper(accountant)
        for _ in range(steps):
            step()
        return lambda: (step(), accountant.bounds(evaluate=False))

    t = medians({"early": after(100), "late": after(100_000)}, device, 25)
    yield "a step and its bounds: at step 100,000 / at step 100", t["late"] / t["early"], "≤", 1.05


MEASUREMENTS: dict[str, Measurement] = {
    "optimizer_alone": optimizer_alone,
    "clipping/mlp-128": partial(clipping_mlp, 128, 1.3),
    "clipping/mlp-512": partial(clipping_mlp, 512, 1.15),
    "clipping/cnn-128": partial(clipping, "cnn", 128, 1.5),
    "clipping/cnn-512": partial(clipping, "cnn", 512, 1.2),
    "clipping/transformer-128": partial(clipping, "transformer", 128, None),
    "folds": folds,
    "memory": memory,
    "lightning": lightning,
    "long_run": long_run,
}
