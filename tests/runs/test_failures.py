"""Absurd sizes, too little memory or disk, and damaged files each get one plain line."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from itgen import InputError
from itgen.cli import main
from itgen.config.loading import KEYS
from itgen.runs import load_config, run_sgld
from tests.helpers import child_environment
from tests.runs.test_interruptions import child_of

pytestmark = pytest.mark.slow

SMALL = ["--data.train_size=50", "--trainer.progress=false", "--trainer.accelerator=cpu"]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits and /proc")
SIZES = [
    key
    for key, field in KEYS.items()
    if any(name in str(field.type) for name in ("int", "float"))
    and key not in ("data.classes", "data.missing")
]


@pytest.mark.parametrize("key", SIZES)
def test_no_key_takes_a_number_without_limit(key):
    with pytest.raises(InputError, match=key):
        load_config({"model.kind": "mlp", key: 10**400 + 1})


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train --sgld.steps=1e12", "sgld.steps is too large for any run; use at most 10,000,000"),
        ("sweep --sweep.grid.sgld.steps=[5,1e12]", "sgld.steps is too large"),
        ("pacbayes --pacbayes.prior_steps=1e12", "prior_steps is too large"),
        ("train --model.kind=mlp --model.hidden=[1000000000000]", "GiB of memory"),
        ("pacbayes --pacbayes.hidden=[10000000,10000000]", "GiB of memory"),
        ("train --trainer.devices=1000", "each is a process"),
        ("train --sgld.lr=1e99 --sgld.noise_std=1", "outgrew"),
        ("train --sgld.noise_std.kind=from_lr --sgld.noise_std.power=1e9", "outgrew"),
    ],
)
def test_an_absurd_size_is_refused(words, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    assert main([*words.split(), *SMALL, f"--out={tmp_path}"]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "config.yaml").exists()


def limited(setup, *words):
    """The command in a process of its own, under a limit that is set after the imports."""
    code = (
        "import resource, sys, sklearn.datasets, torch._dynamo, itgen.runs.in_folder\n"
        f"{setup}\nsys.exit(itgen.cli.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", "import itgen.cli\n" + code, *words, *SMALL]
    done = subprocess.run(
        command, capture_output=True, text=True, env=child_environment(), timeout=200
    )
    return done.returncode, done.stderr.splitlines()


@on_linux
@pytest.mark.long
def test_lack_of_memory_is_one_line(tmp_path):
    setup = (
        "size = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()\n"
        "resource.setrlimit(resource.RLIMIT_AS, (size + 2**28,) * 2)"
    )
    words = ["--model.kind=mlp", "--model.hidden=[1500000]", f"--out={tmp_path}"]
    status, (line,) = limited(setup, "train", *words)
    assert status == 1 and "not enough memory" in line


@on_linux
@pytest.mark.long
def test_a_full_disk_under_tensorboard_is_one_line_and_the_run_goes_on_later(tmp_path):
    setup = "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    words = ["train", "--sgld.steps=200", "--trainer.checkpoint_seconds=1e9", f"--out={tmp_path}"]
    status, (line,) = limited(setup, *words)
    assert status == 1 and str(tmp_path / "tensorboard") in line and "--resume" in line
    assert main(["train", f"--out={tmp_path}", "--resume"]) == 0


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert main(["train", *SMALL, "--sgld.steps=2", f"--out={out}"]) == 0
    return out


def rewritten(change):
    def damage(path):
        torch.save(change(torch.load(path)), path)

    return damage


def edited(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("config.yaml", Path.unlink),
        ("config.yaml", edited(lambda text: b"")),
        ("config.yaml", edited(lambda text: text[: text.index(b"sgld:")])),
        ("config.yaml", edited(lambda text: text + b"\x00\xff")),
        ("config.yaml", edited(lambda text: text.replace(b"steps: 2", b"stxps: 2"))),
        ("config.yaml", edited(lambda text: text.replace(b"steps: 2", b"steps: [2"))),
        ("config.yaml", edited(lambda text: text.replace(b"delta: 0.05", b"delta: 5"))),
        ("checkpoint.pt", edited(lambda content: b"")),
        ("checkpoint.pt", edited(lambda content: content[:3000] + b"\xff" * 900 + content[3900:])),
        ("checkpoint.pt", lambda path: shutil.copy(path.with_name("model.pt"), path)),
        ("checkpoint.pt", rewritten(lambda content: [1, 2])),
        ("checkpoint.pt", rewritten(lambda content: content | {"state": {}})),
        ("checkpoint.pt", rewritten(lambda x: x | {"state": x["state"] | {"_extra_state": {}}})),
    ],
)
def test_a_damaged_file_is_named_with_the_next_step(name, damage, finished, tmp_path, capsys):
    run = shutil.copytree(finished, tmp_path / "run")
    damage(run / name)
    before = (run / "result.json").read_bytes()
    assert main(["train", f"--out={run}", "--resume"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(run / name) in line and "restore it from a copy, or start afresh" in line
    assert (run / "result.json").read_bytes() == before and json.loads(before)["steps"] == 2


def test_a_run_gives_the_signals_back(tmp_path):
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    run_sgld(load_config({"sgld.steps": 1, "trainer.progress": False}), tmp_path)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


@on_linux
@pytest.mark.long
def test_sigterm_while_the_ranks_start_leaves_none_running(tmp_path):
    words = ["train", *SMALL, "--trainer.devices=2", "--sgld.steps=100000", f"--out={tmp_path}"]
    process = subprocess.Popen(
        [sys.executable, "-m", "itgen", *words],
        stderr=subprocess.PIPE,
        env=child_environment(),
        start_new_session=True,
    )
    try:
        deadline, second = time.monotonic() + 200, b""
        while b"LOCAL_RANK=1" not in second:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
            with contextlib.suppress(AssertionError, OSError):
                second = Path(f"/proc/{child_of(process.pid)}/environ").read_bytes()
        process.terminate()
        # The pipe ends only when the second rank, which shares it, has gone too.
        assert b"Traceback" not in process.communicate(timeout=100)[1]
        assert process.returncode == -signal.SIGTERM
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
