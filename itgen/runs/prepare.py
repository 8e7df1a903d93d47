"""From a config to what a method learns from: the split, its features, and any earlier run."""

import dataclasses
import os
import sys
from typing import Any

from itgen.config.schema import Config
from itgen.data import Split, load_split
from itgen.errors import InputError, warn
from itgen.methods import Method
from itgen.methods.problem import Prepared
from itgen.models import fit_features
from itgen.models.backbones.backbone import Backbone, image_side
from itgen.models.backbones.revisions import pinned, shown
from itgen.runs.folder import RunFolder, read_model
from itgen.runs.launch import is_first_rank
from itgen.runs.resuming import PATHS
from itgen.tasks import task_for


def prepare(config: Config, split: Split | None = None) -> Prepared:
    """`split` stands in for the data that the config names."""
    stages = pinned(config.features)
    if split is None:
        image_files = os.path.isdir(os.path.expanduser(config.data.path or ""))
        side = image_side(stages) if image_files and config.data.text is None else None
        split = load_split(config.data, seed=config.seed, kind=config.task.kind, image_size=side)
    task = task_for(split, config.task)
    progress = bool(stages.backbone and config.trainer.progress and is_first_rank(config.trainer))
    features = fit_features(stages, split.reserved.inputs, progress=progress)
    if features.backbone is not None:
        split = _with_backbone(split, features.backbone)
    return Prepared(split, features, task)


def _with_backbone(split: Split, backbone: Backbone) -> Split:
    """`split`, with the encoder in its summary and any sign that it was trained on this task."""
    embedder, name = backbone.embedder(), shown(backbone.config)
    read, mark, rest = split.summary.partition("\nWarning: ")
    read += (
        f"\nBackbone: {name} at {backbone.config.revision}, from {embedder.reading} to "
        f"{len(backbone.probe):,} numbers"
    )
    summary, warnings = read + mark + rest, split.warnings
    if embedder.head_classes == (len(split.classes) or 1):
        warning = (
            f"The encoder {name} was fine-tuned for a task with as many outputs as this one. If "
            "that was on any of these rows, THE BOUNDS DO NOT HOLD: use the model that it started "
            "from."
        )
        summary, warnings = f"{summary}\nWarning: {warning}", (*warnings, warning)
    return dataclasses.replace(split, summary=summary, warnings=warnings)


def check_applies(method: type[Method], prepared: Prepared) -> None:
    if refusal := method.refusal(prepared.facts):
        raise InputError(f"{refusal}: use SGLD (itgen train), or change the task section")


def with_absolute_paths(config: Config) -> Config:
    """`config` as it can be resumed from any working folder."""
    paths: dict[str, Any] = {
        key: _absolute(path) for key in PATHS if (path := getattr(config.data, key)) is not None
    }
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **paths))


def with_sizes(config: Config, prepared: Prepared) -> Config:
    """`config` as it is stored: with the sizes of the split, and absolute paths."""
    config = with_revision(config, prepared)
    return with_absolute_paths(dataclasses.replace(config, data=prepared.split.config))


def with_revision(config: Config, prepared: Prepared) -> Config:
    """`config`, pinned to the encoder that `prepared` has."""
    own = {key: getattr(prepared.features.config, key) for key in ("backbone", "revision")}
    return dataclasses.replace(config, features=dataclasses.replace(config.features, **own))


def ready_for(
    method: type[Method], config: Config, prepared: Prepared, *, resumed: bool = False
) -> tuple[Config, Prepared]:
    """Read the run that the method continues from, if any, and warn of what the data showed."""
    check_applies(method, prepared)
    config = with_revision(config, prepared)
    if (run := method.earlier_run(config)) is not None:
        stored = read_model(earlier := RunFolder(path := _absolute(run)))
        _check_pick(run, earlier.result())
        config, prepared = method.transfer(config, prepared, path, stored, resumed=resumed)
    for warning in prepared.split.warnings:
        warn(warning)
    return config, prepared


def print_summary(summary: str) -> None:
    """What was read. Its warnings are given by themselves, beside the verdict."""
    print(summary.partition("\nWarning: ")[0], file=sys.stderr)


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
