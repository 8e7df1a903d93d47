import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from itgen.cli import main
from itgen.runs import RunFolder
from tests.helpers import child_environment, logged, run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc"),
]

COMMON = ["--data.train_size=101", "--trainer.accelerator=cpu", "--trainer.progress=false"]
SGLD = ["train", "--sgld.batch_size=9", "--sgld.lr=0.1", "--sgld.noise_std=0.01"]
SGLD += ["--model.factory=tests.runs.on_ranks:with_dropout", "--sgld.evaluate_every=7"]
PACBAYES = [
    "pacbayes",
    "--pacbayes.hidden=[3]",
    "--pacbayes.prior_fraction=0",
    "--pacbayes.batch_size=9",
]


@pytest.mark.parametrize(
    "words",
    [[*SGLD, "--sgld.steps=400"], [*PACBAYES, "--pacbayes.steps=400"]],
    ids=["sgld", "pacbayes"],
)
@pytest.mark.long
def test_a_run_killed_twenty_times_ends_bit_identical(words, tmp_path):
    words, killed, whole = [*words, *COMMON], tmp_path / "killed", tmp_path / "whole"
    script = Path(__file__).with_name("killed_often.py")
    statuses = run_python(script, killed, *words, "--trainer.checkpoint_seconds=0")
    assert json.loads(statuses) == [-signal.SIGKILL] * 20
    reached = torch.load(killed / "checkpoint.pt")["state"]["_extra_state"]["history"]["steps"][
        "step"
    ]
    assert 10 < len(reached) < 400
    assert main([*words, f"--out={killed}", "--resume", "--trainer.checkpoint_seconds=30"]) == 0
    assert main([*words, f"--out={whole}"]) == 0

    assert RunFolder(killed).result() == RunFolder(whole).result()
    assert (killed / "model.pt").read_bytes() == (whole / "model.pt").read_bytes()
    np.testing.assert_equal(RunFolder(killed).steps(), RunFolder(whole).steps())
    np.testing.assert_equal(RunFolder(killed).evaluations(), RunFolder(whole).evaluations())
    shown, expected = logged(killed), logged(whole)
    for tag in {*RunFolder(whole).steps(), *RunFolder(whole).evaluations()} - {"step"}:
        assert shown[tag] == expected[tag]
    assert max(len(values) for values in shown.values()) == 400


def child_of(parent):
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{parent}\n" in status.read_text():
                return int(status.parent.name)
    raise AssertionError("the second rank is not running")


@pytest.mark.parametrize(("devices", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
@pytest.mark.long
def test_a_signal_to_the_last_rank_saves_and_says_how_to_go_on(devices, number, tmp_path):
    out = tmp_path / "my run"
    words = ["train", *COMMON, "--sgld.steps=1000000", "--sgld.noise_std=0.1", f"--out={out}"]
    process = subprocess.Popen(
        [
            sys.executable,
            "-m",
            "itgen",
            *words,
            f"--trainer.devices={devices}",
            "--trainer.checkpoint_seconds=0.3",
        ],
        stderr=subprocess.PIPE,
        text=True,
        env=child_environment(),
        start_new_session=True,
    )
    try:
        deadline = time.monotonic() + 200
        while not (out / "checkpoint.pt").exists():
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        os.kill(process.pid if devices == 1 else child_of(process.pid), number)
        message = process.communicate(timeout=100)[1]
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 128 + number
    assert "Traceback" not in message
    assert message.count(f"itgen train --out '{out}' --resume") == 1
    steps = int(message.split("after step ")[1].split()[0].replace(",", ""))
    saved = torch.load(out / "checkpoint.pt")["state"]["_extra_state"]
    assert len(saved["method"]["ledger"]["columns"]["lr"]) == steps
    assert main(["train", f"--out={out}", "--resume", f"--sgld.steps={steps + 2}"]) == 0
    assert RunFolder(out).steps()["step"].tolist() == list(range(1, steps + 3))
