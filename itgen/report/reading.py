"""From the folders that a user names to checked runs."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from itgen.config.loading import flatten
from itgen.errors import InputError, check_choice, check_integer, check_number
from itgen.runs import folder
from itgen.runs.folder import RunFolder
from itgen.theory.bound import KIND_MEANINGS, Bound

METHOD_NAMES = {
    "sgld": "SGLD",
    "pacbayes": "PAC-Bayes",
    "held_out": "Held-out",
    "gap": "Gap study",
    "sweep": "Sweep",
}
_TRAINED = ("sgld", "pacbayes", "held_out")
_COMPARED = ("sgld", "pacbayes", "held-out")


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """A finished run.

    Attributes:
        label: the method's name, with the folder's where that is needed to tell runs apart.
        slug: a unique stem for file names, free of users' text.
        settings: the stored config, by dotted key.
    """

    folder: RunFolder
    method: str
    label: str
    slug: str
    result: Mapping[str, Any]
    bounds: Mapping[str, Bound]
    unavailable: Mapping[str, str]
    settings: Mapping[str, Any]

    @property
    def trained(self) -> bool:
        """Whether it is one predictor with its errors, and not a study of many."""
        return self.method in _TRAINED

    @property
    def certificate(self) -> Bound | None:
        return self.bounds.get("certificate")

    @property
    def data(self) -> Mapping[str, Any]:
        return self.result.get("data", {})

    def curves(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The steps and the values of each tag, from the record and from the evaluations."""
        curves = {}
        for columns in (self.folder.evaluations(), self.folder.steps()):
            steps = columns.pop("step", None)
            for tag, values in columns.items():
                if steps is None or values.shape != steps.shape or values.dtype.kind not in "fiu":
                    raise InputError(
                        f"the curves in {self.folder.path} are damaged; restore the run, or write "
                        "them again with --resume"
                    )
                if (known := np.isfinite(values)).any():
                    curves[tag] = steps[known], values[known]
        return curves


def read_runs(paths: Sequence[str | os.PathLike[str]]) -> list[Run]:
    """Each run once, in the order given. A comparison stands for its three runs."""
    if isinstance(paths, str | os.PathLike) or not paths:
        raise InputError("a report needs a list of one or more run folders, such as ['runs/a']")
    found = {part.resolve(): part for path in paths for part in _run_folders(Path(path))}
    runs = [_read(RunFolder(path)) for path in found.values()]
    counts: Counter[str] = Counter()
    named = []
    for run, path in zip(runs, found, strict=True):
        peers = [p for other, p in zip(runs, found, strict=True) if other.method == run.method]
        counts[run.method] += 1
        if len(peers) > 1:
            label = f"{run.label} ({_shortest_name(path, peers)})"
            run = dataclasses.replace(run, label=label, slug=f"{run.slug}-{counts[run.method]}")
        named.append(run)
    return named


def _run_folders(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        problem = "is not a folder" if os.path.exists(path) else "does not exist"
        raise InputError(f"{path} {problem}; give the folder that a run wrote to")
    parts = [path / name for name in _COMPARED]
    if (path / folder.RESULT).exists() or not any(part.is_dir() for part in parts):
        return [path]
    # Leaving a part out would also leave it out of the price of picking the best.
    for part in parts:
        if not (part / folder.RESULT).exists():
            raise InputError(
                f"the comparison in {path} has not finished ({part.name} has no {folder.RESULT}); "
                "continue it with itgen compare --resume, or name its finished runs one by one"
            )
    return parts


def _shortest_name(path: Path, peers: Sequence[Path]) -> str:
    def ending(peer: Path, length: int) -> str:
        """A part of a comparison goes by the comparison's name."""
        return "/".join((peer.parent if peer.name in _COMPARED else peer).parts[-length:])

    for length in range(1, len(path.parts)):
        if len({ending(peer, length) for peer in peers}) == len(peers):
            return ending(path, length)
    return str(path)


def _read(stored: RunFolder) -> Run:
    result = stored.result()
    try:
        method = result["method"]
        check_choice("method", method, METHOD_NAMES)
        bounds = {name: _bound(fields) for name, fields in result.get("bounds", {}).items()}
        unavailable = {name: str(why) for name, why in result.get("unavailable", {}).items()}
        if method in _TRAINED:
            _check_trained(result, bounds)
    except (KeyError, TypeError, AttributeError, InputError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{stored.path / folder.RESULT} is damaged, or is from a newer itgen ({cause}); "
            "restore it, or write it again with --resume"
        ) from None
    return Run(
        folder=stored,
        method=method,
        label=METHOD_NAMES[method],
        slug=method.replace("_", "-"),
        result=result,
        bounds=bounds,
        unavailable=unavailable,
        settings=_settings(stored),
    )


def _bound(fields: Mapping[str, Any]) -> Bound:
    known = {field.name for field in dataclasses.fields(Bound)}
    bound = Bound(**{key: value for key, value in fields.items() if key in known})
    check_choice("a bound's kind", bound.kind, KIND_MEANINGS)
    for key in ("information", "gap", "risk"):
        if getattr(bound, key) is not None:
            check_number(f"a bound's {key}", getattr(bound, key), at_least=0)
    if bound.kind == "certificate":
        check_number("a certificate's risk", bound.risk)
        check_number("a certificate's delta", bound.delta, above=0, below=1)
    if not isinstance(bound.conditions, str):
        raise TypeError("a bound's conditions are not text")
    return bound


def _check_trained(result: Mapping[str, Any], bounds: Mapping[str, Bound]) -> None:
    data = result["data"]
    for key in ("n", "steps", "parameters", "seed", "candidates"):
        check_integer(key, result[key], at_least=0)
    for key in ("train_size", "test_size", "reserved"):
        check_integer(key, data[key], at_least=0)
    check_number("train_error", result["train_error"], at_least=0, at_most=1)
    # A prior from another run may have seen every test row.
    for key in ("test_error", "vote_train_error", "vote_test_error"):
        if result.get(key) is not None:
            check_number(key, result[key], at_least=0, at_most=1)
    check_number("delta", result["delta"], above=0, below=1)
    lists = (data["classes"], data["warnings"], result["notes"])
    texts = [data["name"], data["sha256"], data["summary"], *result["versions"].values()]
    if not all(isinstance(items, list) for items in lists) or not all(
        isinstance(text, str) for items in (texts, *lists) for text in items
    ):
        raise TypeError("its description of the data is not text")
    check_integer("the number of classes", len(data["classes"]), at_least=2)
    if "certificate" in bounds:
        check_choice("the certificate's kind", bounds["certificate"].kind, ["certificate"])
    elif "certificate" not in result["unavailable"]:
        raise KeyError("certificate")


def _settings(stored: RunFolder) -> dict[str, Any]:
    """Only the sections in the file: the defaults of the others took no part in the run."""
    if stored.result()["method"] == "gap" and not (stored.path / folder.CONFIG).exists():
        return {}  # A study of a user's own training function has no config.
    settings = flatten(stored.config())
    text = (stored.path / folder.CONFIG).read_text("utf-8", errors="replace")
    present = set(re.findall(r"^(\w+):", text, re.MULTILINE))
    return {key: value for key, value in settings.items() if key.partition(".")[0] in present}
