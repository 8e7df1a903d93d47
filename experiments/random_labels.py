"""What the bounds and the true gap do when 0%, 50% and 100% of the labels are random."""

from collections.abc import Iterator

import numpy as np
import study_output
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.data import TensorDataset

import itgen
from itgen.data import DataConfig, load_split
from itgen.models import FeaturesConfig, ModelConfig, build_network, fit_features
from itgen.studies import GapStudy, Snapshot, measure_gap

SHARES = (0.0, 0.5, 1.0)
N, STEPS, EVERY, LR, NOISE_STD, CLIP_NORM = 170, 30, 3, 10.0, 0.3, 1.5
SHOWN = ("per_example", "incoherence", "f_cmi", "e_cmi_pooled")


def train(inputs: Tensor, targets: Tensor, seed: int) -> Iterator[Snapshot]:
    model = build_network(ModelConfig(), input_shape=inputs.shape[1:], classes=10, seed=seed)
    optimizer = itgen.SGLD(model.parameters(), lr=LR, noise_std=NOISE_STD, momentum=0.5, seed=seed)
    rows = TensorDataset(inputs, targets)
    accountant = itgen.Accountant(
        model, optimizer, rows, loss_fn=F.cross_entropy, clip_norm=CLIP_NORM, folds=2
    )
    for batch in accountant.batches(steps=STEPS):
        accountant.backward(batch)
        optimizer.step()
        if batch.step % EVERY == 0:
            yield Snapshot(
                step=batch.step, predictor=model, report=accountant.report(evaluate=False)
            )


def column(study: GapStudy) -> dict[str, object]:
    gap, floors = study.measured_gap, study.bias_floors
    cells: dict[str, object] = {
        "training error": study.train_error,
        "test error": study.test_error,
        "measured gap (95% interval)": f"{gap.mean:.3f} ({gap.low:.3f} to {gap.high:.3f})",
    }
    for name, bound in study.bounds.items():
        floor = f" (bias floor {floors[name]:.3f})" if name in floors else ""
        cells[f"`{name}`, {bound.kind}"] = f"{bound.gap:.3f}{floor}"
    return cells


def picture(studies: list[GapStudy]) -> Figure:
    figure = Figure(figsize=(8.4, 3.6), layout="constrained")
    panels = figure.subplots(1, len(studies), sharey=True)
    for axes, share, study in zip(panels, SHARES, studies, strict=True):
        curves = study.curves
        for index, tag in enumerate([*(f"gap_bound/{name}" for name in SHOWN), "measured_gap"]):
            colour = "k" if tag == "measured_gap" else f"C{index}"
            axes.plot(curves["step"], curves[tag], color=colour, label=tag.rpartition("/")[2])
            ends = curves[f"low/{tag}"], curves[f"high/{tag}"]
            axes.fill_between(curves["step"], *ends, color=colour, alpha=0.15, linewidth=0)
        axes.set(title=f"{share:.0%} random labels", xlabel="step")
    panels[0].set(ylabel="expected gap", ylim=(0, None))
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=5, frameon=False)
    return figure


def main() -> None:
    parser = study_output.parser(__doc__)
    parser.add_argument("--supersamples", type=int, default=5)
    parser.add_argument("--splits", type=int, default=30)
    options = parser.parse_args()
    split = load_split(DataConfig(name="digits", test_size=1), seed=0)
    inputs = fit_features(FeaturesConfig(), split.reserved.inputs).transform(split.train.inputs)
    generator, pool = np.random.default_rng(0), len(inputs)
    chances, guesses = generator.random(pool), generator.integers(10, size=pool)
    studies = [
        measure_gap(
            train,
            inputs,
            torch.from_numpy(np.where(chances < share, guesses, split.train.targets)),
            n=N,
            supersamples=options.supersamples,
            splits=options.splits,
        )
        for share in SHARES
    ]
    columns = [column(study) for study in studies]
    study_output.write(
        options.out,
        "random_labels",
        title="Random labels",
        made_by=study_output.command(parser, options),
        header=["random labels", *(f"{share:.0%}" for share in SHARES)],
        rows=[[label, *(cells[label] for cells in columns)] for label in columns[0]],
        remark=(
            f"Expected gaps of a linear model on {N} digits after {STEPS} full-batch SGLD steps; "
            f"{options.supersamples} supersamples with {options.splits} splits each. Labels are "
            "replaced in the whole pool, so the test rows have the same share of random ones."
        ),
        figure=picture(studies),
    )


if __name__ == "__main__":
    main()
