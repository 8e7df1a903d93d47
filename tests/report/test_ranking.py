"""Every certificate on a page is ranked, and paid for once."""

import functools
import itertools
import json
import shutil
from decimal import Decimal
from pathlib import Path

import pytest

from itgen.report.ranking import rank
from itgen.report.reading import read_runs
from itgen.runs import RunFolder

pytestmark = pytest.mark.slow

RISK = "bounds.certificate.risk"


def result(path):
    return json.loads((path / "result.json").read_text())


def change(path, **fields):
    (path / "result.json").write_text(json.dumps(result(path) | fields))


def probability(*paths):
    return rank(read_runs(paths)).confidence


@pytest.fixture
def copied(sweep, tmp_path):
    return shutil.copytree(sweep, tmp_path / "sweep")


def test_any_mix_pays_for_each_search_once_and_ranks_all(
    comparison, sweep, edited, tmp_path, monkeypatch
):
    parse = functools.cache(lambda path, read=RunFolder.config: read(RunFolder(path)))
    monkeypatch.setattr(RunFolder, "config", lambda run: parse(run.path))  # for speed
    own = edited("sgld", {RISK: 0.4321, "delta": 0.02, "bounds.certificate.delta": 0.02})
    (link := tmp_path / "link").symlink_to(sweep / "runs" / "002")
    parts = [comparison / name for name in ("sgld", "pacbayes", "held-out")]
    # Each folder, with the search that it costs in percent, and the runs that it shows.
    folders = {
        comparison: (15, parts),
        parts[1]: (15, parts[1:2]),
        sweep: (4, [sweep]),
        link: (4, [link]),
        own: (2, [own]),
    } | {path: (4, [path]) for path in (sweep / "runs").iterdir()}
    mixes = [*itertools.combinations_with_replacement(folders, 2), [*folders], [*folders][::-1]]
    for mix in mixes:
        ranking = rank(read_runs(mix))
        assert ranking.confidence == 100 - sum({folders[path][0] for path in mix}), mix
        risks = {result(x)["bounds"]["certificate"]["risk"] for p in mix for x in folders[p][1]}
        assert [run.result.certificate.risk for run in ranking.runs] == sorted(risks), mix


def test_a_sweep_wins_beside_a_comparison(comparison, copied, words):
    stored = result(copied)
    stored["bounds"]["certificate"]["risk"] = stored["runs"][stored["best"]]["certificate"] = 0.001
    change(copied, **stored)
    page = words(comparison, copied)
    assert (
        "SGLD sweep gives the tightest guarantee: with probability 81%, an error of at most 0.1%"
        in page.text
    )
    assert (
        "the tightest of 6 certificates, joined by a union bound at a total δ of 0.19" in page.text
    )
    assert json.loads(page.files["bounds.json"])["probability"] == 0.81


def test_the_runs_of_a_sweep_give_its_own_guarantee(sweep, words):
    headlines = {
        words(*mix).text.partition("guarantee: ")[2].partition(" on new examples")[0]
        for mix in ([sweep], list((sweep / "runs").iterdir()), [sweep, *(sweep / "runs").iterdir()])
    }
    (headline,) = headlines
    assert headline.startswith("with probability 96%, an error of at most")


def test_one_part_of_a_comparison_pays_for_all_that_it_was_picked_from(comparison, words):
    page = words(comparison / "pacbayes")
    assert "gives a guarantee: with probability 85%" in page.text
    assert "all of them count, though this page shows 1" in page.text


def test_copies_are_paid_for_once(comparison, sweep, copied, edited, tmp_path):
    loose = shutil.copytree(sweep / "runs" / "001", tmp_path / "loose")
    assert probability(sweep, copied, loose, copied / "runs" / "003") == 96
    assert probability(loose, sweep / "runs" / "001", sweep / "runs" / "002") == 96
    assert probability(edited("sgld"), comparison) == 85
    assert len(read_runs([edited("sgld"), comparison])) == 3


def test_an_unfinished_sweep_is_still_one_search(copied):
    (copied / "result.json").unlink()
    assert probability(*(copied / "runs").iterdir()) == 96
    extra = shutil.copytree(copied / "runs" / "001", copied / "runs" / "004")
    change(extra, steps=3)
    assert probability(*(copied / "runs").iterdir()) == 92


def test_a_run_that_the_sweep_does_not_list_pays_for_itself(copied, edited):
    change(copied / "runs" / "001", steps=3)
    assert probability(copied, copied / "runs" / "001") == 92
    assert probability(copied, edited("sgld", name="sweep/runs/mine")) == 91


def test_equal_numbers_of_candidates_do_not_make_one_search(edited):
    runs = [edited("sgld", {"candidates": 2, RISK: x}, name=str(x)) for x in (0.2, 0.3)]
    assert probability(*runs) == 90


def test_a_part_that_was_run_again_at_another_delta_pays_for_itself(comparison, tmp_path):
    copy = shutil.copytree(comparison, tmp_path / "copy")
    change(copy / "sgld", delta=0.1)
    assert probability(copy) == 75


def test_the_released_comparisons_gave_each_part_the_whole_delta():
    stored = Path(__file__).parents[1] / "fixtures" / "format-1" / "comparison"
    delta = Decimal(repr(result(stored / "sgld")["delta"]))
    assert probability(stored) == probability(stored, stored / "sgld") == 100 - 300 * delta


def test_a_study_of_the_gap_costs_nothing(gap_study, sweep):
    assert probability(gap_study, sweep) == 96
