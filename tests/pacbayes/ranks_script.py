"""Trains on one, two and three processes, and saves what each rank ends with."""

import multiprocessing
import os
import sys

import numpy as np
import torch
import torch.distributed as dist

from itgen.pacbayes import Learner, SignNetwork

MODELS = [
    {"classes": 3},
    {"hidden": [15], "weight_scale": 1},
    {"hidden": [3, 2]},
    {"hidden": [3, 2], "posterior": "tree", "classes": 3},
]


def train(folder, size, rank):
    if size > 1:
        dist.init_process_group("gloo", f"file://{folder}/store{size}", world_size=size, rank=rank)
    # 601 rows: each pass ends with a batch of one, and the evaluation has only two blocks.
    inputs = np.random.default_rng(0).standard_normal((601, 3))
    results = []
    for options in MODELS:
        model = SignNetwork(3, **options).double()
        labels = inputs[:, : len(model.classes)].argmax(1)
        learner = Learner(model, (inputs, labels), batch_size=200, draws=7).fit(6)
        report, errors = learner.certify()
        figures = [errors.gibbs, errors.vote, *(b.risk for b in report.bounds.values())]
        figures += learner.record()["batch_bound"].tolist()
        results.append([torch.tensor(figures, dtype=torch.float64), *model.parameters()])
    torch.save(results, f"{folder}/{size}-{rank}.pt")
    if size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.optim.Adam([torch.zeros(1)])  # Its slow imports happen once, before the forks.
    for size in (1, 2, 3):
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=train, args=(sys.argv[1], size, k), daemon=True) for k in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
            if process.exitcode:
                sys.exit(1)
