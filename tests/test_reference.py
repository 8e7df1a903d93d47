"""Every public name is in the API reference, with its arguments, its result and an example."""

import dataclasses
import doctest
import importlib
import inspect
import re

import pytest
import torch
import yaml

from itgen.config.loading import KEYS
from tests.helpers import ROOT
from tests.test_public_names import MODULES

PAGES = {p.stem: p.read_text(encoding="utf-8") for p in (ROOT / "docs/reference").glob("*.md")}
REFERENCE = "\n".join(PAGES.values())
IMPORTS = re.search(r"```python\n(.*?)```", PAGES["index"], re.S)[1]
PLUGINS = yaml.safe_load((ROOT / "mkdocs.yml").read_text(encoding="utf-8"))["plugins"]
FILTERS = PLUGINS[-1]["mkdocstrings"]["handlers"]["python"]["options"]["filters"]
HIDDEN = re.compile("|".join(pattern.removeprefix("!") for pattern in FILTERS))


def exports():
    for module in (importlib.import_module(f"itgen{suffix}") for suffix in MODULES):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


EXPORTS = dict(exports())
# What is exported twice goes by its first name.
FIRST = {value: name for name, value in reversed(EXPORTS.items())}
NAMES = sorted(FIRST.values())


def members(value):
    """The methods and properties that the reference shows."""
    own = [c for c in reversed(getattr(value, "__mro__", ())) if c.__module__.startswith("itgen")]
    found = {key: getattr(x, "__func__", x) for c in own for key, x in vars(c).items()}
    return {
        key: x
        for key, x in found.items()
        if not HIDDEN.search(key)
        and (isinstance(x, property) or inspect.isfunction(x))
        and inspect.unwrap(getattr(x, "fget", x)).__module__.startswith("itgen")
    }


def docstring(value):
    """Its own: neither an inherited one, nor the signature that a dataclass makes up."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if text.startswith(f"{getattr(value, '__name__', '')}(") else text


def section(text, title):
    return "".join(re.findall(rf"^{title}:\n((?:    .*\n|\n)+)", text + "\n", re.M))


def entries(text, title):
    return set(re.findall(r"^    \*?(\w+): \S", section(text, title), re.M))


def arguments(value):
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return set()
    return set(inspect.signature(value).parameters) - {"self", "cls"}


def faults(value):
    if not (text := docstring(value)):
        return ["no docstring"]
    if isinstance(value, property):
        return []
    wanted, described = arguments(value), entries(text, "Args")
    found = [f"no such argument: {name}" for name in sorted(described - wanted)]
    if dataclasses.is_dataclass(value):
        # A config key has its line of --help, which the reference shows in a table.
        described |= {f.name for f in dataclasses.fields(value) if f in KEYS.values()}
        described |= entries(text, "Attributes")
    if twin := re.search(r"arguments and methods are those of `(.+?)`", text):
        described |= entries(docstring(EXPORTS[twin[1]]), "Args")
    found += [f"undocumented argument: {name}" for name in sorted(wanted - described)]
    returns = inspect.isfunction(value) and inspect.signature(value).return_annotation is not None
    return found + ["undocumented result"] * (returns and not section(text, "(?:Returns|Yields)"))


def test_faults_are_found():
    def sloppy(rows, *, seed) -> int:
        """Count.

        Args:
            rows: the rows.
            size: an argument that has gone.
        """

    @dataclasses.dataclass
    class Bare:
        value: float

    expected = ["no such argument: size", "undocumented argument: seed", "undocumented result"]
    assert faults(sloppy) == expected
    assert faults(Bare) == ["no docstring"]


def test_the_reference_lists_every_public_name_once():
    listed = re.findall(r"^::: (\S+)$", REFERENCE, re.M)
    assert sorted(listed) == sorted([*NAMES, "itgen.theory.pacbayes"])
    assert not [name for name in EXPORTS.keys() - NAMES if f"`{name}`" not in REFERENCE]


def test_the_reference_lists_every_section_of_a_config():
    listed = re.findall(r"^<!-- keys ?(\w*) -->$", PAGES["config"], re.M)
    assert set(listed) == {key.rpartition(".")[0] for key in KEYS}


@pytest.mark.parametrize("name", NAMES)
def test_arguments_result_and_example_are_documented(name):
    value = EXPORTS[name]
    assert faults(value) == []
    examples = section(docstring(value), "Examples")
    assert ">>> " in examples
    if ".unified." in name:  # Its methods are shown with its twin.
        return
    for key, member in members(value).items():
        assert faults(member) == [], key
        assert re.search(rf"\.{key}\b", examples + section(docstring(member), "Examples")), key


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failures = []
    for part in (EXPORTS[name], *members(EXPORTS[name]).values()):
        exec(IMPORTS, namespace := {"__name__": "example"})
        example = doctest.DocTestParser().get_doctest(docstring(part), namespace, name, None, 0)
        runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            runner.run(example, out=failures.append)
    assert not failures, "\n".join(failures)
