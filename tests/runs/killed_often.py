"""Resumes one run again and again, and kills each attempt at a random moment.

Attempts are forked from this process, so that none spends its life importing torch.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import torch._dynamo  # noqa: F401  (an optimizer imports it on first use)
from sklearn import datasets  # noqa: F401

from itgen.cli import main
from itgen.runs import run_pacbayes, run_sgld  # noqa: F401


def saved_at(path):
    return path.stat().st_mtime_ns if path.exists() else 0


def attempt(words, out, generator):
    checkpoint = out / "checkpoint.pt"
    before = saved_at(checkpoint)
    if not (child := os.fork()):
        os._exit(main([*words, f"--out={out}", "--resume"]))
    # A quarter die while starting up, the others in a step or a save.
    if generator.random() < 0.25:
        time.sleep(generator.uniform(0, 0.15))
    else:
        while saved_at(checkpoint) == before and not os.waitid(os.P_PID, child, PEEK):
            time.sleep(0.001)
        time.sleep(generator.uniform(0, 0.02))
    os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT

if __name__ == "__main__":
    chance = random.Random(0)
    print([attempt(sys.argv[2:], Path(sys.argv[1]), chance) for _ in range(20)])
