"""What a finished run leaves in its folder."""

import dataclasses
import importlib.metadata
import math
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import itgen
from itgen.config.schema import Config
from itgen.runs import folder
from itgen.runs.prepare import Prepared
from itgen.theory import Report

_DRAWN_POINTS = 1000


def report_fields(report: Report) -> dict[str, Any]:
    """A report as strict JSON, in which an infinite bound has no place."""
    bounds, unavailable = {}, dict(report.unavailable)
    for name, bound in report.bounds.items():
        fields = bound.to_dict()
        if all(math.isfinite(x) for x in fields.values() if isinstance(x, float)):
            bounds[name] = fields
        else:
            unavailable[name] = "is too large for a floating-point number; add noise"
    return {
        "n": report.n,
        "steps": report.steps,
        "train_error": report.train_error,
        "bounds": bounds,
        "unavailable": unavailable,
        "notes": list(report.notes),
    }


def provenance_fields(config: Config, prepared: Prepared) -> dict[str, Any]:
    split = prepared.split
    libraries = ("torch", "numpy", "scipy", "pytorch-lightning")
    return {
        "seed": config.seed,
        "delta": config.delta,
        "candidates": config.candidates,
        "data": {
            "name": split.name,
            "sha256": split.fingerprint,
            "classes": list(split.classes),
            "train_size": len(split.train),
            "test_size": len(split.test),
            "reserved": len(split.reserved),
            "summary": split.summary,
            "warnings": list(split.warnings),
        },
        "versions": {"itgen": itgen.__version__, "python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in libraries},
    }


def write_result(
    path: Path,
    *,
    method: str,
    config: Config,
    prepared: Prepared,
    report: Report,
    model: Mapping[str, Any],
    fields: Mapping[str, Any],
) -> None:
    """Store the predictor, then `result.json`, which marks the run as finished.

    Args:
        model: plain values and tensors from which the method rebuilds its predictor.
        fields: the method's own entries of the result, such as `parameters` and `test_error`.
    """
    split = prepared.split
    if split.encoder.axes is not None:
        drawn = split.train.take(slice(_DRAWN_POINTS))
        folder.write_arrays(
            path / folder.POINTS, {"inputs": drawn.inputs, "targets": drawn.targets}
        )
    stored = {
        "method": method,
        "seed": config.seed,
        "classes": list(split.classes),
        "encoder": split.encoder.to_dict(),
        "features": prepared.features.to_state(),
        "model": dict(model),
    }
    digest = folder.write_tensors(path / folder.MODEL, stored)
    result = {"method": method, **fields, **report_fields(report)}
    result |= provenance_fields(config, prepared) | {"model_sha256": digest}
    folder.write_json(path / folder.RESULT, result)


def network_state(config: Config, network: Any) -> dict[str, Any]:
    """An ordinary network, as `write_result` takes it."""
    weights = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
    return {"config": dataclasses.asdict(config.model), "weights": weights}
