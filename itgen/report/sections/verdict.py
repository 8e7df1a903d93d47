"""Which guarantee is tightest, what it promises, and how to cite it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import ROUND_FLOOR, Context, Decimal
from typing import Any

from itgen.methods import METHODS, Method
from itgen.report.board import markdown_paragraphs
from itgen.report.parts import Section
from itgen.report.reading import Finished, Trained, of_kind
from itgen.report.text import confidence, error_bound, listed, promise
from itgen.runs.result import CAUTIONS, RunResult


def methods_of(runs: Sequence[Trained]) -> list[type[Method]]:
    return [x for x in METHODS.values() if any(run.result.trained_by is x for run in runs)]


def attributed(runs: Sequence[Finished], read: Callable[[Finished], Iterable[str]]) -> list[str]:
    """Each text once, after the names of the runs that it concerns unless it concerns all."""
    concerned: dict[str, list[str]] = {}
    for run in runs:
        for text in read(run):
            concerned.setdefault(text, []).append(run.label)
    return [
        text if len(labels) == len(runs) else f"{listed(labels)}: {text}"
        for text, labels in concerned.items()
    ]


def differences(runs: Sequence[Trained]) -> list[str]:
    """What keeps these runs from being ranked; nothing if they can be."""

    def differ(*keys: str) -> bool:
        facts = (vars(run.result) | vars(run.result.data) | vars(run.result.task) for run in runs)
        return len({repr([known[key] for key in keys]) for known in facts}) > 1

    found = []
    if differ("sha256", "classes"):
        found.append("data")
    elif differ("grouped"):
        found.append("groups")
    elif differ("seed", "train_size", "test_size", "reserved"):
        found.append("splits")
    return found + ["cap"] * differ("cap") + ["δ"] * differ("delta")


def sections(runs: Sequence[Finished]) -> list[Section]:
    trained = of_kind(runs, RunResult)
    if not trained:
        return []
    mismatch = differences(trained)
    claims = [_claim(run) for run in trained]
    certified = [claim for claim in claims if claim["risk"] is not None]
    ranked = [] if mismatch else sorted(certified, key=lambda claim: claim["risk"])
    best = ranked[0] if ranked and not ranked[0]["vacuous"] else None
    # Every run counts, also one that turned out to have no certificate.
    joint = confidence(_delta(run) for run in trained)
    headline = _headline(claims, best, mismatch, joint)
    quote = _quote(best["run"], trained) if best and joint else None
    context: dict[str, Any] = {
        "headline": headline,
        "claims": claims,
        "best": best if joint else None,
        "delta_for_95": Context(3, ROUND_FLOOR).divide(Decimal("0.05"), len(trained))
        if joint < 95
        else None,
        "best_without_test": next(
            (c for c in ranked if not c["held_out"] and not c["vacuous"]), None
        ),
        "mismatch": mismatch and listed(mismatch),
        "joint": f"{joint:f}%" if joint else None,
        "quote": quote,
        "warnings": attributed(trained, _warnings),
        "tuned": attributed(trained, lambda run: [x for x in CAUTIONS if x in run.result.notes]),
        "left_out": _left_out(trained),
        "grouped": {run.result.task.grouped for run in trained},
        "capped": any(run.result.task.cap for run in trained),
        "conditions": [x.words.condition for x in methods_of(trained) if x.words.condition],
    }
    weak = attributed(trained, lambda run: filter(None, [run.result.weakness]))
    cautions = [*weak, *context["warnings"], *context["tuned"]]
    card = markdown_paragraphs([headline, *filter(None, [quote]), *cautions])
    return [
        Section(
            anchor="verdict",
            title="Verdict",
            template="verdict.html",
            context=context,
            cards={"verdict": card},
        )
    ]


def _left_out(runs: Sequence[Trained]) -> list[str]:
    """Why a comparison lacks a method."""
    if len(methods_of(runs)) < 2:
        return []
    absent = [method for method in METHODS.values() if method not in methods_of(runs)]
    return [why for method in absent if (why := method.refusal(runs[0].result.task))]


def _subject(run: Trained) -> str:
    model = "classifier" if run.result.task.cap is None else "regression model"
    return run.result.trained_by.words.subject.format(model=model)


def _delta(run: Trained) -> float:
    """That of all the run's claims together."""
    if run.result.claims:
        return run.result.delta
    return (run.result.certificate and run.result.certificate.delta) or run.result.delta


