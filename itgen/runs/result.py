"""`result.json`: its schema, and how a trained model fills it in."""

import dataclasses
import importlib.metadata
import math
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

import itgen
from itgen.config.schema import Config
from itgen.data import Split
from itgen.data.config import BUILT_IN
from itgen.errors import InputError, check_choice, check_integer, check_number, warn
from itgen.methods import METHODS, Method
from itgen.methods.problem import Prepared, independent
from itgen.runs import folder, schema
from itgen.tasks import TaskFacts
from itgen.theory import Bound, Report
from itgen.theory.bound import ClaimBound, Estimate, format_measure, no_better_than_constant

TUNED = (
    "This is a built-in set, and itgen's default settings were tuned on the built-in sets. No "
    "bound here pays for that tuning, so a run that keeps any default may look a little better "
    "than it is. On your own data the defaults cost nothing."
)
PRETRAINED = (
    "The features come from a pretrained encoder. The bounds hold only if it has not seen these "
    "rows, in its training or when it was chosen. itgen cannot check that: you answer for it."
)
# The notes that stand beside a verdict.
CAUTIONS = (TUNED, PRETRAINED)
_FEW_COPIES = 0.002  # of the certified rows


@dataclass(frozen=True, kw_only=True)
class DataFacts:
    """What was read, and how it was split. Where rows come in groups, the sizes count groups."""

    name: str
    sha256: str
    classes: tuple[str, ...]
    train_size: int
    test_size: int
    reserved: int
    summary: str
    warnings: tuple[str, ...]

    def __post_init__(self) -> None:
        if self.classes:
            check_integer("the number of classes", len(self.classes), at_least=2)

    @classmethod
    def of(cls, split: Split) -> "DataFacts":
        return cls(
            name=split.name,
            sha256=split.fingerprint,
            classes=split.classes,
            train_size=independent(split.train),
            test_size=independent(split.test),
            reserved=independent(split.reserved),
            summary=split.summary,
            warnings=split.warnings,
        )


@dataclass(frozen=True, kw_only=True)
class Result:
    """What every run and study stores. A key that older files lack needs a default."""

    method: str
    n: int
    steps: int
    parameters: int | None
    train_error: float
    test_error: float | None = None  # A prior from another run may have seen every test row.
    bounds: Mapping[str, Bound]
    unavailable: Mapping[str, str]
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    estimates: Mapping[str, Estimate] = field(default_factory=dict)
    claims: Mapping[str, ClaimBound] = field(default_factory=dict)
    task: TaskFacts = field(default_factory=TaskFacts)
    seed: int
    data: DataFacts | None = None
    versions: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if key.endswith("_error") and value is not None:
                # A mean of capped errors may round a hair above the cap.
                check_number(key, value, at_least=0, at_most=self.task.worst * (1 + 1e-12))
        if self.data is not None and bool(self.data.classes) == (self.task.cap is not None):
            raise InputError("it must have either classes or a cap")
        for name, claim in self.claims.items():
            check_number(f"the claim {name!r}", claim.at_least, at_least=0, at_most=1)
            check_number("a claim's delta", claim.delta, above=0, below=1)
        for bound in self.bounds.values():
            for key in ("information", "gap", "risk"):
                check_number(f"a bound's {key}", getattr(bound, key) or 0, at_least=0)
            if bound.kind == "certificate":
                check_number("a certificate's risk", bound.risk)
                check_number("a certificate's delta", bound.delta, above=0, below=1)

    @classmethod
    def read(cls, run: folder.RunFolder) -> Self:
        return schema.parse(cls, run.result(), run.path / folder.RESULT)

    @property
    def all_warnings(self) -> tuple[str, ...]:
        """Older results have only those about the data."""
        return distinct(self.data.warnings if self.data else (), self.warnings)

    @property
    def report(self) -> Report:
        shared = [key.name for key in dataclasses.fields(Report) if key.name in vars(self)]
        return Report(**{key: getattr(self, key) for key in shared}, grouped=self.task.grouped)


