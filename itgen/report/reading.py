"""From the folders that a user names to checked runs."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from itgen.config.compare import PARTS
from itgen.config.loading import flatten
from itgen.errors import InputError
from itgen.methods import METHODS
from itgen.report.searches import Search, Searches
from itgen.runs import folder
from itgen.runs.compared import Comparison, read_comparison
from itgen.runs.folder import RunFolder
from itgen.runs.result import Result, RunResult
from itgen.runs.schema import damaged
from itgen.studies.gap_result import GapResult
from itgen.studies.sweep import SweepResult

# By the `method` of a result: its name on the page, and its schema.
_KINDS: dict[str, tuple[str, type[Result]]] = {
    **{name: (method.words.label, RunResult) for name, method in METHODS.items()},
    "gap": ("gap study", GapResult),
    "sweep": ("sweep", SweepResult),
}
R = TypeVar("R", bound=Result, covariant=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class Finished(Generic[R]):
    """A finished run or study.

    Attributes:
        label: the method's name, with the folder's where that is needed to tell runs apart.
        slug: a unique stem for file names, free of users' text.
        settings: the stored config, by dotted key. A sweep has its best candidate's.
        search: the runs whose δ it shares. A study of the gap has no certificate, and so none.
        comparison: the one that it is a part of, if any.
    """

    folder: RunFolder
    label: str
    slug: str
    result: R
    settings: Mapping[str, Any]
    search: Search | None = None
    comparison: Comparison | None = None

    @property
    def steps_per_epoch(self) -> float | None:
        """The steps that read as many examples as the run has, if its batches are known."""
        method = self.result.method
        key = f"{self.settings.get(f'{method}.method', method)}.batch_size"
        if key not in self.settings:
            return None
        return self.result.n / min(self.result.n, self.settings[key] or self.result.n)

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


Trained = Finished[RunResult]


def of_kind(runs: Sequence[Finished], kind: type[R]) -> list[Finished[R]]:
    """Those with this very schema: `RunResult` gives the single predictors, and no sweep."""
    return [run for run in runs if type(run.result) is kind]


def read_runs(paths: Sequence[str | os.PathLike[str]]) -> list[Finished]:
    """Each run once, in the order given. A comparison stands for its runs."""
    if isinstance(paths, str | os.PathLike) or not paths:
        raise InputError("a report needs a list of one or more run folders, such as ['runs/a']")
    given = {part.resolve(): part for path in paths for part in _run_folders(Path(path))}
    found = _without_copies({where: _read(RunFolder(path)) for where, path in given.items()})
    counts: Counter[str] = Counter()
    named = []
    for path, run in found.items():
        label, slug = run.label, run.slug
        namesakes = [where for where, other in found.items() if other.label == label]
        alike = [where for where, other in found.items() if other.slug == slug]
        if len(peers := namesakes if len(namesakes) > 1 else alike) > 1:
            label = f"{label} ({_shortest_name(path, peers)})"
        counts[slug] += 1
        if len(alike) > 1:
            slug = f"{slug}-{counts[slug]}"
        named.append(dataclasses.replace(run, label=label, slug=slug))
    return named


def _without_copies(runs: Mapping[Path, Finished]) -> dict[Path, Finished]:
    """The runs with their searches. Of folders with the very same result, one is kept."""
    searches = Searches([run.result for run in of_kind(list(runs.values()), SweepResult)])
    kept: dict[str, tuple[Path, Finished]] = {}
    for path, run in runs.items():
        if isinstance(run.result, RunResult):
            run = dataclasses.replace(run, search=searches.of(path, run.result))
        if isinstance(run.result, RunResult) and (plan := searches.comparison_of(path)):
            label = _capitalized(plan.parts[path.name])
            run = dataclasses.replace(run, comparison=plan, label=label, slug=path.name)
        _, first = kept.setdefault(content := repr(run.result), (path, run))
        # A copy that was taken out of its sweep or comparison no longer shows what it shares.
        if _known(run) > _known(first):
            kept[content] = path, run
    return dict(kept.values())


def _known(run: Finished) -> tuple[int, bool]:
    return run.search.size if run.search else 0, run.comparison is not None


def _run_folders(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        problem = "is not a folder" if os.path.exists(path) else "does not exist"
        raise InputError(f"{path} {problem}; give the folder that a run wrote to")
    if (comparison := read_comparison(path)) is None:
        return [path]
    parts = [path / name for name in comparison.parts]
    if not comparison.config.compare.parts and (parts[0] / folder.RESULT).exists():
        # An older comparison does not list its parts, and has every method that applies.
        task = _read(RunFolder(parts[0])).result.task
        parts = [path / method.folder for method in METHODS.values() if not method.refusal(task)]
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
        return "/".join((peer.parent if peer.name in PARTS else peer).parts[-length:])

    for length in range(1, len(path.parts)):
        if len({ending(peer, length) for peer in peers}) == len(peers):
            return ending(path, length)
    return str(path)


def _read(stored: RunFolder) -> Finished:
    method = str(stored.result().get("method"))
    if method not in _KINDS:
        raise damaged(stored.path / folder.RESULT, f"it names the unknown method {method!r}")
    (label, kind), slug = _KINDS[method], method.replace("_", "-")
    result, settings = kind.read(stored), _settings(stored, kind)
    if isinstance(result, SweepResult):
        label = f"{result.trained_by.words.label} {label}"
        settings |= _settings_of_the_best(stored, result)
    label = _capitalized(label)
    return Finished(folder=stored, label=label, slug=slug, result=result, settings=settings)


def _capitalized(label: str) -> str:
    return label[0].upper() + label[1:]


def _settings_of_the_best(stored: RunFolder, sweep: SweepResult) -> Mapping[str, Any]:
    """The sweep's own config leaves open what it sweeps, and what each candidate works out."""
    entry = sweep.runs[sweep.best]
    if not ((best := RunFolder(stored.path / entry.folder)).path / folder.CONFIG).is_file():
        return entry.settings
    return {key: x for key, x in _settings(best, RunResult).items() if key != "candidates"}


def _settings(stored: RunFolder, kind: type[Result]) -> dict[str, Any]:
    """Only the sections in the file: the defaults of the others took no part in the run."""
    if kind is GapResult and not (stored.path / folder.CONFIG).exists():
        return {}  # A study of a user's own training function has no config.
    settings = flatten(stored.config())
    text = (stored.path / folder.CONFIG).read_text("utf-8", errors="replace")
    present = set(re.findall(r"^(\w+):", text, re.MULTILINE))
    return {key: value for key, value in settings.items() if key.partition(".")[0] in present}
