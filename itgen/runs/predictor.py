"""A run's certified predictor, with its preprocessing."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from itgen.core.torch_streams import seeded_torch
from itgen.data import Encoder
from itgen.data.encoding.raw_rows import check_encoded
from itgen.data.lazy import LazyRows
from itgen.errors import InputError, check_integer
from itgen.methods import METHODS
from itgen.models import Features
from itgen.runs.fit import Fit
from itgen.runs.folder import RunFolder, check_factory, read_model
from itgen.tasks import Task, load_task

_CHUNK_ROWS = 4096


class Predictor:
    """Predicts the original labels, or numbers, for new rows. Loading runs no code from the run.

    Args:
        run: the folder of a finished run.
        factory: the `model.factory` that the run was trained with, if it had one.
        vote: for PAC-Bayes, predict with the posterior's vote. By default each row gets a fresh
            draw from the posterior, which is the predictor that `certificate` speaks of.
        seed: the seed of those draws. Reusing one for many short calls would make them a fixed
            classifier, which the certificate does not cover.
        backbone: the folder with the run's encoder, if that has moved. Its files must be the same.
        progress: show on standard error how far that encoder has got.

    Attributes:
        classes: the labels, as the training file spells them; empty for a regression.
        encoder: the run's preprocessing.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(300, 2))
        >>> np.savez("points.npz", x=X, y=(X[:, 0] > 0).astype(int))
        >>> config = itgen.runs.load_config({"data.path": "points.npz", "sgld.steps": 3})
        >>> predictor = itgen.runs.Predictor(itgen.runs.run_sgld(config, "run").path)
        >>> predictor.predict([[2.0, 0.0]]), len(predictor.predict_file("points.npz"))
        (['1'], 300)
        >>> predictor.predict_encoded(predictor.encoder.encode([[2.0, 0.0]]))
        array([1])
    """

    def __init__(
        self,
        run: str | os.PathLike[str] | Fit,
        *,
        factory: str | None = None,
        vote: bool = False,
        seed: int | None = None,
        backbone: str | os.PathLike[str] | None = None,
        progress: bool = False,
    ) -> None:
        stored = run.stored if isinstance(run, Fit) else read_model(RunFolder(run))
        method, self._task = METHODS[stored["method"]], self._load_task(stored)
        self.classes: tuple[str, ...] = tuple(stored["classes"])
        self.encoder = Encoder.from_dict(stored["encoder"])
        self._features = Features.from_state(stored["features"])
        if (frozen := self._features.backbone) is not None:
            frozen.progress = progress
            frozen.config = replace(frozen.config, backbone=str(backbone or frozen.config.backbone))
        elif backbone is not None:
            raise InputError("this run has no pretrained encoder; leave --features.backbone out")
        if seed is not None:
            check_integer("seed", seed, at_least=0)
        self._draws = np.random.default_rng(seed)
        if vote and not method.randomized:
            raise InputError("only a PAC-Bayes run has a vote; leave --vote out")
        check_factory(method.stored_factory(stored["model"]), factory)
        shape = self._features.output_shape
        self._predict = method.load(
            stored["model"], self._task, shape, seed=stored["seed"], factory=factory, vote=vote
        )

    def _load_task(self, stored: Mapping[str, Any]) -> Task:
        return load_task(stored)

    def predict(self, rows: Any) -> list[Any]:
        """Predict for rows that are in memory.

        Args:
            rows: an array or a data frame, in the original units.

        Returns:
            The label or number for each row. A label is text, as in `classes`.
        """
        return self._task.original(self.predict_encoded(self.encoder.encode(rows), check=False))

    def predict_file(self, path: str | os.PathLike[str]) -> list[Any]:
        """Predict for every data row of a file.

        A folder's images are taken in the order of their paths, with 2.png before 10.png.

        Args:
            path: a table, a file of arrays, or a folder of images.

        Returns:
            The label or number for each row, in the file's order.
        """
        return self._task.original(
            self.predict_encoded(self.encoder.encode_file(path), check=False)
        )

    @torch.no_grad()
    def predict_encoded(self, inputs: np.ndarray, *, check: bool = True) -> np.ndarray:
        """Predict for rows that are already encoded.

        Args:
            inputs: rows that `encoder` has produced.
            check: refuse rows that look as if they were still in their original units.

        Returns:
            For each row, a position in `classes`, or a regression's number.
        """
        if check:
            check_encoded(self.encoder, inputs)
        if isinstance(inputs, LazyRows) and self._features.backbone is None:
            return np.concatenate([self.predict_encoded(x, check=False) for x in inputs.blocks()])
        features = self._features.transform(inputs)
        with seeded_torch(int(self._draws.integers(2**63)), "predictions"):
            parts = [self._predict(part) for part in features.split(_CHUNK_ROWS) if len(part)]
        return torch.cat(parts).numpy() if parts else np.zeros(0, dtype=np.int64)
