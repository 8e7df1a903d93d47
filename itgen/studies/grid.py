"""From a sweep's grid to its candidates, all fixed and checked before any of them is trained."""

import functools
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from itgen.config.loading import load_config
from itgen.config.schema import Config
from itgen.errors import InputError
from itgen.methods import STEPPED
from itgen.methods.problem import Prepared, independent
from itgen.models.backbones.revisions import pinned
from itgen.runs.prepare import check_applies, prepare, with_revision


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One point of the grid. `data` is the fingerprint of what it trains on."""

    name: str
    settings: Mapping[str, Any]
    config: Config
    data: str


def describe(settings: Mapping[str, Any]) -> str:
    """The settings as they would be typed."""
    return ", ".join(f"{k}={json.dumps(x, ensure_ascii=False)}" for k, x in settings.items())


def _resolved(config: Config, prepared: Prepared) -> Config:
    shape, n = prepared.features.output_shape, independent(prepared.split.train)
    check_applies(STEPPED[config.sweep.method], prepared)
    return STEPPED[config.sweep.method].resolve(config, prepared.task, shape, n, prepared.reserved)


def with_grid(config: Config) -> Config:
    """`config`, with its encoder pinned, and with a grid if it has none.

    No training or test row shapes that grid.
    """
    if not {"features.backbone", "features.revision"} & set(config.sweep.grid):
        config = replace(config, features=pinned(config.features))
    if config.sweep.grid:
        return config
    method = STEPPED[config.sweep.method]
    grid = method.default_grid(config, lambda: _resolved(config, prepare(config)))
    return load_config(config, {"sweep.grid": grid})


def _check_key(key: str, config: Config) -> None:
    method = config.sweep.method
    if key == "model.factory":
        raise InputError(
            "sweep.grid cannot sweep model.factory, since a resume would then import code on the "
            "folder's word; run each network by itself, with candidates set to their number"
        )
    sections = [name for name in STEPPED[method].sections_for(config) if name != "trainer"]
    if key != "seed" and (key.partition(".")[0] not in sections or "." not in key):
        raise InputError(
            f"sweep.grid cannot sweep {key}; with sweep.method={method} it takes seed and the keys "
            f"of {', '.join(sections)}"
        )


def candidates(config: Config) -> list[Candidate]:
    """Every point of the grid, with `candidates` multiplied by their number.

    Each certificate then fails with chance δ/M at most, over its own rows. A union bound needs no
    more, so it also holds where candidates differ in their seed or n, and thus in their split.
    """
    grid = config.sweep.grid
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    shared = {
        "candidates": config.candidates * len(points),
        "trainer": {"devices": 1, "progress": False},
        "sweep.grid": {},
    }
    read = functools.lru_cache(maxsize=1)(lambda text: prepare(load_config(json.loads(text))))
    found = []
    for number, point in enumerate(points, start=1):
        try:
            own = load_config(config, point, shared)
            for key in point:
                _check_key(key, config)
            inputs = {key: vars(getattr(own, key)) for key in ("data", "task", "features")}
            inputs |= {"trainer": {"progress": config.trainer.progress}}
            prepared = read(json.dumps(inputs | {"seed": own.seed}))
            _resolved(own := with_revision(own, prepared), prepared)
        except InputError as error:
            raise InputError(f"the candidate {describe(point)} is refused: {error}") from None
        if own.features.backbone is not None:
            _ = prepared.problem  # Embedded once, here, and not by every worker.
        name, data = f"{number:03}", prepared.split.fingerprint + (own.features.revision or "")
        found.append(Candidate(name=name, settings=point, config=own, data=data))
    return found
