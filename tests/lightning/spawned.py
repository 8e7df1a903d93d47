"""Prints the reports of one run: alone, and continued on two spawned processes."""

import sys

from itgen.lightning import SGLDModule
from tests.helpers import make_accountant, make_trainer, train

if __name__ == "__main__":
    options = {"sgld": {"momentum": 0.5, "average_power": 1}, "clip_norm": 1, "planned_steps": 12}
    module = SGLDModule(train(make_accountant(**options), 6), steps=12)
    make_trainer(sys.argv[1], devices=2, strategy="ddp_spawn").fit(module)
    print(module.report, train(make_accountant(**options), 12).report(), sep="\n=====\n")
