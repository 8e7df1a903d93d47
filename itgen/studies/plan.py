"""`itgen plan`: what a config would guarantee, and the noise or the steps that meet a budget."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from itgen.config.loading import load_config
from itgen.config.schema import Budget, Config
from itgen.core.evaluated_loss import ZERO_ONE
from itgen.errors import InputError
from itgen.methods.network import count_parameters, network_for
from itgen.methods.problem import independent
from itgen.methods.sgld_settings import difficulty_of, resolve_sgld, sgld_plan, start_examples
from itgen.runs.prepare import prepare
from itgen.sgld.bounds.information import Tally
from itgen.sgld.bounds.records import RECORDS
from itgen.sgld.bounds.report import build_report
from itgen.sgld.defaults import Difficulty
from itgen.theory import ConvexSchedule, Report, convex_schedule

MOST_STEPS = 100_000
CONVEX_CONDITIONS = (
    "The loss that is trained on is the one evaluated. It is convex, Lipschitz and sub-Gaussian "
    "for every weight with the given constants, as the distance to a bounded point is and the "
    "logistic and hinge losses are not. The weights start at 0, batches are uniform and of one "
    "row, and there is no momentum, weight decay or active clipping. The predictor is the plain "
    "average of the iterates 0 to T-1, and the comparator is any fixed one within the radius."
)
_NOTE = (
    "These hold for i.i.d. examples and a loss in [0, 1], with the settings and the number of "
    "steps fixed before training. For a regression, a gap is a share of the cap. The estimates "
    "and the certificate need a run."
)
_PICKED = "They do not hold for a run that is picked from {:,} candidates by its results."


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """What is known of an SGLD run before its first step.

    Attributes:
        config: the config with every SGLD setting explicit, so that training it gives these bounds.
        parameters: the number of weights.
        changes: the settings to add to the given config in order to meet the budget, by key.
        report: the a priori bounds after the last step, and why any is missing.
        convex: the schedule for a convex loss at these sizes, if its constants were given.

    Examples:
        >>> config = itgen.runs.load_config({"data.name": "breast-cancer", "plan.gap": 0.05})
        >>> list(itgen.studies.plan_training(config).changes)
        ['sgld.noise_std']
    """

    config: Config
    parameters: int
    changes: Mapping[str, Any]
    report: Report
    convex: ConvexSchedule | None


def _sizes(config: Config) -> tuple[int, Difficulty, int]:
    """n, what the defaults follow, and the parameters."""
    if config.plan.parameters is None:
        prepared = prepare(config)
        network = network_for(config, prepared.task, prepared.features.output_shape)
        difficulty = difficulty_of(prepared.task, prepared.reserved)
        return independent(prepared.split.train), difficulty, count_parameters(network)
    sgld = config.sgld
    solved = config.plan.solve == "noise" and (config.plan.gap or config.plan.information)
    noise = sgld.noise_std is not None or sgld.inverse_temperature is not None or solved
    if config.data.train_size is None or sgld.lr is None or not noise:
        raise InputError(
            "with plan.parameters no data is read, so also give data.train_size, sgld.lr, and "
            "sgld.noise_std or a budget to solve for it"
        )
    # The difficulty enters only the defaults that were just ruled out.
    return config.data.train_size, Difficulty(outputs=2), config.plan.parameters


def _noise_shape(config: Config) -> Any:
    """The noise of which a multiple is sought."""
    sgld = config.sgld
    if sgld.inverse_temperature is not None:
        return {"kind": "from_lr", "power": 0.5}
    if budget := Budget.from_setting(sgld.noise_std):
        return budget.shape
    return sgld.noise_std or 1.0


def _most_steps(
    config: Config, quantity: Literal["gap", "information"], amount: float, n: int, parameters: int
) -> int:
    """The last step at which a resolved config is within the budget, with its schedules kept."""
    wanted, horizon = config.plan.bound, config.sgld.steps or 1
    if config.sgld.clip_norm is None:
        raise InputError("no number of steps meets a budget without clipping; set sgld.clip_norm")
    while True:
        longer = load_config(config, {"sgld.steps": horizon})
        curves = sgld_plan(longer, n=n, parameters=parameters).curves(quantity)
        if wanted is not None and curves and wanted not in curves:
            raise InputError(
                f"plan.bound is {wanted!r}, which gives no {quantity} before this run; choose one "
                f"of {', '.join(curves)}"
            )
        chosen = [x for name, x in curves.items() if wanted in (None, name)]
        tightest = np.fmin.reduce([np.full(horizon, np.inf), *chosen])
        if tightest[0] > amount:
            raise InputError(
                f"no number of steps meets {quantity} {amount:g}: one step already gives "
                f"{tightest[0]:.4g}. Raise sgld.noise_std or the budget, or solve for the noise"
            )
        if tightest[-1] > amount:
            return int(np.argmax(tightest > amount))
        if horizon >= MOST_STEPS:
            raise InputError(
                f"the budget sets no limit on the steps: after {horizon:,} the {quantity} is only "
                f"{tightest[-1]:.4g} of {amount:g}. Choose sgld.steps, and solve for the noise"
            )
        # With constant rates the information grows as the steps do, and the gap as their root.
        room = min(1e3, amount / max(tightest[-1], 1e-300)) ** (2 if quantity == "gap" else 1)
        horizon = min(MOST_STEPS, math.ceil(horizon * max(2, 1.1 * room)))


def _report(config: Config, n: int, parameters: int) -> Report:
    ledger = sgld_plan(config, n=n, parameters=parameters).ledger()
    report = build_report(Tally(ledger), n=n, loss=ZERO_ONE, unevaluated="")
    a_priori = {record.name for record in RECORDS if record.kind == "a_priori"}
    return dataclasses.replace(
        report,
        bounds={name: x for name, x in report.bounds.items() if name in a_priori},
        unavailable={name: x for name, x in report.unavailable.items() if name in a_priori},
        notes=(_NOTE, *[_PICKED.format(config.candidates)] * (config.candidates > 1)),
    )


def plan_training(config: Config) -> TrainingPlan:
    """The a priori bounds of a config's SGLD run, without training.

    With `plan.gap` or `plan.information`, first solve for the least multiple of the noise or, with
    `plan.solve` set to steps, for the most steps that stay within that budget.

    Args:
        config: the settings, from `load_config`.

    Returns:
        The bounds, with the settings that give them.

    Examples:
        >>> sizes = {"data.train_size": 10_000, "plan.parameters": 100, "sgld.steps": 50}
        >>> config = itgen.runs.load_config(sizes, {"sgld.lr": 0.5, "plan.gap": 0.05})
        >>> bounds = itgen.studies.plan_training(config).report.bounds
        >>> round(min(bound.gap for bound in bounds.values()), 3)
        0.05
    """
    plan, (size, difficulty, parameters) = config.plan, _sizes(config)
    n = size - start_examples(config, size)
    quantity: Literal["gap", "information"] = "gap" if plan.gap is not None else "information"
    amount = plan.gap or plan.information
    changes: dict[str, Any] = {}

    def resolved(*settings: Mapping[str, Any]) -> Config:
        given = load_config(config, *settings)
        return resolve_sgld(given, n=size, difficulty=difficulty, parameters=parameters)

    if amount is not None and plan.solve == "noise":
        budget = {"kind": "budget", quantity: amount, "shape": _noise_shape(config)}
        if config.sgld.inverse_temperature is not None:
            changes["sgld.inverse_temperature"] = None
        solved = resolved(changes, {"sgld.noise_std": budget | {"bound": plan.bound}})
        changes["sgld.noise_std"] = solved.sgld.noise_std
    elif amount is not None:
        start = resolved()
        changes["sgld.steps"] = _most_steps(start, quantity, amount, n, parameters)
        # Left unsaid, a default, a budget or a cosine would follow the new number of steps.
        for key in ("lr", "noise_std"):
            value, given = getattr(start.sgld, key), getattr(config.sgld, key)
            if value != given:
                changes[f"sgld.{key}"] = value
        if start.sgld.momentum != (config.sgld.momentum or 0):
            changes["sgld.momentum"] = start.sgld.momentum
    final = resolved(changes)
    convex = None
    if plan.radius and plan.lipschitz and plan.sub_gaussian and final.sgld.steps:
        convex = convex_schedule(
            radius=plan.radius,
            lipschitz=plan.lipschitz,
            sub_gaussian=plan.sub_gaussian,
            steps=final.sgld.steps,
            parameters=parameters,
            n=n,
        )
    return TrainingPlan(
        config=final,
        parameters=parameters,
        changes=changes,
        report=_report(final, n, parameters),
        convex=convex,
    )
