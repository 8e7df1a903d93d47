"""The training error, `leave_one_out`, the true risk and the certificate, as n grows."""

import numpy as np
import study_output
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import Subset, TensorDataset

import itgen
from itgen.data import DataConfig, load_split
from itgen.models import FeaturesConfig, fit_features

SIZES = (1000, 2000, 4000, 8000, 16000)
UNUSED, RESERVED, COMPONENTS = 30_000, 2000, 100
# Noise that falls as 1/√n spends about the same information at every size.
STEPS, LR, NOISE_TIMES_ROOT_N, FOLDS = 30, 16.0, 4.0, 64
SERIES = ("training error", "leave_one_out", "true risk", "certificate")
STYLES = ({"color": "0.55"}, {"color": "C1"}, {"color": "k", "linestyle": "--"}, {"color": "C0"})


def one_run(pool: TensorDataset, n: int, seed: int) -> list[float]:
    """The four figures of a run on n rows of the pool. A withheld estimate is NaN."""
    order = np.random.default_rng([n, seed]).permutation(len(pool))
    model = nn.Linear(COMPONENTS, 10, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = itgen.SGLD(
        model.parameters(),
        lr=LR,
        noise_std=NOISE_TIMES_ROOT_N / n**0.5,
        momentum=0.5,
        average_power=3,
        seed=seed,
    )
    accountant = itgen.Accountant(
        model,
        optimizer,
        Subset(pool, order[:n]),
        loss_fn=F.cross_entropy,
        clip_norm=1.0,
        folds=FOLDS,
        leave_one_out=True,
    )
    for batch in accountant.batches(steps=STEPS):
        accountant.backward(batch)
        optimizer.step()
    report = accountant.report()
    estimate = report.estimates.get("leave_one_out")
    risk = accountant.evaluate(Subset(pool, order[-UNUSED:]))
    certificate = report.bounds["certificate"].risk
    return [report.train_error, estimate.risk if estimate else np.nan, risk, certificate]


def picture(results: np.ndarray, failed: np.ndarray) -> Figure:
    figure = Figure(figsize=(7.2, 4.4), layout="constrained")
    axes = figure.subplots()
    for runs, label, style in zip(np.moveaxis(results, 2, 0), SERIES, STYLES, strict=True):
        axes.plot(SIZES, np.nanmean(runs, 1), marker="o", markersize=4, label=label, **style)
        ends = np.nanquantile(runs, [0.1, 0.9], axis=1)
        axes.fill_between(SIZES, *ends, color=style["color"], alpha=0.15, linewidth=0)
    axes.set(xscale="log", ylabel="error", ylim=(0, None))
    axes.set_xlabel("training examples, and the share of runs in which the certificate failed")
    labels = [f"{n:,}\n{share:.0%} failed" for n, share in zip(SIZES, failed, strict=True)]
    axes.set_xticks(SIZES, labels)
    axes.minorticks_off()
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = study_output.parser(__doc__)
    parser.add_argument("--root", help="the folder of Fashion-MNIST; by default it is downloaded")
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args()
    data = DataConfig(name="fashion-mnist", root=options.root, reserved=RESERVED)
    split = load_split(data, seed=0)
    features = fit_features(FeaturesConfig(whiten=COMPONENTS), split.reserved.inputs)
    inputs = features.transform(split.train.inputs)
    pool = TensorDataset(inputs, torch.from_numpy(split.train.targets))
    results = np.array([[one_run(pool, n, seed) for seed in range(options.runs)] for n in SIZES])
    failed = (results[:, :, 3] < results[:, :, 2]).mean(1)
    rows = [
        [
            f"{n:,}",
            *(f"{mean:.3f}" for mean in np.nanmean(runs, 0)),
            f"{np.sqrt(np.nanmean((runs[:, 1] - runs[:, 2]) ** 2)):.3f}",
            f"{np.isnan(runs[:, 1]).mean():.0%}",
            f"{share:.0%}",
        ]
        for n, runs, share in zip(SIZES, results, failed, strict=True)
    ]
    study_output.write(
        options.out,
        "leave_one_out",
        title="The risk without a test set",
        made_by=study_output.command(parser, options),
        header=["n", *SERIES, "estimate off by", "estimate withheld", "certificate failed"],
        rows=rows,
        remark=(
            f"Means of {options.runs} runs for each n, each on rows of its own drawn from "
            f"Fashion-MNIST's training file: a linear model on {COMPONENTS} whitened components, "
            f"{STEPS} full-batch steps with σ = {NOISE_TIMES_ROOT_N:g}/√n, {FOLDS} folds, and "
            "δ = 0.05. The true risk is the error on "
            f'{UNUSED:,} rows that the run did not use. "Off by" is the root mean square distance '
            "between one run's estimate and its true risk. The bands hold the middle 80% of runs."
        ),
        figure=picture(results, failed),
    )


if __name__ == "__main__":
    main()
