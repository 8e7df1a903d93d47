"""Which settings a resumed run may change."""

from collections.abc import Collection
from typing import Any

from itgen.config.loading import flatten, load_config
from itgen.config.schema import Config
from itgen.errors import InputError
from itgen.models.config import DIGEST

# Where the data lies may change, since its content is checked by its fingerprint.
PATHS = ("root", "path", "test_path")


def counted_settings(
    config: Config, sections: Collection[str], *, free: Collection[str]
) -> dict[str, Any]:
    """The settings of these sections that shape the results, but for those named in `free`."""

    def counted(section: str, name: str) -> bool:
        if section == "data" and str(getattr(config.data, name)).endswith(".npy"):
            return False  # a path too, to a file of labels or groups
        if name == "backbone" and (config.features.revision or "").startswith(DIGEST):
            return False  # a folder, which is known by its digest
        if section == "trainer":
            return name == "precision"
        return not section or (section in sections and name not in (*free, *PATHS, "rules"))

    return {key: x for key, x in flatten(config).items() if counted(*key.rpartition(".")[::2])}


def _completed(given: Any, stored: Any) -> Any:
    """A schedule as it was given, with the horizon that the run began with."""
    if (
        isinstance(given, dict)
        and isinstance(stored, dict)
        and given.get("kind") == stored.get("kind")
    ):
        return stored | {key: _completed(value, stored.get(key)) for key, value in given.items()}
    return given


def inherit(config: Config, stored: Config) -> Config:
    """`config`, with what it leaves to be derived taken from the stored run."""
    old, defaults = flatten(stored), flatten(Config())
    settings = {
        key: old[key] if value is None and defaults[key] is None else _completed(value, old[key])
        for key, value in flatten(config).items()
    }
    return with_rules_of(load_config(settings), stored)


def with_rules_of(config: Config, stored: Config) -> Config:
    """`config`, reading its data as the stored run did. One that names no rules had the first."""
    if config.features.revision is None and config.features.backbone == stored.features.backbone:
        config = load_config(config, {"features.revision": stored.features.revision})
    return load_config(config, {"data.rules": stored.data.rules or 1})


def check_unchanged(config: Config, stored: Config, sections: tuple[str, ...]) -> None:
    old = flatten(stored)
    for key, value in counted_settings(config, sections, free=("steps", "evaluate_every")).items():
        if value != old[key]:
            raise InputError(
                f"cannot resume with {key}={value!r}: the steps so far were counted with "
                f"{old[key]!r}. Leave the setting out, or start a new run in another --out"
            )
