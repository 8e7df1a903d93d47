import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import itgen
from itgen.runs import load_config, run_pacbayes, run_sgld
from tests.helpers import blobs, flat, make_accountant, mlp, run_python, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

POISSON = {"sampling": "poisson", "batch_size": 9, "clip_norm": 0.5}


def test_noise_has_its_deviation_and_is_fresh():
    weights = nn.Parameter(torch.zeros(10**6, device="cuda"))
    optimizer = itgen.SGLD([weights], lr=1, noise_std=0.3, seed=0)
    for _ in range(4):
        optimizer.step()
    assert weights.std().item() == pytest.approx(0.6, rel=0.005)


def test_a_step_gives_the_gradient_and_the_bounds_of_the_cpu():
    data = TensorDataset(torch.randn(40, 1, 6, 6), torch.arange(40) % 3)
    runs = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(1, 32, 3), nn.GroupNorm(2, 32), nn.Flatten(), nn.Linear(512, 3)
        )
        runs.append(train(make_accountant(model.to(device), data, **POISSON), 1))
    cpu, cuda = (flat(p.grad for p in run.model.parameters()).cpu() for run in runs)
    torch.testing.assert_close(cuda, cpu, rtol=1e-4, atol=1e-6)
    for name, bound in runs[0].bounds().items():
        assert runs[1].bounds()[name].information == pytest.approx(bound.information, rel=1e-4)


def test_an_ordinary_step_does_not_wait_for_the_device():
    accountant = train(make_accountant(mlp().cuda(), blobs(), **POISSON), 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        train(accountant, 20)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert accountant.report().steps == 22


@pytest.mark.parametrize(
    ("run", "key"), [(run_sgld, "sgld.steps"), (run_pacbayes, "pacbayes.steps")]
)
def test_a_run_moves_from_the_gpu_to_the_cpu(run, key, tmp_path):
    first = run(load_config({"trainer.accelerator": "cuda", key: 10}), tmp_path).steps()
    second = run(load_config({"trainer.accelerator": "cpu", key: 20}), tmp_path, resume=True)
    assert all((second.steps()[tag][:10] == column).all() for tag, column in first.items())
    assert second.result()["bounds"]["certificate"]["risk"] < 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_give_the_bounds_of_one(tmp_path):
    for devices in (1, 2):
        out = f"--out={tmp_path / str(devices)}"
        run_python(
            "-m", "itgen", "train", "--trainer.precision=64", f"--trainer.devices={devices}", out
        )
    one, two = (itgen.runs.RunFolder(tmp_path / name).result()["bounds"] for name in "12")
    assert two["certificate"] == pytest.approx(one["certificate"], rel=1e-8)
