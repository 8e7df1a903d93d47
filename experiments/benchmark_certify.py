"""The measurements of a certificate: an epoch under `Certify`, and one evaluation of the bound.

The modules are those of the examples, with random weights, on random rows of their data's shapes.
"""

import importlib
import logging
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from benchmark_timing import Measurement, Row, clock, medians
from torch.utils.data import DataLoader, TensorDataset

import itgen


def example(name: str) -> Any:
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    return importlib.import_module(name)


def batch_norm_cnn() -> tuple[list[Any], DataLoader]:
    rows = TensorDataset(torch.rand(8704, 1, 28, 28), torch.randint(10, (8704,)))
    return [example("mnist_lightning").CNN() for _ in range(2)], DataLoader(rows, 64, shuffle=True)


def padded(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    tokens = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
    labels = torch.tensor([row["labels"] for row in rows])
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def minilm_with_lora() -> tuple[list[Any], DataLoader]:
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    with tempfile.TemporaryDirectory() as folder:
        transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(folder)
        modules = [example("sst2_lora").Sentiment(folder) for _ in range(2)]
    draws = np.random.default_rng(0)
    lengths = draws.normal(25, 11, 1024).clip(4, 66).astype(int)  # about those of SST-2
    rows = [
        {"input_ids": draws.integers(1, 30_000, length).tolist(), "labels": int(draws.integers(2))}
        for length in lengths
    ]
    return modules, DataLoader(rows, 16, shuffle=True, collate_fn=padded)


def epochs(build: Any, label: str, count: int, device: str) -> Iterator[Row]:
    """Before each certified epoch but the first, the plain module trains for one."""
    import pytorch_lightning as pl

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    torch.manual_seed(0)
    (plain, certified), loader = build()
    starts, trained, ends, plain_starts, plain_ends = ([] for _ in range(5))

    def note(marks: list[float]) -> Any:
        return lambda *_: marks.append(clock(device))

    def fit(module: Any, rows: Any, length: int, *callbacks: Any) -> None:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
            pl.Trainer(
                accelerator=device,
                devices=1,
                max_epochs=length,
                default_root_dir=folder,
                callbacks=list(callbacks),
                logger=False,
                enable_progress_bar=False,
                enable_checkpointing=False,
                enable_model_summary=False,
            ).fit(module, rows)

    def take_turns(trainer: Any, _: Any) -> None:
        if trainer.current_epoch:
            marks = {"on_train_epoch_start": note(plain_starts), "on_train_end": note(plain_ends)}
            fit(plain, loader, 1, pl.callbacks.LambdaCallback(**marks))
        starts.append(clock(device))

    certify = itgen.lightning.Certify(seed=0, independent_start=True)
    before = pl.callbacks.LambdaCallback(
        on_train_epoch_start=take_turns, on_train_epoch_end=note(trained)
    )
    after = pl.callbacks.LambdaCallback(on_train_epoch_end=note(ends))
    fit(certified, certify.loader(loader), count, before, certify, after)
    assert "certificate" in certify.report().bounds
    usual = sum(plain_ends) - sum(plain_starts)
    whole, training = ((sum(marks[1:]) - sum(starts[1:])) / usual for marks in (ends, trained))
    yield (
        f"{label}: an epoch under Certify, with its certificate / without Certify",
        whole,
        "≤",
        1.15,
    )
    yield f"{label}: an epoch that gets no certificate / without Certify", training, "≤", None


def certificate(device: str) -> Iterator[Row]:
    """For 58,000 examples with an error of 1%, and 100 nats."""
    draws, folds = np.random.default_rng(0), 256
    parts = draws.normal(size=(folds, 2000))
    parts -= parts.mean(0)
    parts *= 200**0.5 / np.linalg.norm(parts)
    sizes = np.full(folds, 58_000 // folds)
    evaluate = partial(
        itgen.theory.subset_certificate,
        gram=parts @ parts.T,
        noise=parts @ draws.normal(size=2000),
        losses=draws.binomial(sizes, 0.01),
        sizes=sizes,
        delta=0.025,
    )
    seconds = medians({"itgen": evaluate}, "cpu", 2, 1)["itgen"]
    yield "one certificate at 256 folds, in seconds", seconds, "≤", 1


MEASUREMENTS: dict[str, Measurement] = {
    "certify/cnn": partial(epochs, batch_norm_cnn, "batch-norm CNN", 3),
    "certify/lora": partial(epochs, minilm_with_lora, "MiniLM with LoRA", 2),
    "certificate": certificate,
}
