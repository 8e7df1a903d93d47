"""Checking that a copy of a model is the function that was certified."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from itgen.core import guards, provenance
from itgen.core.calling import call_model, eagerly, map_tensors, scores, tensors_in
from itgen.core.examples import Examples
from itgen.core.guards.generators import Generators
from itgen.core.guards.mixing import TRIAL_ROWS
from itgen.core.torch_streams import seeded_globals
from itgen.models.copying import calls_back, independent_copy, same_outputs
from itgen.sgld.certifier.guards import attributes
from itgen.sgld.optimizer import SGLD
from itgen.sgld.precision import full_precision

_NO_TWIN = (
    "THE BOUNDS ARE NOT ABOUT the copy that predictor() returns, since {}. Reach layers and "
    "weights only through self, in methods; or run the model itself, in evaluation mode and inside "
    "optimizer.predictor_weights()."
)


def twin_fault(
    twin: nn.Module,
    model: nn.Module,
    trained: Sequence[Tensor],
    probe: Callable[[nn.Module], list[Tensor]],
    certified: list[Tensor],
) -> str | None:
    """Why the copy does not give the `certified` outputs while the original has other weights."""
    with (
        attributes.preserved(twin),
        guards.trial_weights(model, trained),
        guards.evaluation_mode(model),
        full_precision(trained[0].device),
        calls_back(twin, model) as called,
    ):
        for parameter in trained:
            parameter.data.neg_()
        try:
            outputs = probe(twin)
        except (RuntimeError, AttributeError) as error:
            return f"it fails on its own ({error})"
    if called:
        return f"it calls the original's {type(called[0]).__name__}"
    return None if same_outputs(certified, outputs) else "it gives other outputs"


def sgld_predictor(model: nn.Module, optimizer: SGLD, rows: Examples) -> nn.Module:
    """A frozen copy with the predictor's weights; with a warning, if it is another function."""
    weights = optimizer.release.parameters()
    device = weights[0].device
    with Generators(rows.dataset, rows.collate_fn).seeded(0), seeded_globals(0, "probe"):
        inputs = rows.gather(rows.drawn_rows(TRIAL_ROWS), weights[0])[0]

    @torch.no_grad()
    def probe(module: nn.Module) -> list[Tensor]:
        with eagerly(), seeded_globals(0, "probe", device=device), full_precision(device):
            outputs = call_model(module, map_tensors(torch.clone, inputs))
        return [tensor.clone() for tensor in tensors_in(scores(outputs))]

    with attributes.preserved(model):
        with optimizer.predictor_weights(), guards.evaluation_mode(model):
            frozen = independent_copy(model).requires_grad_(False)
            certified = probe(model)
        if fault := twin_fault(frozen, model, weights, probe, certified):
            optimizer.release.warn(_NO_TWIN.format(fault))
    if optimizer.steps:
        provenance.mark_trained(frozen.parameters())
    return frozen
