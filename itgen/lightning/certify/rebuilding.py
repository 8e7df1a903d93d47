"""Whether `load_from_checkpoint` would give the function that is certified."""

from collections.abc import Mapping
from typing import Any

import torch

from itgen.core import guards
from itgen.core.calling import is_users, leaves
from itgen.core.examples import like_of
from itgen.core.torch_streams import seeded_globals
from itgen.models.copying import same_outputs
from itgen.sgld.certifier import unsaved
from itgen.sgld.certifier.evaluation import EvaluatedView

_LOST = (
    "The module's predictions read {names}, which no checkpoint holds, and which {how}. {then} "
    "module that is loaded from a checkpoint is another function, and THE CERTIFICATE IS NOT ABOUT "
    f"IT; predictor() is still covered. {unsaved.ADVICE}"
)
_OTHER_FUNCTION = (
    "A module that is built from its saved hyperparameters and given the same weights predicts "
    "differently. So load_from_checkpoint gives another function, and THE CERTIFICATE IS NOT ABOUT "
    "IT unless you restore the rest; predictor() is still covered. Call save_hyperparameters() in "
    "__init__, and keep what setup() or your script assigns in a buffer, with register_buffer."
)
# Fewer numbers than this are too often constants that were typed in.
_FEWEST_UNCONFIRMED = 16


def rebuilding_warnings(module: Any, view: EvaluatedView) -> list[str]:
    """Call it with the module in evaluation mode, and with shaken weights."""
    suspects, twin = view.unsaved_tensors(), _rebuilt(module)
    return _lost_tensors(suspects, twin) or [_OTHER_FUNCTION] * _differs(module, twin, view)


def _lost_tensors(suspects: Mapping[str, unsaved.Array], twin: Any) -> list[str]:
    """A warning, unless the twin has the same `suspects`."""
    rebuilt = unsaved.digests(unsaved.unsaved(twin)) if suspects and twin is not None else {}
    if not set(suspects) <= set(rebuilt):
        names = [
            name for name, x in suspects.items() if x.reshape(-1).shape[0] >= _FEWEST_UNCONFIRMED
        ]
        how, then = "may have been drawn at random", "Unless you restore the same values, a"
    else:
        names = [name for name, own in unsaved.digests(suspects).items() if own != rebuilt[name]]
        how, then = "is different each time that the module is built", "So a"
    listed = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
    return [_LOST.format(names=listed, how=how, then=then)] * bool(names)


def _differs(module: Any, twin: Any, view: EvaluatedView) -> bool:
    """False also if the twin fails, as loading then would, or if a hook may restore the rest."""
    if twin is None or is_users(module.on_load_checkpoint):
        return False
    like = like_of(module)
    try:
        twin.to(like.device, *[like.dtype] * (like.dtype == torch.float64))
        twin.load_state_dict(module.state_dict())
        with guards.evaluation_mode(twin):
            probe = view.fixed_probe()
            return not same_outputs(probe(None), probe(twin))
    except Exception:  # The user's forward may fail in any way.
        return False


def _rebuilt(module: Any) -> Any:
    """None if it needs more than plain hyperparameters, which its constructor might change."""
    settings = dict(module.hparams)
    parts = (
        x for leaf in leaves(settings) for x in (leaf if type(leaf) in (list, tuple) else [leaf])
    )
    if not all(isinstance(x, str | int | float | None) for x in parts):
        return None
    try:
        # It may share layers with the module, and initialize them again.
        with (
            guards.trial_weights(module, list(module.parameters()), shake=0),
            guards.evaluation_mode(module),
            seeded_globals(0, "rebuilt module"),
        ):
            twin = type(module)(**settings)
            twin.configure_model()
            return twin
    except Exception:  # The user's constructor may fail in any way.
        return None
