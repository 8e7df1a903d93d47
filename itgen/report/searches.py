"""Which certificates share one δ, so that a page pays for them once.

A sweep divides its δ among its candidates, and a comparison among its parts. Whoever names some of
those runs may have picked them by their results, so even one of them costs the whole δ, and all of
them cost no more. Where it cannot be shown that a run belongs to a search, it pays for itself.
"""

import contextlib
import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from itgen.config.compare import PARTS
from itgen.errors import InputError
from itgen.runs import folder
from itgen.runs.compared import Comparison, read_comparison
from itgen.runs.folder import RunFolder
from itgen.runs.result import RunResult
from itgen.studies import store
from itgen.studies.sweep import Entry, SweepResult


@dataclass(frozen=True, kw_only=True)
class Search:
    """`size` runs whose certificates and claims all hold, except with chance `delta`.

    Attributes:
        identity: tells searches apart. Copies of a folder have the same.
    """

    kind: Literal["run", "sweep", "comparison"]
    identity: str
    delta: float
    size: int


class Searches:
    """Finds the search of each run on a page, and reads the folders around them only once.

    Args:
        sweeps: those on the page. A run elsewhere may be a copy of one of their candidates.
    """

    def __init__(self, sweeps: Sequence[SweepResult]) -> None:
        self._sweeps = [(sweep, _whole_sweep(sweep)) for sweep in sweeps]
        self._finished_sweep = functools.cache(_finished_sweep)
        self._comparison = functools.cache(_comparison)

    def of(self, path: Path, result: RunResult) -> Search:
        """The search of the run in the resolved `path`."""
        if isinstance(result, SweepResult):
            return _whole_sweep(result)
        # Equal figures show that it is the same run, but all vacuous certificates are equal.
        if result.certificate is not None and not result.certificate.vacuous:
            for sweep, search in self._sweeps:
                if any(is_candidate(result, entry, sweep) for entry in sweep.runs):
                    return search
        shared = self._sweep_around(path, result) or self._comparison_around(path, result)
        return shared or Search(kind="run", identity=str(path), delta=_own_delta(result), size=1)

    def comparison_of(self, path: Path) -> Comparison | None:
        """The comparison that lists the run in `path` among its parts."""
        plan = self._comparison(path.parent) if path.name in PARTS else None
        return plan if plan is not None and path.name in plan.parts else None

    def _sweep_around(self, path: Path, result: RunResult) -> Search | None:
        home = path.parent.parent
        if path.parent.name != store.RUNS or not (home / store.STUDY).is_file():
            return None
        with contextlib.suppress(InputError):
            if not (home / folder.RESULT).exists():
                return _unfinished_sweep(home, path.name, result)
            sweep, search = self._finished_sweep(home)
            listed = (x for x in sweep.runs if x.folder == f"{store.RUNS}/{path.name}")
            if any(is_candidate(result, entry, sweep) for entry in listed):
                return search
        return None

    def _comparison_around(self, path: Path, result: RunResult) -> Search | None:
        plan = self.comparison_of(path)
        # An older comparison gave each part the whole δ, so each is a search of its own.
        if plan is None or plan.share == plan.delta or _own_delta(result) != plan.share:
            return None
        results = (path.parent / name / folder.RESULT for name in plan.parts)
        identity = _digest(b"".join(file.read_bytes() for file in results if file.is_file()))
        return Search(kind="comparison", identity=identity, delta=plan.delta, size=len(plan.parts))


def is_candidate(result: RunResult, entry: Entry, sweep: SweepResult) -> bool:
    """Whether `result` is the one that the sweep lists in `entry`."""
    figures = ("n", "parameters", "steps", "train_error", "test_error")
    return (
        (result.method, result.delta, result.candidates)
        == (sweep.learner, sweep.delta, sweep.candidates)
        and (result.certificate and result.certificate.risk) == entry.certificate
        and all(getattr(result, key) == getattr(entry, key) for key in figures)
    )


def _comparison(path: Path) -> Comparison | None:
    # The folder may be the user's own, with a config.yaml that is not itgen's.
    with contextlib.suppress(InputError):
        return read_comparison(path) if (path / folder.CONFIG).is_file() else None
    return None


def _own_delta(result: RunResult) -> float:
    """That of the certificate and the claims together."""
    return max(result.delta, (result.certificate and result.certificate.delta) or 0)


def _whole_sweep(sweep: SweepResult) -> Search:
    identity = _digest(repr((sweep.data.sha256, sweep.seed, sweep.runs)).encode())
    return Search(kind="sweep", identity=identity, delta=_own_delta(sweep), size=len(sweep.runs))


def _finished_sweep(home: Path) -> tuple[SweepResult, Search]:
    sweep = SweepResult.read(RunFolder(home))
    return sweep, _whole_sweep(sweep)


def _unfinished_sweep(home: Path, name: str, result: RunResult) -> Search | None:
    """It has no list of its runs yet, but each place in its grid has had its share of δ."""
    config = RunFolder(home).config()
    size = math.prod(map(len, config.sweep.grid.values()))
    placed = name in {f"{number:03}" for number in range(1, size + 1)}
    if placed and (result.delta, result.candidates) == (config.delta, config.candidates * size):
        return Search(kind="sweep", identity=str(home), delta=config.delta, size=size)
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
