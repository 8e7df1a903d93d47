"""A run's certified predictor, with its preprocessing."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from itgen.core.torch_streams import seeded_torch
from itgen.data import Encoder
from itgen.errors import InputError, check_integer
from itgen.models import Features, ModelConfig, build_network
from itgen.runs.folder import RunFolder, check_factory, read_model

_CHUNK_ROWS = 4096


class Predictor:
    """Predicts the original labels for new rows. Loading executes no code from the run.

    Args:
        run: the folder of a finished run.
        factory: the `model.factory` that the run was trained with, if it had one.
        vote: for PAC-Bayes, predict with the posterior's vote. By default each row gets a fresh
            draw from the posterior, which is the predictor that `certificate` speaks of.
        seed: of those draws. Reusing one for many short calls would make them a fixed classifier,
            which the certificate does not cover.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        factory: str | None = None,
        vote: bool = False,
        seed: int | None = None,
    ) -> None:
        stored = read_model(RunFolder(run))
        self.classes: tuple[str, ...] = tuple(stored["classes"])
        self.encoder = Encoder.from_dict(stored["encoder"])
        self._features = Features.from_state(stored["features"])
        self._seed: int = stored["seed"]
        if seed is not None:
            check_integer("seed", seed, at_least=0)
        self._draws = np.random.default_rng(seed)
        if stored["method"] == "pacbayes":
            from itgen.runs.pacbayes import load_pacbayes_model

            # From a batch of features to class indices; draws come from torch's global generator.
            self._classify = load_pacbayes_model(stored["model"], vote=vote)
        elif vote:
            raise InputError("only a PAC-Bayes run has a vote; leave --vote out")
        else:
            self._classify = self._load_network(stored["model"], factory)

    def _load_network(
        self, stored: dict[str, Any], factory: str | None
    ) -> Callable[[Tensor], Tensor]:
        check_factory(stored["config"]["factory"], factory)
        config = ModelConfig(**stored["config"] | {"factory": factory})
        shape = self._features.output_shape
        network = build_network(
            config, input_shape=shape, classes=len(self.classes), seed=self._seed
        )
        try:
            network.load_state_dict(stored["weights"], assign=True)
        except RuntimeError:
            raise InputError(
                "the stored weights do not fit the network that model.factory builds"
            ) from None
        dtype = next(network.eval().parameters()).dtype
        return lambda inputs: network(inputs.to(dtype)).argmax(1)

    def predict_file(self, path: str | os.PathLike[str]) -> list[str]:
        """The label for each data row of a table or an npz file, in the file's order."""
        return [self.classes[k] for k in self.predict_encoded(self.encoder.encode_file(path))]

    @torch.no_grad()
    def predict_encoded(self, inputs: np.ndarray) -> np.ndarray:
        """Positions in `classes`, for rows that `encoder` has produced."""
        features = self._features.transform(inputs)
        with seeded_torch(int(self._draws.integers(2**63)), "predictions"):
            parts = [self._classify(part) for part in features.split(_CHUNK_ROWS) if len(part)]
        return torch.cat(parts).numpy() if parts else np.zeros(0, dtype=np.int64)
