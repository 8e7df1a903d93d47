"""Which guarantee is tightest, what it promises, and how to cite it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import ROUND_FLOOR, Context, Decimal
from typing import Any

from itgen.methods import METHODS, Method
from itgen.report.board import markdown_paragraphs
from itgen.report.parts import Section
from itgen.report.ranking import Ranking, differences, rank, risk_of, task_differences
from itgen.report.reading import Finished, Trained
from itgen.report.searches import Search
from itgen.report.text import confidence, delta_text, error_bound, listed, promise, total_delta
from itgen.runs.result import CAUTIONS
from itgen.studies.sweep import SweepResult

_MOST_CARDS = 9


def methods_of(runs: Sequence[Trained]) -> list[type[Method]]:
    return [x for x in METHODS.values() if any(run.result.trained_by is x for run in runs)]


def attributed(runs: Sequence[Finished], read: Callable[[Finished], Iterable[str]]) -> list[str]:
    """Each text once, after the names of the runs that it concerns unless it concerns all."""
    concerned: dict[str, list[str]] = {}
    for run in runs:
        for text in dict.fromkeys(read(run)):
            concerned.setdefault(text, []).append(run.label)
    return [
        text if len(labels) == len(runs) else f"{listed(labels)}: {text}"
        for text, labels in concerned.items()
    ]


def cautions(runs: Sequence[Finished]) -> list[str]:
    """What must go with a table that leaves the page."""
    warnings = attributed(runs, lambda run: (f"Warning: {x}" for x in run.result.all_warnings))
    return [*warnings, *attributed(runs, _caveats)]


def _caveats(run: Finished) -> list[str]:
    return [text for text in CAUTIONS if text in run.result.notes]


def sections(runs: Sequence[Finished]) -> list[Section]:
    ranking = rank(runs)
    if not (trained := ranking.runs):
        return []
    joint, apart = ranking.confidence, task_differences(trained)
    cards = [_card(run) for run in trained]
    leaders = [task[0] for task in ranking.tasks if _says_something(task[0])]
    best = cards[0] if leaders and joint and not apart else None
    if joint:
        quotes = [(run.label, _quote(run, ranking)) for run in leaders]
    else:
        quotes = [(x.label, _quote(x, rank([x]))) for x in trained if _says_something(x)]
    first = [card for card in cards if card["run"] in leaders]
    shown = [*first, *(card for card in cards if card not in first)][:_MOST_CARDS]
    headline = _headline(ranking, leaders)
    context: dict[str, Any] = {
        "headline": headline,
        "cards": [card for card in cards if card in shown],
        "further": len(cards) - len(shown),
        "best": best,
        "best_without_test": next(
            (c for c in cards if not c["held_out"] and _says_something(c["run"])), None
        ),
        "apart": bool(apart),
        "unequal": not apart and differences(trained) and listed(differences(trained)),
        "joint": f"{joint:f}%" if joint else None,
        "payments": [_payment(*item) for item in ranking.searches.items() if ranking.size > 1],
        "delta_for_95": Context(3, ROUND_FLOOR).divide(Decimal("0.05"), len(ranking.searches))
        if joint < 95
        else None,
        "quotes": quotes[:_MOST_CARDS],
        "warnings": attributed(trained, _warnings),
        "tuned": attributed(trained, _caveats),
        "left_out": _left_out(trained),
        "grouped": {run.result.task.grouped for run in trained},
        "capped": any(run.result.task.cap for run in trained),
        "conditions": [x.words.condition for x in methods_of(trained) if x.words.condition],
    }
    weak = attributed(trained, lambda run: filter(None, [run.result.weakness]))
    texts = [headline, *(quote for _, quote in quotes if joint), *weak]
    card = markdown_paragraphs([*texts, *context["warnings"], *context["tuned"]])
    return [
        Section(
            anchor="verdict",
            title="Verdict",
            template="verdict.html",
            context=context,
            cards={"verdict": card},
        )
    ]


def _says_something(run: Trained) -> bool:
    return run.result.certificate is not None and not run.result.certificate.vacuous


def _left_out(runs: Sequence[Trained]) -> list[str]:
    """Why a comparison lacks a part."""
    if len(runs) < 2:
        return []
    reasons: list[str] = []
    for run in runs:
        if (plan := run.comparison) is None:
            continue
        reasons += plan.left_out(run.result.task)
        if not plan.config.compare.parts:  # An older one has every method that applies.
            refusals = (method.refusal(run.result.task) for method in METHODS.values())
            reasons += [f"{why}, so it is left out." for why in refusals if why]
    return list(dict.fromkeys(reasons))


def _subject(run: Trained) -> str:
    model = "classifier" if run.result.task.cap is None else "regression model"
    return run.result.trained_by.words.subject.format(model=model)


def _card(run: Trained) -> dict[str, Any]:
    assert run.search is not None
    result, risk = run.result, risk_of(run)
    guess = 1 - 1 / len(result.data.classes) if result.data.classes else math.inf
    vacuous = result.certificate is not None and result.certificate.vacuous
    return {
        "run": run,
        "risk": risk,
        "vacuous": vacuous,
        "guess": guess if risk is not None and risk >= guess and not vacuous else None,
        "constant": result.commonest_class_error if result.weakness else None,
        "subject": _subject(run),
        "swept": len(result.runs) if isinstance(result, SweepResult) else None,
        "held_out": result.trained_by.needs_test_rows,
        "rows": result.certified_rows,
        "confidence": f"{confidence([run.search.delta]):f}%",
    }


def _payment(search: Search, runs: Sequence[Trained]) -> str:
    """What one δ pays for."""
    delta = f"δ = {delta_text(search.delta)}"
    if search.kind == "run":
        return f"{delta} for {runs[0].label}"
    members = "candidates" if search.kind == "sweep" else "runs"
    text = f"{delta} for a {search.kind}, which divided it among its {search.size:,} {members}"
    if len(runs) < search.size and not any(isinstance(x.result, SweepResult) for x in runs):
        return f"{text}; all of them count, though this page shows {len(runs):,}"
    return text


def _headline(ranking: Ranking, leaders: Sequence[Trained]) -> str:
    runs = ranking.runs
    if apart := task_differences(runs):
        return f"These runs are not comparable: they differ in their {listed(apart)}."
    if not leaders:
        if any(run.result.certificate for run in runs):
            return "Nothing is certified: every certificate here is vacuous."
        return "Nothing is certified: no run here has a certificate."
    if not ranking.confidence:
        return f"No winner can be named: the δ of these {len(runs)} runs add up to 1 or more."
    best, risk = leaders[0], risk_of(leaders[0])
    assert risk is not None
    promised = f"with probability {ranking.confidence:f}%, {promise(risk, best.result.task)}"
    if len(runs) == 1 and isinstance(best.result, SweepResult):
        drawn = f", for {best.result.trained_by.words.short_subject}"
        return (
            f"The best of {ranking.size:,} candidates gives a guarantee: {promised}"
            f"{drawn * best.result.trained_by.randomized}."
        )
    if len(runs) == 1:
        return f"{best.label} gives a guarantee: {promised}."
    tied = [run.label for run in runs if risk_of(run) == risk]
    verb = "gives" if len(tied) == 1 else "give"
    return f"{listed(tied)} {verb} the tightest guarantee: {promised}."


def _quote(run: Trained, ranking: Ranking) -> str:
    method, task, risk = run.result.trained_by, run.result.task, risk_of(run)
    assert risk is not None and run.search is not None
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
    if len(ranking.searches) > 1 or run.search.kind == "comparison":
        everything = len(ranking.tasks) == 1 and all(
            len(own) == search.size or any(isinstance(x.result, SweepResult) for x in own)
            for search, own in ranking.searches.items()
        )
        evidence += (
            f"; {'the tightest' if everything else 'one'} of {ranking.size:,} certificates, joined "
            f"by a union bound at a total δ of {total_delta(x.delta for x in ranking.searches):f}"
        )
    return (
        f"With probability at least {ranking.confidence:f}% over the draw of the data "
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
