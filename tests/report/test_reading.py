import numpy as np
import pytest

from itgen.errors import InputError
from itgen.report import write_report
from itgen.report.reading import read_runs
from itgen.runs import folder

pytestmark = pytest.mark.slow


@pytest.fixture
def refused(tmp_path):
    def check(runs, message):
        with pytest.raises(InputError, match=message):
            write_report(runs, tmp_path / "out")
        assert not (tmp_path / "out").exists()

    return check


def test_what_is_no_run_is_refused(refused, tmp_path):
    (tmp_path / "file").touch()
    refused([tmp_path / "nowhere"], "does not exist")
    refused([tmp_path / "file"], "is not a folder")
    refused([tmp_path], "has no result.json")
    refused([], "a list of one or more")
    refused(str(tmp_path), "a list of one or more")


def test_unfinished_runs_and_comparisons_are_refused(refused, edited, tmp_path):
    run = edited("sgld")
    refused([tmp_path], "comparison .* has not finished .pacbayes has no")
    (run / "result.json").unlink()
    refused([run], "has not finished; continue it with --resume")


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "other"},
        {"n": ...},
        {"bounds": []},
        {"bounds.certificate": ...},
        {"bounds.certificate.risk": float("nan")},
        {"bounds.certificate.risk": "0.1"},
        {"bounds.certificate.delta": ...},
        {"bounds.certificate.kind": "estimate"},
        {"bounds.pensia.kind": "guess"},
        {"test_error": 7},
        {"data": None},
        {"data.warnings": "text"},
        {"versions": 1},
    ],
    ids=str,
)
def test_a_damaged_result_is_refused(refused, edited, changes):
    refused([edited("sgld", changes)], "result.json is damaged")


@pytest.mark.parametrize("name", ["result.json", "steps.npz", "model.pt", "points.npz"])
def test_a_truncated_file_is_named(refused, edited, name):
    path = edited("sgld" if name == "steps.npz" else "held-out") / name
    path.write_bytes(path.read_bytes()[:100])
    refused([path.parent], name)


def test_arrays_of_the_wrong_shape_are_refused(refused, edited):
    sgld, held_out = edited("sgld"), edited("held-out")
    folder.write_arrays(sgld / "steps.npz", {"step": np.ones(3), "gap_bound/folds": np.ones(2)})
    refused([sgld], "curves .* are damaged")
    folder.write_arrays(held_out / "points.npz", {"inputs": np.ones((3, 5))})
    refused([held_out], "points.npz is damaged")


def test_runs_of_one_method_are_told_apart_by_their_folders(edited):
    names = ("a/sgld", "b/sgld")
    runs = read_runs(
        [
            *(edited("sgld", {"seed": k}, name=name) for k, name in enumerate(names)),
            edited("pacbayes"),
        ]
    )
    assert [run.label for run in runs] == ["SGLD (a)", "SGLD (b)", "PAC-Bayes"]
    assert [run.slug for run in runs] == ["sgld-1", "sgld-2", "pacbayes"]
    assert "sgld.steps" in runs[0].settings and "sgld.steps" not in runs[2].settings
