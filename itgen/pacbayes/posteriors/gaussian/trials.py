"""Trials of a user's network: whether it treats each row by itself, and whether it knows them."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from itgen.core import guards, provenance
from itgen.core.calling import scores
from itgen.core.examples import Examples
from itgen.core.groups import Grouping
from itgen.core.guards.mixing import TRIAL_ROWS, outputs_of
from itgen.core.guards.probes import PROBE_ROWS
from itgen.core.guards.randomness import find_randomness, steadied
from itgen.core.training_loss import ExampleLoss
from itgen.data import Rows
from itgen.errors import InputError
from itgen.pacbayes.independence import Independence
from itgen.pacbayes.posteriors.base import Embedded, Posterior, prior_sums, set_by_hand
from itgen.pacbayes.posteriors.gaussian.network import GaussianNetwork
from itgen.pacbayes.posteriors.gaussian.prior import Logits, cross_entropy
from itgen.pacbayes.records import Inputs, Records, table_of
from itgen.pacbayes.rows import embed_rows

_BATCH_SIZE = 256
_REMEDY = (
    "Start from new weights, and let learn_prior (in a config, pacbayes.prior_fraction) train them "
    "on rows that it sets aside. If the weights never saw these rows or their groups, as with a "
    "model that was pretrained on other data, set independent_prior=True"
)
_TRAINED = (
    "itgen trained the weights of this network, perhaps on these very rows, which would make the "
    f"certificate false. {_REMEDY}, or give model.exclude the ids of the rows that they saw"
)
_SAME_ROWS = (
    "SGLD trained the weights of this network on these very rows, so they can be no prior for "
    "them; start from new weights"
)
_KNOWS = (
    "The network's initial weights already beat chance on these rows, or it calls a layer that is "
    "no part of it and cannot be checked. If those weights were trained or picked on any of the "
    f"rows, by any optimizer, THE BOUNDS DO NOT HOLD. {_REMEDY}."
)


def _examples(features: Inputs, targets: Tensor) -> Examples:
    if isinstance(features, Records):
        return features.examples()
    return Examples(TensorDataset(features, targets))


def _trial_copy(model: GaussianNetwork) -> nn.Module:
    """It returns bare scores, since the guards cannot look into every object that holds them."""
    network = model.network_with({}).eval()
    network.register_forward_hook(lambda module, inputs, outputs: scores(outputs))
    return network


def check_start(model: GaussianNetwork, rows: Embedded) -> None:
    """Note whether the user's weights know these rows."""
    origin = model.origin
    if isinstance(rows.features, Tensor) and not model.seen.size:
        weights, whole = [*model.network.parameters()], _examples(rows.features, rows.targets)
        if origin.trained_start and provenance.came_from(weights, whole):
            raise InputError(_SAME_ROWS)
    # The rows of one group would make one piece of luck count many times.
    rows = rows if rows.grouping is None else rows.take(rows.grouping.one_row_each())
    network = model.network_with(model.first_weights if model.seen.size else {})
    logits = Logits(network, len(model.classes), rows.features).eval()
    examples = Examples(TensorDataset(logits.inputs, rows.targets))
    if not origin.told and len(examples) > 1:
        found = guards.check_start(logits, examples, ExampleLoss(cross_entropy), _BATCH_SIZE)
        origin.knowing_start |= bool(found)


def check_network(model: GaussianNetwork, rows: Embedded) -> None:
    """Refuse a network whose output for a row is no fixed function of that row and the weights."""
    network = _trial_copy(model)
    weights = [p for p in network.parameters() if p.is_floating_point()]
    examples, like = _examples(rows.features, rows.targets), model.shift
    few, run = (
        examples.read(examples.varied_rows(TRIAL_ROWS), like),
        functools.partial(outputs_of, network),
    )
    guards.check_layers(network)
    with guards.trial_weights(network, weights):
        guards.check_examples_stay_apart(network, examples, like, batch_size=_BATCH_SIZE)
    if find_randomness(run, few, like.device).shared:
        raise InputError(
            "the network makes one random draw for a whole batch, even in evaluation mode, so the "
            "certificate would hold for that draw only: remove it, or draw for each row"
        )
    with torch.enable_grad():
        outputs = run(few)
    producer = outputs.grad_fn
    while producer is not None and producer.name().startswith(("View", "Squeeze", "Select")):
        producer = producer.next_functions[0][0]
    if outputs.numel() == len(few) and producer and producer.name().startswith("Sigmoid"):
        raise InputError("a single output is read as a logit; take the last sigmoid off")


def check_before_learning(model: Posterior, rows: Rows) -> None:
    """The trials of a user's network, on the `rows` that its prior will not learn from."""
    if isinstance(model, GaussianNetwork) and model.origin.users_start:
        check_network(model, embedded := embed_rows(model, rows))
        check_start(model, embedded)


class NetworkIndependence(Independence):
    """Also tries the network, which is part of the prior."""

    def __init__(
        self,
        inputs: Inputs,
        targets: np.ndarray,
        ids: np.ndarray | None,
        *,
        grouping: Grouping | None,
        vouched: bool,
    ) -> None:
        super().__init__(table_of(inputs), targets, ids, vouched=vouched)
        self._rows = inputs, torch.from_numpy(targets), grouping
        self._tried: list[int] | None = None

    def check(self, model: Posterior) -> None:
        assert isinstance(model, GaussianNetwork)
        super().check(model)
        origin = model.origin
        if set_by_hand(model):
            origin.trained_start |= provenance.was_trained([*model.network.parameters()])
        if origin.trained_start and not (self.vouched or origin.told):
            raise InputError(_TRAINED)
        if origin.users_start and (sums := prior_sums(model)) != self._tried:
            inputs, targets, grouping = self._rows
            rows = Embedded(model.embed(inputs), targets.to(model.device), grouping)
            check_network(model, rows)
            check_start(model, rows)
            self._tried = sums
        if origin.users_start:
            self._check_same(
                "network", (sums, model.device, model.shift.dtype), lambda: self._outputs(model)
            )
        if origin.knowing_start and not self.vouched:
            self._warn(_KNOWS)

    def _outputs(self, model: GaussianNetwork) -> Any:
        """On some rows, with weights that are shaken alike each time."""
        network, (inputs, targets, _) = _trial_copy(model), self._rows
        rows = torch.from_numpy(self._examples.drawn_rows(PROBE_ROWS))
        examples = _examples(model.embed(inputs[rows]), targets[rows])
        weights = [p for p in network.parameters() if p.requires_grad]
        with guards.trial_weights(network, weights), steadied(0, model.device):
            return outputs_of(network, examples.read(np.arange(len(rows)), model.shift))

    def grounds(self, model: Posterior) -> str:
        known = super().grounds(model)
        if self.vouched or not model.origin.users_start:
            return known
        assumed = "it is assumed that the network's initial weights never saw these rows"
        return f"{known}, and {assumed}" if model.seen.size else assumed
