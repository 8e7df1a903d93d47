"""From the records of all runs to the measured gap, the averaged bounds and the CMI estimates.

Runs on one supersample are correlated, so each supersample is first reduced to a few means, and
every interval is taken over those.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from itgen.errors import InputError, warn
from itgen.sgld.bounds.records import CONDITIONAL
from itgen.studies.carry_over import CarryOver
from itgen.studies.gap_result import CONFIDENCE, GapStudy, Interval
from itgen.studies.learners import Record, tally_warnings
from itgen.studies.supersamples import Design
from itgen.theory import Bound, cmi, information_floor, kl_risk, xu_raginsky_gap

CMI_CONDITIONS = {
    "f_cmi": "Harutyunyan et al. (2021); each pair's two predicted labels",
    "e_cmi": "Hellström and Durisi (2022); each pair's two losses, in the better of two forms",
    "ld_cmi": "Wang and Mao (2023); the difference of each pair's two losses",
    "e_cmi_pooled": "the kl form of e_cmi, with the counts pooled over pairs and supersamples",
    "ld_cmi_pooled": "ld_cmi, with the counts pooled over pairs and supersamples",
}
_NOTES = (
    "Every figure is about the mean over training sets, for i.i.d. rows and the 0-1 loss; none is "
    "a certificate for one model.",
    "The CMI estimates apply to any learner. Where a pair says little they are biased upward: the "
    "bias floor is what each shows when the coins are permuted, and is never subtracted.",
)
_FEW_SPLITS = (
    "With only {} splits, an estimate that is not pooled may also be too low, as it misses a "
    "pair's rare values. Use 30 or more."
)
_OVERLAP = (
    "The {:,} supersamples overlap, as the {:,} rows hold only {:,} side by side. The means are "
    "unaffected, but the intervals leave out how this pool differs from its source, and are too "
    "narrow. With n = {:,} or less they would be disjoint."
)
_CONTRADICTED = (
    "At step {:,} the measured gap is clearly above the bound {}, so THE BOUNDS DO NOT HOLD: a "
    "condition is broken. Yield each Snapshot as soon as its step is taken, with that step's "
    "report, and let only the optimizer learn from the rows."
)

# A supersample's means, each with the steps as its first axis.
Summary = dict[str, np.ndarray]
Means = Mapping[str, Any]


def summarize(records: Sequence[Record], coins: np.ndarray, labels: np.ndarray) -> Summary:
    """The runs on one supersample, with `coins` (runs, pairs) and true `labels` (pairs, slots).

    The CMI entries have a further axis: the true coins, and then each permutation of them.
    """
    coin_sets = np.concatenate([coins[None].astype(np.int8), cmi.permuted_coins(coins)])
    rows = []
    for index in range(len(records[0]["steps"])):
        predictions = np.stack([record["predictions"][index] for record in records])
        losses = (predictions != labels).astype(np.int8)
        row = {
            "train": np.take_along_axis(losses, coins[..., None], 2).mean(),
            "test": np.take_along_axis(losses, 1 - coins[..., None], 2).mean(),
            "counts": np.stack([cmi.loss_counts(losses, flips) for flips in coin_sets]),
        }
        for name, values in (
            ("f_cmi", cmi.joint_values(predictions)),
            ("e_cmi", cmi.joint_values(losses)),
            ("ld_cmi", losses[..., 1] - losses[..., 0]),
        ):
            information = cmi.pair_information(values, coin_sets)
            row |= {name: information.mean(-1), f"root/{name}": cmi.root_gap(information)}
        rows.append(row)
    summary = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    # A bound that fails in one run has no mean, so that run's NaN spreads.
    absent = np.full(len(rows), np.nan)
    for key in dict.fromkeys(key for record in records for key in record if "/" in key):
        summary[key] = np.mean([record.get(key, absent) for record in records], axis=0)
    return summary


def jackknife(statistic: Callable[[Means], float], samples: Mapping[str, np.ndarray]) -> Interval:
    """`statistic` of the means over the first axis, with Student's interval on Tukey's error.

    For a plain mean this is the ordinary t interval.
    """
    count = len(next(iter(samples.values())))
    value = statistic({key: x.mean(0) for key, x in samples.items()})
    others = {key: (x.sum(0) - x) / (count - 1) for key, x in samples.items()}
    partial = [statistic({key: x[index] for key, x in others.items()}) for index in range(count)]
    error = math.sqrt((count - 1) * np.var(partial))
    margin = float(special.stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * error
    return Interval(mean=float(value), low=float(value - margin), high=float(value + margin))


def _pair_information(name: str, means: Means, coins: int = 0) -> float:
    if name == "e_cmi_pooled":
        return cmi.table_information(means["counts"][coins])
    if name == "ld_cmi_pooled":
        return cmi.table_information(cmi.difference_counts(means["counts"][coins]))
    return float(means[name][coins])


def _cmi_gap(name: str, means: Means, coins: int = 0) -> float:
    information = _pair_information(name, means, coins)
    pooled = name.endswith("_pooled")
    root = float(cmi.root_gap(information) if pooled else means[f"root/{name}"][coins])
    if not name.startswith("e_cmi"):
        return root
    # The jackknife's means may round to just above 1.
    return min(root, cmi.kl_gap(min(1.0, means["train"]), information))


def _averaged_gap(name: str, n: int, means: Means) -> float:
    # Given the batch order, which is blind to the data, `individual` bounds the gap itself.
    if math.isfinite(direct := means.get(f"gap/{name}", math.nan)):
        return float(direct)
    # Information about the coins bounds the difference of two losses, whose range is twice theirs.
    factor = 2 if name in CONDITIONAL else 1
    return factor * xu_raginsky_gap(max(0.0, means[f"information/{name}"]), n=n)


def _floor(train: float, gap: Interval, n: int) -> Interval:
    def at(value: float) -> float:
        # A risk of exactly 0 or 1 would give infinity; an end of an interval can reach there.
        risk = min(max(train + value, min(train, 1e-12)), max(train, 1 - 1e-12))
        return information_floor(train, risk, n=n)

    ends = (at(gap.low), at(gap.high))
    return Interval(
        mean=at(gap.mean), low=0.0 if gap.low <= 0 <= gap.high else min(ends), high=max(ends)
    )


def _at_step(samples: Mapping[str, np.ndarray], n: int) -> dict[str, float]:
    """Every tag's value at one step, from each supersample's means there."""
    means = {key: x.mean(0) for key, x in samples.items()}
    gap = jackknife(lambda m: m["test"] - m["train"], samples)
    banded = {
        "information_floor": _floor(float(means["train"]), gap, n),
        "error/train": jackknife(lambda m: m["train"], samples),
        "error/test": jackknife(lambda m: m["test"], samples),
    }
    row = {}
    for key in samples:
        group, _, name = key.partition("/")
        if group == "information" and np.isfinite(means[key]):
            row[key] = float(means[key])
            averaged = functools.partial(_averaged_gap, name, n)
            banded[f"gap_bound/{name}"] = jackknife(averaged, samples)
    for name in CMI_CONDITIONS:
        row[f"information/{name}"] = n * _pair_information(name, means)
        banded[f"gap_bound/{name}"] = jackknife(functools.partial(_cmi_gap, name), samples)
        permuted = [_cmi_gap(name, means, coins) for coins in range(1, len(means["counts"]))]
        row[f"bias_floor/{name}"] = float(np.mean(permuted))
    for tag, ends in banded.items():
        row |= {tag: ends.mean, f"low/{tag}": max(0.0, ends.low), f"high/{tag}": ends.high}
    return row | {
        "measured_gap": gap.mean,
        "low/measured_gap": gap.low,
        "high/measured_gap": gap.high,
    }


def _bounds(
    last: Mapping[str, float], described: Mapping[str, Sequence[Any]], n: int
) -> dict[str, Bound]:
    bounds, train = {}, last["error/train"]
    for name, (kind, conditions) in described.items():
        if f"gap_bound/{name}" not in last:
            continue
        information, gap = last[f"information/{name}"], last[f"gap_bound/{name}"]
        conditional = name in CMI_CONDITIONS or name in CONDITIONAL
        limit = 1.0 if conditional else kl_risk(train, information, n=n)
        bounds[name] = Bound(
            kind=kind,
            information=information,
            gap=gap,
            risk=min(train + gap, limit),
            vacuous=gap >= 1,
            conditions=conditions,
        )
    return bounds


def _contradictions(
    design: Design,
    steps: np.ndarray,
    rows: Sequence[Mapping[str, float]],
    described: Mapping[str, Sequence[Any]],
) -> list[str]:
    """A warning for the first step at which the measured gap refutes an a priori bound."""
    # Few supersamples may agree by luck, so the coins' own noise sets a least margin.
    margin = 4 / math.sqrt(design.n * design.supersamples * design.splits)
    for step, row in zip(steps, rows, strict=True):
        least = min(row["low/measured_gap"], row["measured_gap"] - margin)
        for name, (kind, _) in described.items():
            if kind == "a_priori" and least > row.get(f"gap_bound/{name}", math.inf):
                return [_CONTRADICTED.format(int(step), name)]
    return []


def estimate(
    design: Design,
    records: Iterable[Sequence[Record]],
    labels: np.ndarray,
    notes: Sequence[str] = (),
) -> GapStudy:
    """The study's result, from every run of each supersample in turn, and the pool's labels."""
    summaries: list[Summary] = []
    described: dict[str, Sequence[Any]] = {}
    reasons: dict[str, str] = {}
    steps, warnings, carry_over = None, {}, CarryOver()
    for supersample, runs in enumerate(records):
        for split, record in enumerate(runs):
            warnings[f"{supersample} {split}"] = json.loads(str(record.get("warnings", "[]")))
            steps = record["steps"] if steps is None else steps
            if not np.array_equal(steps, record["steps"]):
                raise InputError(
                    "the runs yielded Snapshots at different steps; yield the same steps in every "
                    "run, and after an early stop repeat the last predictor"
                )
            text = json.loads(str(record["described"]))
            described, reasons = described | text["bounds"], reasons | text["unavailable"]
        coins = np.stack([design.coins(supersample, split) for split in range(design.splits)])
        true = labels[design.rows(supersample)]
        summaries.append(summarize(runs, coins, true))
        predictions = np.stack([record["predictions"][-1] for record in runs])
        carry_over.add(predictions != true, coins)
        carry_over.compare(predictions, true)
    assert steps is not None
    absent = np.full(len(steps), np.nan)
    keys = dict.fromkeys(key for summary in summaries for key in summary)
    samples = {key: np.stack([s.get(key, absent) for s in summaries], axis=1) for key in keys}
    rows = [_at_step({k: x[i] for k, x in samples.items()}, design.n) for i in range(len(steps))]
    tags = dict.fromkeys(tag for row in rows for tag in row)
    curves = {tag: np.array([row.get(tag, np.nan) for row in rows]) for tag in tags}

    def interval(tag: str) -> Interval:
        return Interval(mean=last[tag], low=last[f"low/{tag}"], high=last[f"high/{tag}"])

    last = rows[-1]
    own = {name: ("estimate", conditions) for name, conditions in CMI_CONDITIONS.items()}
    bounds = _bounds(last, described | own, design.n)
    for name in described.keys() - bounds.keys():
        reasons[name] = f"has no mean, since in some runs it {reasons.get(name, 'is not finite')}"
    if design.splits < 10:
        notes = (_FEW_SPLITS.format(design.splits), *notes)
    if design.overlapping:
        apart = design.pool // (2 * design.supersamples)
        notes = (_OVERLAP.format(design.supersamples, design.pool, design.disjoint, apart), *notes)
    doubts = carry_over.warnings() + _contradictions(design, steps, rows, described)
    doubts += [
        f"In {len(runs):,} of {len(warnings):,} runs: {text}"
        for text, runs in tally_warnings(warnings).items()
    ]
    return GapStudy(
        n=design.n,
        steps=int(steps[-1]),
        supersamples=design.supersamples,
        splits=design.splits,
        overlapping=design.overlapping,
        train_error=last["error/train"],
        test_error=last["error/test"],
        measured_gap=interval("measured_gap"),
        information_floor=interval("information_floor"),
        bounds=bounds,
        intervals={name: interval(f"gap_bound/{name}") for name in bounds},
        bias_floors={name: last[f"bias_floor/{name}"] for name in CMI_CONDITIONS},
        unavailable=dict(sorted(reasons.items())),
        notes=(*notes, *_NOTES),
        warnings=tuple(map(warn, doubts)),
        curves={"step": steps.astype(np.float64), **curves},
    )
