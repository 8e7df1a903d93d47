"""The schedule lr = c/t with noise variance lr: what a run counts, against the closed form."""

import math

import numpy as np
import study_output
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch.utils.data import TensorDataset

import itgen
from itgen.data import DataConfig, load_split
from itgen.models import ModelConfig, build_network

SCALE, CLIP_NORM, BATCH_SIZE = 4.0, 1.0, 16


def main() -> None:
    parser = study_output.parser(__doc__)
    parser.add_argument("--decades", type=int, default=4, help="train for 10 to this power steps")
    options = parser.parse_args()
    train = load_split(DataConfig(name="digits"), seed=0).train
    model = build_network(ModelConfig(), input_shape=train.inputs.shape[1:], classes=10, seed=0)
    optimizer = itgen.SGLD(
        model.parameters(),
        lr=itgen.schedules.Polynomial(scale=SCALE),
        noise_std=itgen.schedules.FromLr(),
        seed=0,
    )
    accountant = itgen.Accountant(
        model,
        optimizer,
        TensorDataset(torch.from_numpy(train.inputs), torch.from_numpy(train.targets)),
        loss_fn=F.cross_entropy,
        sampling="uniform",
        batch_size=BATCH_SIZE,
        clip_norm=CLIP_NORM,
    )
    rows = []
    for steps in (10**power for power in range(options.decades + 1)):
        for batch in accountant.batches(steps=steps - optimizer.steps):
            accountant.backward(batch)
            optimizer.step()
        bounds = accountant.bounds(evaluate=False)
        pensia, closed = bounds["pensia"], SCALE * CLIP_NORM**2 * (1 + math.log(steps)) / 2
        closed_gap = CLIP_NORM / 2 * math.sqrt(SCALE * (1 + math.log(steps)) / len(train))
        figures = (pensia.information, closed, pensia.gap, closed_gap, bounds["individual"].gap)
        rows.append([steps, *figures, "yes" if pensia.information <= closed else "NO"])

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    steps, counted, closed = np.transpose([row[:3] for row in rows])
    axes.plot(steps, closed, label="closed form, cρ²(1 + ln T)/2")
    axes.plot(steps, counted, "ko-", label="pensia, as counted")
    axes.set(xscale="log", xlabel="T, the steps", ylabel="information in nats", ylim=(0, None))
    axes.legend(frameon=False)
    study_output.write(
        options.out,
        "decaying_rate",
        title="The c/t schedule",
        made_by=study_output.command(parser, options),
        header=[
            *("steps", "`pensia`, nats", "closed form, nats", "`pensia`, gap", "closed form, gap"),
            *("`individual`, gap", "under it"),
        ],
        rows=rows,
        remark=(
            f"A linear model on digits, with c = {SCALE:g}, ρ = {CLIP_NORM:g} and uniform batches "
            f"of {BATCH_SIZE}. The closed form is that of Pensia, Jog and Loh (2018). It puts "
            "1 + ln T in the place of the harmonic sum, which accounts for nearly all of the "
            "difference."
        ),
        figure=figure,
    )


if __name__ == "__main__":
    main()
