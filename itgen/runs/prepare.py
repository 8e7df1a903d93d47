"""From a config to what a method learns from: the split, its features, and any earlier run."""

import dataclasses
import os
from typing import Any

from itgen.config.schema import Config
from itgen.data import Split, load_split
from itgen.errors import InputError
from itgen.methods import Method
from itgen.methods.problem import Prepared
from itgen.models import fit_features
from itgen.runs.folder import RunFolder, read_model
from itgen.runs.resuming import PATHS
from itgen.tasks import task_for


def prepare(config: Config, split: Split | None = None) -> Prepared:
    """`split` stands in for the data that the config names."""
    split = split or load_split(config.data, seed=config.seed)
    return Prepared(split, fit_features(config.features, split.reserved.inputs), task_for(split))


def with_absolute_paths(config: Config) -> Config:
    """`config` as it can be resumed from any working folder."""
    paths: dict[str, Any] = {
        key: _absolute(path) for key in PATHS if (path := getattr(config.data, key)) is not None
    }
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **paths))


def with_sizes(config: Config, prepared: Prepared) -> Config:
    """`config` as it is stored: with the sizes of the split, and absolute paths."""
    return with_absolute_paths(dataclasses.replace(config, data=prepared.split.config))


def with_earlier_run(
    method: type[Method], config: Config, prepared: Prepared, *, resumed: bool = False
) -> tuple[Config, Prepared]:
    """Both as they are once the run that the method continues from, if any, has been read."""
    if (run := method.earlier_run(config)) is None:
        return config, prepared
    earlier = RunFolder(_absolute(run))
    stored = read_model(earlier)
    _check_pick(run, earlier.result())
    return method.transfer(config, prepared, str(earlier.path), stored, resumed=resumed)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _check_pick(run: str, result: dict[str, Any]) -> None:
    """A sweep's pick rests on the rows of all its candidates, and its model knows only its own."""
    entries = result["runs"] if result["method"] == "sweep" else []
    keys = {key for entry in entries for key in entry["settings"]}
    if any(key.partition(".")[0] in ("seed", "data") or key.endswith("prior_run") for key in keys):
        picked = os.path.join(run, entries[result["best"]]["folder"])
        raise InputError(
            f"the sweep in {run} picked its model by other rows than that model's own, which may "
            f"be these: set pacbayes.prior_run to {picked}, and multiply candidates by "
            f"{len(entries):,}"
        )
