"""Every certificate on a page in order, and the probability with which they all hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from itgen.report.reading import Finished, Trained, of_kind
from itgen.report.searches import Search, is_candidate
from itgen.report.text import confidence
from itgen.runs.result import RunResult
from itgen.studies.sweep import SweepResult

_TASK = {"data": ("sha256", "classes"), "groups": ("grouped",), "cap": ("cap",)}
_SPLIT = ("seed", "train_size", "test_size", "reserved")


@dataclass(frozen=True)
class Ranking:
    """The runs of a page that certify a predictor, or tried to.

    Attributes:
        tasks: the runs of each task, tightest first. Risks on different tasks have no order.
        searches: what the page pays for, each with its runs. One without a certificate counts too.
    """

    tasks: Sequence[Sequence[Trained]]
    searches: dict[Search, list[Trained]]

    @property
    def runs(self) -> list[Trained]:
        return [run for task in self.tasks for run in task]

    @property
    def confidence(self) -> Decimal:
        """In percent, by the union bound. So it also holds for a certificate picked afterwards."""
        return confidence(search.delta for search in self.searches)

    @property
    def size(self) -> int:
        """The number of runs that are paid for, whether or not they were named."""
        return sum(search.size for search in self.searches)


def risk_of(run: Trained) -> float | None:
    return None if run.result.certificate is None else run.result.certificate.risk


def distinct_runs(runs: Sequence[Finished]) -> list[Finished]:
    """All but a sweep's best candidate beside that sweep, which has the same result."""
    sweeps = of_kind(runs, SweepResult)
    picks = [
        run
        for run in of_kind(runs, RunResult)
        for sweep in sweeps
        if run.search == sweep.search
        and run.result.model_sha256 == sweep.result.model_sha256
        and is_candidate(run.result, sweep.result.runs[sweep.result.best], sweep.result)
    ]
    return [run for run in runs if run not in picks]


def contenders(runs: Sequence[Finished]) -> list[Trained]:
    """Each trained predictor once, in the order given. A sweep stands for its best candidate."""
    return [run for run in distinct_runs(runs) if isinstance(run.result, RunResult)]


def rank(runs: Sequence[Finished]) -> Ranking:
    tasks: dict[str, list[Trained]] = {}
    searches: dict[Search, list[Trained]] = {}
    for run in contenders(runs):
        assert run.search is not None
        task = _facts(run, [key for keys in _TASK.values() for key in keys])
        tasks.setdefault(task, []).append(run)
        searches.setdefault(run.search, []).append(run)

    def place(run: Trained) -> tuple[bool, float]:
        return risk_of(run) is None, risk_of(run) or 0

    return Ranking([sorted(task, key=place) for task in tasks.values()], searches)


def task_differences(runs: Sequence[Trained]) -> list[str]:
    """What makes their risks speak of different things."""
    found = [name for name, keys in _TASK.items() if _differ(runs, keys)]
    return [name for name in found if name != "groups" or "data" not in found]


def differences(runs: Sequence[Trained]) -> list[str]:
    """What keeps these runs from being a fair comparison of methods; nothing if they are one."""
    found = task_differences(runs)
    splits = not {"data", "groups"} & set(found) and _differ(runs, _SPLIT)
    deltas = {run.search.delta for run in runs if run.search}
    return found + ["splits"] * splits + ["δ"] * (len(deltas) > 1)


def _facts(run: Trained, keys: Sequence[str]) -> str:
    known = vars(run.result) | vars(run.result.data) | vars(run.result.task)
    return repr([known[key] for key in keys])


def _differ(runs: Sequence[Trained], keys: Sequence[str]) -> bool:
    return len({_facts(run, keys) for run in runs}) > 1