@dataclass(frozen=True, kw_only=True)
class RunResult(Result):
    """The result of one trained predictor. Each field from `gradient_path` on is one method's."""

    parameters: int
    delta: float
    candidates: int
    data: DataFacts = field()
    model_sha256: str = ""
    commonest_class_error: float | None = None
    gradient_path: str | None = None
    posterior: str | None = None
    prior_rows: int | None = None
    test_rows: int | None = None
    vote_train_error: float | None = None
    vote_test_error: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("delta", self.delta, above=0, below=1)
        if self.certificate is not None:
            check_choice("the certificate's kind", self.certificate.kind, ["certificate"])
        elif "certificate" not in self.unavailable:
            raise InputError("it lacks 'certificate'")

    @property
    def trained_by(self) -> type[Method]:
        return METHODS[self.method]

    @property
    def certificate(self) -> Bound | None:
        return self.bounds.get("certificate")

    @property
    def weakness(self) -> str:
        """The note that the certificate is no better than a constant prediction, if it is not."""
        if self.certificate is None or self.certificate.risk is None:
            return ""
        if self.task.class_weights is not None:
            return ""  # Such a model gives up some of its error on purpose.
        if self.commonest_class_error is not None:
            return no_better_than_constant(self.certificate, self.commonest_class_error)
        error = self.task.constant_train_error
        if error is None or self.certificate.risk < error:
            return ""
        return (
            "The certificate is no better than always predicting "
            f"{format_measure(self.task.constant)}, whose capped error on the training rows is "
            f"{format_measure(error)}. It holds, but does not show that the model has learned "
            "anything."
        )

    @property
    def certified_rows(self) -> int:
        """The number of examples that the certificate rests on."""
        return self.data.test_size if self.trained_by.needs_test_rows else self.n

    def to_dict(self) -> dict[str, Any]:
        kept = ["test_error", *["vote_test_error"] * self.trained_by.randomized]
        fields = {k: x for k, x in dataclasses.asdict(self).items() if x is not None or k in kept}
        fields["task"] = {key: x for key, x in fields["task"].items() if x is not None}
        for key, bounds in (("bounds", self.bounds), ("claims", self.claims)):
            fields[key] = {name: bound.to_dict() for name, bound in bounds.items()}
        return fields


def distinct(*groups: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for group in groups for text in group))


def tuning_notes(config: Config, split: Split) -> list[str]:
    """What may have been tuned on these rows before the run began."""
    built_in = config.data.path is None and split.name in BUILT_IN
    return [TUNED] * built_in + [PRETRAINED] * (config.features.backbone is not None)


def _task_notes(task: TaskFacts) -> list[str]:
    notes = []
    if task.cap is not None:
        notes.append(
            f"Every error and risk is a mean of min(|prediction − target|, {task.cap:,.15g}), in "
            "the target's units. Nothing is certified about how far an error goes beyond that cap."
        )
    if task.class_weights is not None:
        notes.append("Training weighed the classes. Errors count every example the same.")
    return notes


def finite(report: Report) -> Report:
    """A report for strict JSON, in which an infinite bound has no place."""
    bounds, unavailable = {}, dict(report.unavailable)
    for name, bound in report.bounds.items():
        if all(math.isfinite(x) for x in vars(bound).values() if isinstance(x, float)):
            bounds[name] = bound
        else:
            unavailable[name] = "is too large for a floating-point number; add noise"
    return dataclasses.replace(report, bounds=bounds, unavailable=unavailable)


def versions(*others: str) -> dict[str, str]:
    libraries = ("torch", "numpy", "scipy", "pytorch-lightning", *others)
    own = {"itgen": itgen.__version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in libraries}


def _copied(trained: Method, split: Split) -> list[str]:
    """Training without noise can learn a row by heart, so even a few copies lower a certificate."""
    seen = np.isin(split.train.ids, trained.seen)
    if split.train_hashes is None or not seen.any():
        return []
    copies = int(np.isin(split.train_hashes[~seen], split.train_hashes[seen]).sum())
    if copies <= _FEW_COPIES * (certified := np.count_nonzero(~seen)):
        return []
    message = (
        f"{copies:,} of the {certified:,} certified rows equal a row that trained the start or "
        "prior. If they are copies of one case, the certificate is too low, by up to about their "
        "share: remove the copies. If separate cases happen to be equal, it holds."
    )
    return [warn(message)]


def result_of(trained: Method, prepared: Prepared) -> RunResult:
    config, (report, own) = trained.config, trained.evaluate()
    report = finite(report)
    assert report.train_error is not None
    result = RunResult(
        method=trained.name,
        n=report.n,
        steps=report.steps,
        parameters=trained.parameters,
        train_error=report.train_error,
        bounds=report.bounds,
        unavailable=report.unavailable,
        estimates=report.estimates,
        claims=report.claims,
        task=prepared.facts,
        notes=(*_task_notes(prepared.facts), *report.notes, *tuning_notes(config, prepared.split)),
        warnings=distinct(
            prepared.split.warnings, report.warnings, _copied(trained, prepared.split)
        ),
        seed=config.seed,
        delta=config.delta,
        candidates=config.candidates,
        data=DataFacts.of(prepared.split),
        versions=versions(*["transformers"] * (config.features.backbone is not None)),
        commonest_class_error=prepared.task.commonest_class_error(prepared.problem.train),
        **own,
    )
    return dataclasses.replace(
        result, notes=distinct(result.notes, filter(None, [result.weakness]))
    )
