"""Saving a certified run, at any batch, and taking it up again."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from itgen.errors import InputError
from itgen.sgld.certifier.run import CertifiedRun
from itgen.sgld.certifier.setting import Setting

FORMAT = 1


def save_run(run: CertifiedRun) -> dict[str, Any]:
    """All but the model and the optimizer. Within a step, every rank must call it."""
    setting = run.setting
    run.audit()
    if run.turn:
        run.contributions.pool(setting.levels.smoothing)
    state = {
        "format": FORMAT,
        "setting": setting.state_dict(),
        "turn": run.turn,
        "ranks": setting.ranks.size,
    }
    return copy.deepcopy(state) | {
        "contributions": run.contributions.state_dict(),
        "average": run.average.state_dict(),
        "isolation": run.isolation.state_dict(),
    }


def check_state(setting: Setting, state: Any) -> None:
    if not (isinstance(state, Mapping) and "contributions" in state):
        raise InputError("this is not the state of a certifier; load what its state_dict gave")
    if state["format"] > FORMAT:
        raise InputError(f"this state has format {state['format']}; upgrade itgen to read it")
    setting.check_state(state["setting"])
    trained = sum(p.numel() for group in setting.release.trainable() for p in group)
    if (saved := state["contributions"]["rows"].shape[1]) != trained:
        raise InputError(f"this state is of {saved:,} trained weights, but there are {trained:,}")
    if state["turn"] and state["ranks"] != setting.ranks.size:
        raise InputError(
            f"this state was saved within a step, on {state['ranks']} processes; resume it on as "
            "many, or use a state from the end of a step"
        )


def load_run(
    setting: Setting, state: Mapping[str, Any], rehearse: Callable[[Any], None] | None = None
) -> CertifiedRun:
    """The run that `state` describes. Call `check_state` first."""
    setting.load_state_dict(state["setting"])
    run = CertifiedRun(setting, rehearse)
    run.turn = state["turn"]
    run.contributions.load_state_dict(state["contributions"])
    run.average.load_state_dict(state["average"])
    run.isolation.load_state_dict(state["isolation"])
    return run
