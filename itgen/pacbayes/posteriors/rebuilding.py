"""Noticing a state that is loaded into a model which was built otherwise, and so predicts so."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from itgen.errors import warn
from itgen.sgld.certifier import unsaved

_SETTINGS = ("input_scale", "posterior")
_OTHER_MODEL = "so THE SAVED MODEL'S CERTIFICATE IS NOT ABOUT THIS ONE."


def unsaved_tensors(module: nn.Module) -> tuple[tuple[str, str], ...]:
    """The name and the digest of each. Take them before the module has run and cached anything."""
    return tuple(unsaved.digests(unsaved.unsaved(module)).items())


def describe(settings: Mapping[str, Any], tensors: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """What the predictions depend on beside the `state_dict`.

    Names are keys and all values are numbers, so that `assert_close` still compares two states.
    """
    listed = {name: [settings[name]] for name in _SETTINGS if name in settings}
    # True and 1.0 are the label 1.
    listed["classes"] = [int(x) if _is_whole(x) else x for x in settings["classes"]]
    places = {name: {str(x): k for k, x in enumerate(own)} for name, own in listed.items()}
    return places | {"tensors": {name: int(digest[:12], 16) for name, digest in tensors}}


def _is_whole(label: Any) -> bool:
    return isinstance(label, int | float) and label % 1 == 0


def warn_of_differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Both are from `describe`, but an older state has nothing `saved`."""
    # Other names for the classes are the user's own translation.
    moved = any(own["classes"].get(x, k) != k for x, k in saved.get("classes", {}).items())
    for name in (*_SETTINGS, *["classes"] * moved):
        if name in saved and name in own and saved[name] != own[name]:
            old, new = (", ".join(values[name]) for values in (saved, own))
            warn(f"The state was saved with {name} {old}, and not {new}, {_OTHER_MODEL}")
    earlier = saved.get("tensors", {})
    if other := [name for name, x in own["tensors"].items() if earlier.get(name, x) != x]:
        warn(
            f"This model has other values in {', '.join(other[:3])} than the saved one, since no "
            f"state_dict holds them. Its predictions may read them, {_OTHER_MODEL} {unsaved.ADVICE}"
        )
