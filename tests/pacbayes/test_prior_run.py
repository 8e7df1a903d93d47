"""A prior from another run, on a file that holds its rows in another form."""

import shutil

import numpy as np
import pandas as pd
import pytest

from itgen.data.overlap import Sketch, Values
from itgen.errors import InputError
from itgen.runs import load_config, run_pacbayes
from tests.helpers import ROOT

QUICK = {
    "data.target": "label",
    "trainer.progress": False,
    "pacbayes.hidden": [],
    "pacbayes.prior_fraction": 0,
    "pacbayes.steps": 1,
}
NAMES = [f"c{k}" for k in range(24)]
RANDOM = np.random.default_rng(0)
ALL = pd.DataFrame(RANDOM.normal(size=(1200, 24)).round(4), columns=NAMES)
ALL["label"] = RANDOM.choice(["a", "b"], len(ALL))
EDITS = {
    "added": lambda t: t.assign(ratio=t.c0 * t.c1),
    "renamed": lambda t: t.rename(columns={"c0": "age"}),
    "dropped": lambda t: t.drop(columns=NAMES[12:]),
    "rounded": lambda t: t.round(1),
    "rescaled": lambda t: t.assign(**(t[NAMES] * 2.54 + 3)),
    "standardized": lambda t: t.assign(**((t[NAMES] - t[NAMES].mean()) / t[NAMES].std())),
    "recoded": lambda t: t.assign(label=t.label.map({"a": 1, "b": 0})),
    "one column replaced": lambda t: t.assign(c3=t.c4 * t.c5),
}


def run(folder, table, prior=None, **settings):
    folder.mkdir(exist_ok=True)
    table.to_csv(folder / "rows.csv", index=False)
    given = {"data.path": str(folder / "rows.csv"), "pacbayes.prior_run": prior and str(prior.path)}
    given |= {f"pacbayes.{key}": value for key, value in settings.items()}
    return run_pacbayes(load_config(QUICK, given), folder / "run")


@pytest.fixture(scope="module")
def prior(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prior")
    stored = run(folder, ALL[:400])
    (folder / "rows.csv").unlink()
    return stored


@pytest.mark.slow
@pytest.mark.parametrize("rows", [slice(400), slice(300, 700)], ids=["all", "a quarter"])
@pytest.mark.parametrize("edit", EDITS)
def test_edited_copies_are_refused_whatever_the_user_says(tmp_path, prior, edit, rows):
    with pytest.raises(InputError, match=r"saw about \d+ of these"):
        run(tmp_path, EDITS[edit](ALL[rows]), prior, independent_prior=True)


def test_columns_under_each_others_names_are_matched_by_their_values(tmp_path, prior):
    with pytest.raises(InputError, match="saw about"):
        run(tmp_path, ALL[:400].set_axis([*NAMES[1:], "c0", "label"], axis=1), prior)


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["added", "rounded"])
def test_a_few_copies_are_too_few_to_prove_but_are_not_ruled_out(tmp_path, prior, edit):
    with pytest.raises(InputError, match="cannot rule out"):
        run(tmp_path, EDITS[edit](ALL[395:800]), prior)


def test_separate_rows_need_no_word_and_the_first_prior_is_remembered(tmp_path, prior):
    second = run(tmp_path / "second", EDITS["added"](ALL[400:800]), prior)
    assert second.result()["n"] == second.result()["data"]["train_size"]
    with pytest.raises(InputError, match="saw about"):
        run(tmp_path / "third", EDITS["rounded"](ALL[:400]), second)


def test_a_prior_that_kept_only_ids_needs_the_users_word(tmp_path):
    stored = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "stored")
    table = pd.read_csv(stored / "rows.csv")
    table.assign(more=np.arange(len(table)) % 3).to_csv(tmp_path / "rows.csv", index=False)
    old = stored / "comparison" / "pacbayes"
    settings = {"data.path": str(tmp_path / "rows.csv"), "pacbayes.prior_run": str(old)}
    with pytest.raises(InputError, match="independent_prior=true"):
        run_pacbayes(load_config(old / "config.yaml", settings), tmp_path / "new")


@pytest.mark.slow
@pytest.mark.parametrize("columns", [1, 2, 5])
@pytest.mark.parametrize("kind", ["normal", "counts", "one value in all"])
def test_separate_rows_in_few_columns_are_neither_accused_nor_cleared(columns, kind):
    random = np.random.default_rng(1)
    for size in (40, 256, 2000):
        table = random.normal(size=(2, size, columns))
        if kind != "normal":
            table = table.round() if kind == "counts" else table[..., :1].repeat(columns, 2)
        sketch = Sketch.of(Values([table[0]]), seen=slice(None), cleared=np.arange(0))
        assert sketch.copies(Values([table[1]]), np.arange(size)) == 0
        assert not sketch.rules_out(Values([table[1]]), np.arange(size))
