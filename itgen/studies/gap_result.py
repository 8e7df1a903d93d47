"""What a study of the gap returns, prints and stores."""

import dataclasses
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from itgen.errors import InputError
from itgen.runs import folder
from itgen.runs.result import Result
from itgen.theory import Bound
from itgen.theory.bound import KIND_MEANINGS, format_bound

CONFIDENCE = 0.95


@dataclass(frozen=True, kw_only=True)
class Interval:
    """An estimate, with its 95% interval over the supersamples.

    Attributes:
        mean: the estimate.
        low: the lower end of the interval.
        high: its upper end.

    Examples:
        >>> gap = itgen.studies.Interval(mean=0.03, low=0.02, high=0.04)
        >>> gap.low <= gap.mean <= gap.high
        True
    """

    mean: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True, eq=False)
class GapStudy:
    """The measured gap of a learner beside its bounds, for the 0-1 loss, at the last step.

    `measure_gap` and `run_gap` return one. Print it for a table with explanations.

    Attributes:
        n: the number of rows that each run trains on.
        steps: the last step.
        supersamples: the number of supersamples, each of n pairs of rows.
        splits: the number of runs on each.
        overlapping: whether supersamples share rows, which makes every interval too narrow.
        train_error: the mean error on the rows that were trained on, over all runs.
        test_error: the mean error on the other members of the pairs.
        measured_gap: the test error less the training error.
        information_floor: n·kl(train_error ‖ test_error), which estimates a lower limit of I(S;W).
        bounds: the learner's own, with their information averaged over the runs, and the CMI
            estimates, whose `information` is the sum over the pairs and no bound on I(S;W).
        intervals: the interval of each bound's gap.
        bias_floors: the gap that each CMI estimate shows with permuted coins; never subtracted.
        unavailable: for each bound that is missing, the reason.
        notes: remarks that help to read the figures.
        warnings: what may overturn the figures: about the data, and from any of the runs.
        curves: all of these along the steps: `step`, and a column for each TensorBoard tag.

    Examples:
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> X = np.random.default_rng(0).normal(size=(300, 2))
        >>> study = itgen.studies.measure_gap(
        ...     lambda x, y, seed: DecisionTreeClassifier().fit(x, y), X, X.sum(1) > 0, splits=4
        ... )
        >>> study.train_error, study.to_dict()["supersamples"]
        (0.0, 5)
    """

    n: int
    steps: int
    supersamples: int
    splits: int
    overlapping: bool
    train_error: float
    test_error: float
    measured_gap: Interval
    information_floor: Interval
    bounds: Mapping[str, Bound]
    intervals: Mapping[str, Interval]
    bias_floors: Mapping[str, float]
    unavailable: Mapping[str, str]
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    curves: Mapping[str, np.ndarray] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The study as plain values.

        Returns:
            The fields of `result.json`, which are all but the curves.
        """
        fields = dataclasses.asdict(dataclasses.replace(self, curves={}))
        del fields["curves"]
        bounds = {name: bound.to_dict() for name, bound in self.bounds.items()}
        texts = {"notes": list(self.notes), "warnings": list(self.warnings)}
        return {"method": "gap", **fields, "bounds": bounds, **texts}

    def __str__(self) -> str:
        gap, floor = self.measured_gap, self.information_floor
        row = "{:<20} {:<9} {:>10} {:>12} {:>17} {:>10}  {}".format
        lines = [
            f"{self.supersamples:,} supersamples of {self.n:,} pairs, {self.splits:,} runs on each",
            f"training error {self.train_error:.4f}, test error {self.test_error:.4f}",
            f"measured gap {gap.mean:.4f}, 95% interval {gap.low:.4f} to {gap.high:.4f}",
            f"information floor {floor.mean:.3g} nats, from {floor.low:.3g} to {floor.high:.3g}",
            "",
            row("bound", "kind", "nats", "expected gap", "95% interval", "bias floor", "").rstrip(),
        ]
        for name, bound in self.bounds.items():
            ends = self.intervals[name]
            spread = f"{ends.low:.3g} to {ends.high:.3g}" if bound.kind == "estimate" else "-"
            figures = (format_bound(bound.information), format_bound(bound.gap), spread)
            bias = format_bound(self.bias_floors.get(name), 2)
            lines.append(row(name, bound.kind, *figures, bias, "vacuous" * bound.vacuous).rstrip())
        kinds = {bound.kind for bound in self.bounds.values()}
        texts = [f"{kind}: {meaning}." for kind, meaning in KIND_MEANINGS.items() if kind in kinds]
        texts += [f"Unavailable, {name}: {why}." for name, why in self.unavailable.items()]
        texts += [*self.notes, *(f"WARNING: {warning}" for warning in self.warnings)]
        paragraphs = [textwrap.fill(text, 88, subsequent_indent="  ") for text in texts]
        return "\n".join([*lines, "", *paragraphs])


@dataclass(frozen=True, kw_only=True)
class GapResult(Result):
    """A study's `result.json`, as it is read back; `GapStudy` explains the fields."""

    supersamples: int
    splits: int
    overlapping: bool
    measured_gap: Interval
    information_floor: Interval
    intervals: Mapping[str, Interval]
    bias_floors: Mapping[str, float]

    def __post_init__(self) -> None:
        super().__post_init__()
        if missing := self.bounds.keys() - self.intervals.keys():
            raise InputError(f"it lacks the interval of {min(missing)!r}")


def write_study(path: Path, study: GapStudy, fields: Mapping[str, Any]) -> None:
    """The curves, the events, and last `result.json`, which marks the study as finished."""
    from itgen.studies.board import show_gap  # A study in memory needs no Lightning.

    folder.write_arrays(path / folder.EVALUATIONS, study.curves)
    show_gap(path, study)
    folder.write_json(path / folder.RESULT, study.to_dict() | dict(fields))
