"""Whether `load_from_checkpoint` would give the module's tensors that no checkpoint holds."""

from collections.abc import Mapping
from typing import Any

from itgen.core import guards
from itgen.core.calling import leaves
from itgen.core.torch_streams import seeded_globals
from itgen.sgld.certifier import unsaved

_LOST = (
    "The module's predictions read {names}, which no checkpoint holds, and which {how}. {then} "
    "module that is loaded from a checkpoint is another function, and THE CERTIFICATE IS NOT ABOUT "
    f"IT; predictor() is still covered. {unsaved.ADVICE}"
)
# Fewer numbers than this are too often constants that were typed in.
_FEWEST_UNCONFIRMED = 16


def lost_tensors(module: Any, suspects: Mapping[str, unsaved.Array]) -> list[str]:
    """A warning, unless a module that is built anew has the same `suspects`."""
    if not suspects:
        return []
    if (rebuilt := _rebuilt_digests(module)) is None or not set(suspects) <= set(rebuilt):
        names = [
            name for name, x in suspects.items() if x.reshape(-1).shape[0] >= _FEWEST_UNCONFIRMED
        ]
        how, then = "may have been drawn at random", "Unless you restore the same values, a"
    else:
        names = [name for name, own in unsaved.digests(suspects).items() if own != rebuilt[name]]
        how, then = "is different each time that the module is built", "So a"
    listed = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
    return [_LOST.format(names=listed, how=how, then=then)] * bool(names)


def _rebuilt_digests(module: Any) -> dict[str, str] | None:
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
            return unsaved.digests(unsaved.unsaved(type(module)(**settings)))
    except Exception:  # The user's constructor may fail in any way.
        return None
