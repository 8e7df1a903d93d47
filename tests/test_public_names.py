"""Released names stay. `python tests/test_public_names.py` prints the lines to add for new ones."""

import importlib
import inspect
from pathlib import Path

from itgen import schedules
from itgen.config.loading import KEYS

PINNED = Path(__file__).parent / "fixtures" / "public-names.txt"
MODULES = ["", ".schedules", ".theory", ".theory.pacbayes", ".data", ".models", ".pacbayes"]
MODULES += [".lightning", ".lightning.unified", ".runs", ".studies", ".report", ".cli"]
MODULES += [".estimators"]


def arguments(function):
    """Positional arguments in their order; keyword-only ones each by itself, so more may come."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return [""]
    positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY and p.name != "self"]
    keywords = [f"({p.name}=)" for p in parameters if p.kind == p.KEYWORD_ONLY]
    return [f"({', '.join(positional)})", *keywords]


def public_names():
    yield from (f"config {key}" for key in KEYS)
    for module in (importlib.import_module(f"itgen{suffix}") for suffix in MODULES):
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            # A config section's arguments are its keys, which are listed above.
            described = callable(value) and not name.endswith("Config")
            yield from (label + form for form in (arguments(value) if described else [""]))
            own = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("itgen")]
            for key, member in (item for c in own for item in vars(c).items()):
                if not key.startswith(("_", "on_")) and inspect.isfunction(member):
                    yield from (f"{label}.{key}{form}" for form in arguments(member))
                elif not key.startswith("_") and isinstance(member, property | classmethod):
                    yield f"{label}.{key}"


def keyword_forms():
    """The schedules' arguments were once keyword-only, and those calls must still work."""
    for name in schedules.__all__:
        label = f"itgen.schedules.{name}"
        yield f"{label}()"
        for p in inspect.signature(getattr(schedules, name)).parameters.values():
            if p.kind == p.POSITIONAL_OR_KEYWORD:
                yield f"{label}({p.name}=)"


def test_no_public_name_is_lost_and_none_slips_in():
    pinned, names = set(PINNED.read_text().splitlines()), set(public_names())
    assert not names - pinned
    assert pinned - names <= set(keyword_forms())


if __name__ == "__main__":
    print(*sorted(set(public_names()) - set(PINNED.read_text().splitlines())), sep="\n")
