import errno
import json
import os
import shutil

import numpy as np
import pytest
import torch

from itgen import InputError
from itgen.data import load_split
from itgen.runs import Predictor, RunFolder, folder, load_config, run_sgld
from tests.helpers import logged

pytestmark = pytest.mark.slow

SMALL = {"data.train_size": 300, "sgld.steps": 8, "sgld.batch_size": 50, "trainer.progress": False}
COSINE = {"sgld.lr": {"kind": "cosine", "start": 4, "floor": 1}}


def files(path):
    return {p.name: p.read_bytes() for p in path.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run_sgld(load_config(SMALL, COSINE), tmp_path_factory.mktemp("run")).path


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_the_defaults_certify_digits(tmp_path):
    result = run_sgld(load_config({"trainer.progress": False}), tmp_path).result()
    assert (result["n"], result["parameters"]) == (1450, 650)
    assert result["test_error"] <= 0.10
    assert result["test_error"] < result["bounds"]["certificate"]["risk"] <= 0.125


def test_the_folder_holds_a_consistent_run(finished):
    run = RunFolder(finished)
    result = json.loads((finished / "result.json").read_text(), parse_constant=pytest.fail)
    assert (result["format"], result["method"], result["steps"]) == (1, "sgld", 8)
    steps = run.steps()
    assert {column.dtype for column in steps.values()} == {np.dtype("float64")}
    assert steps["information/pensia"][-1] == result["bounds"]["pensia"]["information"]
    assert run.evaluations()["certificate/risk"][-1] == result["bounds"]["certificate"]["risk"]
    for name in ("checkpoint.pt", "model.pt"):
        assert torch.load(finished / name, weights_only=True)["format"] == 1


@pytest.mark.parametrize("kind", ["linear", "mlp", "cnn"])
def test_the_stored_predictor_is_the_certified_one(kind, tmp_path):
    run = run_sgld(load_config(SMALL, {"model.kind": kind}), tmp_path)
    rows = load_split(run.config().data, seed=0).train
    error = np.mean(Predictor(tmp_path).predict_encoded(rows.inputs) != rows.targets)
    assert error == run.result()["train_error"] < 0.8
    assert run.result()["gradient_path"] == "one_pass"


def test_the_stored_config_reproduces_the_run(finished, tmp_path):
    assert run_sgld(RunFolder(finished).config(), tmp_path).result() == RunFolder(finished).result()


def test_more_steps_continue_the_run_without_stretching_its_schedule(run, tmp_path):
    longer = run_sgld(load_config(SMALL, COSINE, {"sgld.steps": 12}), run, resume=True)
    whole = run_sgld(longer.config(), tmp_path / "whole")
    assert longer.config().sgld.lr["steps"] == 8
    extended, straight = longer.result()["bounds"], whole.result()["bounds"]
    # Half of δ went to step 8, where the run had planned to end.
    assert extended.pop("certificate")["risk"] > straight.pop("certificate")["risk"]
    assert extended == straight
    assert "extended" in longer.result()["notes"][-1]
    assert [step for step, _ in logged(run)["information/folds"]] == list(range(1, 13))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sgld.noise_std": 0.5}, "sgld.noise_std"),
        ({"sgld.lr.start": 1}, "sgld.lr"),
        ({"sgld.average_power": None}, "average_power"),
        ({"seed": 1}, "seed"),
        ({"delta": 0.5}, "delta"),
        ({"data.train_size": 200}, "train_size"),
        ({"data.name": "breast-cancer", "data.test_size": 50}, "other data"),
        ({"data.name": "breast-cancer", "data.test_size": 500}, "the data has changed"),
        ({"sgld.steps": 3}, "already taken 8"),
    ],
)
def test_a_resume_that_would_change_the_count_is_refused_and_touches_nothing(run, change, cause):
    before = files(run)
    with pytest.raises(InputError, match=cause):
        run_sgld(load_config(SMALL, COSINE, change), run, resume=True)
    assert files(run) == before


def test_nothing_is_overwritten(run, tmp_path):
    before = files(run)
    with pytest.raises(InputError, match="already holds"):
        run_sgld(load_config(SMALL), run)
    assert files(run) == before
    (mine := tmp_path / "mine").mkdir()
    (mine / "config.yaml").write_text("seed: 3  # my own")
    for resume in (False, True):
        with pytest.raises(InputError, match="another --out"):
            run_sgld(load_config(SMALL), mine, resume=resume)
    assert (mine / "config.yaml").read_text() == "seed: 3  # my own"


def test_a_refused_run_leaves_no_folder(tmp_path):
    with pytest.raises(InputError, match="larger than the 300"):
        run_sgld(load_config(SMALL, {"sgld.batch_size": 301}), tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_noise_that_would_vanish_is_refused_before_the_first_step(tmp_path):
    settings = {"sgld.noise_std": {"kind": "exponential", "start": 0.1, "decay": 0.01}}
    with pytest.raises(InputError, match="at step 4"):
        run_sgld(load_config(SMALL, settings), tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_two_runs_cannot_write_to_one_folder(run):
    with folder.claim(run, resume=True), pytest.raises(InputError, match="another run is writing"):
        run_sgld(load_config(SMALL, COSINE), run, resume=True)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_failed_save_is_an_error_that_leaves_the_last_checkpoint(run, monkeypatch, code):
    before, config = files(run), load_config(SMALL, COSINE, {"sgld.steps": 12})

    def fail(descriptor):
        if os.fstat(descriptor).st_size > 10_000:
            raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"checkpoint\.pt"):
        patch.setattr(os, "fsync", fail)
        run_sgld(config, run, resume=True)
    assert files(run)["checkpoint.pt"] == before["checkpoint.pt"]
    assert not list(run.glob("*.partial"))
    assert run_sgld(config, run, resume=True).result()["steps"] == 12


def test_an_unusable_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write to"):
        run_sgld(load_config(SMALL), tmp_path / "file" / "run")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_damaged_or_foreign_files_are_refused_unread(run, tmp_path):
    config, content = load_config(SMALL, COSINE), (run / "checkpoint.pt").read_bytes()
    (run / "checkpoint.pt").write_bytes(content[: len(content) // 2])
    with pytest.raises(InputError, match="damaged"):
        run_sgld(config, run, resume=True)
    torch.save({"format": 1, "method": Payload(tmp_path / "ran")}, run / "checkpoint.pt")
    with pytest.raises(InputError, match="more than tensors"):
        run_sgld(config, run, resume=True)
    assert not (tmp_path / "ran").exists()
    shutil.copy(run / "checkpoint.pt", run / "model.pt")
    with pytest.raises(InputError, match="not the model that"):
        Predictor(run)


def test_an_inverse_temperature_sets_the_noise_of_each_step(tmp_path):
    steps = run_sgld(load_config(SMALL, COSINE, {"sgld.inverse_temperature": 50}), tmp_path).steps()
    assert steps["train/noise_std"] ** 2 == pytest.approx(2 * steps["train/lr"] / 50)
