import json
from pathlib import Path

import numpy as np
import pytest
import torch

from itgen.runs import RunFolder, load_config, run_pacbayes, run_sgld
from tests.helpers import logged, run_python

pytestmark = pytest.mark.slow

# 101 rows divide among neither two ranks nor three, and batches near 2 leave ranks empty.
BASE = {"data.train_size": 101, "trainer.accelerator": "cpu", "trainer.progress": False}
BASE |= {"trainer.precision": 64, "sgld.steps": 14, "sgld.lr": 0.3, "pacbayes.steps": 14}
CASES = {
    "poisson": {"sgld.batch_size": 2, "model.kind": "cnn", "sgld.folds": 3},
    "full": {"sgld.clip_norm": None, "model.kind": "mlp", "model.hidden": [5]},
    "resumed": {
        "sgld.sampling": "shuffle",
        "sgld.batch_size": 25,
        "sgld.noise_std": 0.01,
        "sgld.smoothing": 0.8,
        "sgld.folds": 20,
        "task.claims": ["recall/3"],
    },
    "pacbayes-classes": {"pacbayes.hidden": [4], "pacbayes.batch_size": 2},
    "pacbayes-binary": {
        "data.name": "breast-cancer",
        "pacbayes.hidden": [3, 2],
        "pacbayes.prior_fraction": 0,
    },
    "dropout": {"model.factory": "tests.runs.on_ranks:with_dropout", "sgld.batch_size": 9},
}
CASES = {name: BASE | settings for name, settings in CASES.items()}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    run_sgld(load_config(CASES["resumed"], {"sgld.steps": 7}), out / "resumed")
    for name, settings in CASES.items():
        run = run_pacbayes if "pacbayes" in name else run_sgld
        run(load_config(settings), out / name, resume=True)
    return out


@pytest.mark.parametrize(("devices", "launcher"), [(2, "torchrun"), (3, "lightning")])
@pytest.mark.long
def test_several_processes_give_the_run_of_one(devices, launcher, alone, tmp_path):
    run_sgld(load_config(CASES["resumed"], {"sgld.steps": 7}), tmp_path / "resumed")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    prefix = [*torchrun, f"--nproc-per-node={devices}"] if launcher == "torchrun" else []
    run_python(
        *prefix, Path(__file__).with_name("on_ranks.py"), tmp_path, devices, json.dumps(CASES)
    )

    for name in [*CASES, "own"]:
        first, *others = (torch.load(tmp_path / f"{name}-rank{k}.pt") for k in range(devices))
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0)
    assert first["n"] == 61

    for name in CASES.keys() - {"dropout"}:
        shared, single = RunFolder(tmp_path / name), RunFolder(alone / name)
        ours, expected = shared.result(), single.result()
        assert ours["bounds"].keys() == expected["bounds"].keys()
        for key, bound in expected["bounds"].items():
            for field in bound.keys() & {"information", "gap", "risk"}:
                assert ours["bounds"][key][field] == pytest.approx(bound[field], rel=1e-9), name
        for key in ("train_error", "test_error"):
            assert ours[key] == pytest.approx(expected[key], rel=1e-9)
        for tag, column in single.steps().items():
            np.testing.assert_allclose(
                shared.steps()[tag], column, rtol=1e-8, atol=1e-12, err_msg=tag
            )
        weights = [torch.load(run.path / "checkpoint.pt")["state"] for run in (shared, single)]
        torch.testing.assert_close(
            *({k: v for k, v in w.items() if k != "_extra_state"} for w in weights)
        )
        if "pacbayes" not in name:
            sums = [w["_extra_state"]["method"]["ledger"]["sums"] for w in weights]
            assert sums[0]["folds"][0] == 14
            torch.testing.assert_close(*sums, rtol=1e-8, atol=1e-9)  # Γ and r among them
        for key, claim in expected.get("claims", {}).items():
            assert ours["claims"][key]["at_least"] == pytest.approx(claim["at_least"], abs=1e-9)
    assert RunFolder(tmp_path / "poisson").steps()["train/batch_size"].min() == 0
    assert [step for step, _ in logged(tmp_path / "resumed")["train/lr"]] == list(range(1, 15))
