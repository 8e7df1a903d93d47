"""Which guarantee is tightest, what it promises, and how to cite it."""

from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context, Decimal
from typing import Any

from itgen.report.board import markdown_paragraphs
from itgen.report.parts import Section
from itgen.report.reading import Run
from itgen.report.text import confidence, listed, percent_bound

_SUBJECTS = {
    "sgld": "the classifier trained with SGLD",
    "pacbayes": "a classifier drawn at random from the PAC-Bayes posterior",
    "held_out": "the classifier trained without noise",
}
_EVIDENCE = {
    "sgld": "information-theoretic certificate from {n:,} training examples, with no test set",
    "pacbayes": "PAC-Bayes bound on the Gibbs risk, from {n:,} training examples that the prior "
    "did not see, with no test set",
    "held_out": "Clopper-Pearson bound from {n:,} held-out examples",
}


def certified_rows(run: Run) -> int:
    """The number of examples that the run's certificate rests on."""
    return run.data["test_size"] if run.method == "held_out" else run.result["n"]


def differences(runs: Sequence[Run]) -> list[str]:
    """What keeps these runs from being ranked; nothing if they can be."""

    def differ(*keys: str) -> bool:
        facts = ({**run.result, **run.data} for run in runs)
        return len({repr([known[key] for key in keys]) for known in facts}) > 1

    found = []
    if differ("sha256", "classes"):
        found.append("data")
    elif differ("seed", "train_size", "test_size", "reserved"):
        found.append("splits")
    return found + ["δ"] * differ("delta")


def sections(runs: Sequence[Run]) -> list[Section]:
    trained = [run for run in runs if run.trained]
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
            (c for c in ranked if c["run"].method != "held_out" and not c["vacuous"]), None
        ),
        "mismatch": mismatch and listed(mismatch),
        "joint": f"{joint:f}%" if joint else None,
        "quote": quote,
        "warnings": _warnings(trained),
        "methods": {run.method for run in trained},
    }
    card = markdown_paragraphs([headline, *filter(None, [quote]), *context["warnings"]])
    return [
        Section(
            anchor="verdict",
            title="Verdict",
            template="verdict.html",
            context=context,
            cards={"verdict": card},
        )
    ]


def _delta(run: Run) -> float:
    return (run.certificate and run.certificate.delta) or run.result["delta"]


def _claim(run: Run) -> dict[str, Any]:
    certificate = run.certificate
    risk = None if certificate is None else certificate.risk
    guess = 1 - 1 / len(run.data["classes"])
    vacuous = certificate is not None and certificate.vacuous
    return {
        "run": run,
        "risk": risk,
        "vacuous": vacuous,
        "guess": guess if risk is not None and risk >= guess and not vacuous else None,
        "subject": _SUBJECTS[run.method],
        "rows": certified_rows(run),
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
    promise = (
        f"with probability {joint:f}%, an error of at most {percent_bound(best['risk'])} on new "
        "examples"
    )
    if len(claims) == 1:
        return f"{best['run'].label} gives a guarantee: {promise}."
    tied = [claim["run"].label for claim in claims if claim["risk"] == best["risk"]]
    verb = "gives" if len(tied) == 1 else "give"
    return f"{listed(tied)} {verb} the tightest guarantee: {promise}."


def _quote(run: Run, rivals: Sequence[Run]) -> str:
    assert run.certificate is not None and run.certificate.risk is not None
    evidence = _EVIDENCE[run.method].format(n=certified_rows(run))
    if (candidates := run.result["candidates"]) > 1:
        evidence += f"; corrected for a search over {candidates:,} configurations"
    if len(rivals) > 1:
        evidence += (
            f"; the tightest of {len(rivals)} certificates, each at δ = {_delta(run)!r}, "
            "joined by a union bound"
        )
    return (
        f"With probability at least {confidence(map(_delta, rivals)):f}% over the draw of the data "
        f"and the randomness of training, {_SUBJECTS[run.method]} misclassifies at most "
        f"{percent_bound(run.certificate.risk)} of new examples from the same distribution"
        f"{' on average' * (run.method == 'pacbayes')} "
        f"({evidence})."
    )


def _warnings(runs: Sequence[Run]) -> list[str]:
    concerned: dict[str, list[str]] = {}
    for run in runs:
        texts = list(run.data["warnings"])
        planned = run.settings.get(f"{run.method}.steps")
        if planned is not None and planned != run.result["steps"]:
            texts.append(
                f"This run is being extended to {planned:,} steps; the page shows its result at "
                f"step {run.result['steps']:,}."
            )
        for text in texts:
            concerned.setdefault(text, []).append(run.label)
    return [
        text if len(labels) == len(runs) else f"{listed(labels)}: {text}"
        for text, labels in concerned.items()
    ]
