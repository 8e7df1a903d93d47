"""From a config to tensors: the split, and the features that are fitted on its reserved rows."""

import dataclasses
import functools
import os
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from itgen.config.schema import Config
from itgen.data import Rows, Split, load_split
from itgen.models import Features, fit_features

# A label that the reserved rows never showed has target -1: always an error, and no gradient.
cross_entropy = functools.partial(F.cross_entropy, ignore_index=-1)


@dataclass(frozen=True, eq=False)
class Prepared:
    split: Split
    features: Features

    def dataset(self, rows: Rows) -> TensorDataset:
        return TensorDataset(self.features.transform(rows.inputs), torch.from_numpy(rows.targets))

    @functools.cached_property
    def train(self) -> TensorDataset:
        return self.dataset(self.split.train)

    @functools.cached_property
    def test(self) -> TensorDataset:
        return self.dataset(self.split.test)

    def resolved(self, config: Config) -> Config:
        """`config` with the data's sizes filled in, and paths that hold from any folder."""
        data = self.split.config
        paths = {
            key: os.path.abspath(os.path.expanduser(value))
            for key in ("root", "path", "test_path")
            if (value := getattr(data, key)) is not None
        }
        return dataclasses.replace(config, data=dataclasses.replace(data, **paths))


def prepare(config: Config) -> Prepared:
    split = load_split(config.data, seed=config.seed)
    return Prepared(split, fit_features(config.features, split.reserved.inputs))