def _claim(run: Trained) -> dict[str, Any]:
    certificate = run.result.certificate
    risk = None if certificate is None else certificate.risk
    classes = run.result.data.classes
    guess = 1 - 1 / len(classes) if classes else math.inf
    vacuous = certificate is not None and certificate.vacuous
    return {
        "run": run,
        "risk": risk,
        "vacuous": vacuous,
        "guess": guess if risk is not None and risk >= guess and not vacuous else None,
        "constant": run.result.commonest_class_error if run.result.weakness else None,
        "subject": _subject(run),
        "held_out": run.result.trained_by.needs_test_rows,
        "rows": run.result.certified_rows,
        "confidence": f"{confidence([_delta(run)]):f}%",
        "quote": None if risk is None or vacuous else _quote(run, [run]),
    }


def _headline(
    claims: Sequence[dict[str, Any]],
    best: dict[str, Any] | None,
    mismatch: Sequence[str],
    joint: Decimal,
) -> str:
    if mismatch:
        return f"These runs are not comparable: they differ in their {listed(mismatch)}."
    if best is None:
        if any(claim["vacuous"] for claim in claims):
            return "Nothing is certified: every certificate here is vacuous."
        return "Nothing is certified: no run here has a certificate."
    if not joint:
        return f"No winner can be named: the δ of these {len(claims)} runs add up to 1 or more."
    promised = f"with probability {joint:f}%, {promise(best['risk'], best['run'].result.task)}"
    if len(claims) == 1:
        return f"{best['run'].label} gives a guarantee: {promised}."
    tied = [claim["run"].label for claim in claims if claim["risk"] == best["risk"]]
    verb = "gives" if len(tied) == 1 else "give"
    return f"{listed(tied)} {verb} the tightest guarantee: {promised}."


def _quote(run: Trained, rivals: Sequence[Trained]) -> str:
    assert run.result.certificate is not None and run.result.certificate.risk is not None
    method, task, risk = run.result.trained_by, run.result.task, run.result.certificate.risk
    evidence = method.words.evidence.format(
        n=run.result.certified_rows,
        examples="groups" if task.grouped else "examples",
        inequality="Hoeffding-Bentkus" if task.grouped or task.cap else "Clopper-Pearson",
    )
    statement = f"misclassifies at most {error_bound(risk, task)} of {task.new_examples}"
    if task.cap is not None:
        statement = f"has {promise(risk, task)}"
    if task.grouped:
        evidence += "; each group counts the same"
    if (candidates := run.result.candidates) > 1:
        evidence += f"; corrected for a search over {candidates:,} configurations"
    if len(rivals) > 1:
        evidence += (
            f"; the tightest of {len(rivals)} certificates, each at δ = {_delta(run)!r}, "
            "joined by a union bound"
        )
    return (
        f"With probability at least {confidence(map(_delta, rivals)):f}% over the draw of the data "
        f"and the randomness of training, {_subject(run)} {statement} from the same distribution"
        f"{' on average' * method.randomized} "
        f"({evidence})."
    )


def _warnings(run: Trained) -> Iterator[str]:
    yield from run.result.all_warnings
    planned = run.settings.get(f"{run.result.method}.steps")
    if planned is not None and planned != run.result.steps:
        yield (
            f"This run is being extended to {planned:,} steps; the page shows its result at "
            f"step {run.result.steps:,}."
        )
