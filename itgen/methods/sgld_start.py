"""A learned start for SGLD: trained without noise, on rows that the bounds then leave out."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from itgen.config.schema import Config
from itgen.core import guards, provenance
from itgen.core.examples import Examples
from itgen.core.groups import Grouping
from itgen.core.samplers import set_aside
from itgen.core.training_loss import ExampleLoss
from itgen.data import Rows
from itgen.errors import InputError
from itgen.methods.problem import as_dataset, independent
from itgen.methods.sgld_settings import start_examples
from itgen.models.training import train_plainly
from itgen.tasks import Task

_CHUNK_SIZE = 256


@dataclass(frozen=True, kw_only=True)
class Start:
    """What a run has from outside its examples: rows that steer it, and perhaps its weights."""

    outside: Rows | None
    weights: dict[str, Tensor] | None = None


def divide(config: Config, rows: Rows) -> tuple[Rows | None, Rows]:
    """The start's rows and the certified ones. A PAC-Bayes prior of that share gets the same."""
    if not config.sgld.start_fraction:
        return None, rows
    n, grouping = independent(rows), Grouping.of(rows.groups, len(rows))
    parts = set_aside(n, start_examples(config, n), seed=config.seed)
    own, rest = (rows.take(x if grouping is None else grouping.rows_of(x)) for x in parts)
    return own, rest


def positions_in(whole: Rows, config: Config) -> np.ndarray:
    """Where each certified row stands among all the training rows."""
    numbered = Rows(np.zeros(len(whole)), whole.targets, np.arange(len(whole)), groups=whole.groups)
    return divide(config, numbered)[1].ids


def start_warnings(network: nn.Module, task: Task, rows: Rows) -> list[str]:
    """A warning if the weights already know these rows."""
    if (grouping := Grouping.of(rows.groups, len(rows))) is not None:
        rows = rows.take(grouping.one_row_each())
    examples = Examples(as_dataset(rows))
    return guards.check_start(network, examples, ExampleLoss(task.loss), _CHUNK_SIZE)


def learn_start(
    network: nn.Module, config: Config, task: Task, own: Rows, certified: Rows
) -> list[str]:
    """Train `network` on its `own` rows. Returns warnings about the weights that it came with."""
    guards.check_layers(network)
    warnings = []
    if config.model.factory is not None and not config.sgld.independent_start:
        if provenance.was_trained(list(network.parameters())):
            raise InputError(
                "model.factory returns weights that an earlier run trained; build a new model, or "
                "set sgld.independent_start=true if they never saw these rows"
            )
        warnings = start_warnings(network, task, certified)
    weights = task.class_weights
    train_plainly(network, config.model, own, task.loss, seed=config.seed, class_weights=weights)
    return warnings


def outside_rows(config: Config, start: Rows | None, reserved: Rows | None) -> Rows | None:
    """Those that steer the steps: the start's; or, to precondition without one, the reserved."""
    if start is not None or config.sgld.precondition == "none":
        return start
    if reserved is None:
        raise InputError(
            "sgld.precondition measures its factors on rows that the bounds leave out; set "
            "data.reserved or sgld.start_fraction"
        )
    return reserved
