"""The measured gap and the CMI estimates of a CNN trained with Adam, on MNIST 4 against 9."""

import functools
from pathlib import Path

import study_output
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from itgen.data import DataConfig, load_split
from itgen.studies import GapStudy, measure_gap

# Harutyunyan et al. (2021): the measured gap and f_cmi, for each n.
PUBLISHED = {75: (0.0835, 0.2226), 250: (0.0345, 0.0950), 1000: (0.0141, 0.0408)}
STEPS = {75: 100, 250: 200, 1000: 400}
BATCH_SIZE, PEAK_RATE = 32, 0.01
ESTIMATES = ("f_cmi", "e_cmi", "ld_cmi", "e_cmi_pooled", "ld_cmi_pooled")


def train(inputs: Tensor, targets: Tensor, seed: int, *, steps: int) -> nn.Module:
    torch.manual_seed(seed)
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, 2)),
    ).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, total_steps=steps)
    for _ in range(steps):
        batch = torch.randperm(len(inputs))[:BATCH_SIZE]
        optimizer.zero_grad()
        F.cross_entropy(network(inputs[batch]), targets[batch]).backward()
        optimizer.step()
        schedule.step()
    return network


def table(studies: dict[int, GapStudy]) -> list[list[object]]:
    def column(n: int, study: GapStudy) -> dict[str, object]:
        gap, tightest = study.measured_gap, min(study.bounds[name].gap for name in ESTIMATES)
        return {
            "training error": f"{study.train_error:.5f}",
            "measured gap (95% interval)": f"{gap.mean:.4f} ({gap.low:.4f} to {gap.high:.4f})",
            "published measured gap": f"{PUBLISHED[n][0]:.4f}",
            **{
                f"`{name}` (bias floor)": (
                    f"{study.bounds[name].gap:.4f} ({study.bias_floors[name]:.4f})"
                )
                for name in ESTIMATES
            },
            "published `f_cmi`": f"{PUBLISHED[n][1]:.4f}",
            "published `f_cmi` / our tightest": PUBLISHED[n][1] / tightest,
            "our `f_cmi` / our tightest": study.bounds["f_cmi"].gap / tightest,
        }

    columns = [column(n, study) for n, study in studies.items()]
    return [[label, *(cells[label] for cells in columns)] for label in columns[0]]


def picture(studies: dict[int, GapStudy]) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes, sizes = figure.subplots(), list(studies)
    for label, colour, published in (
        ("f_cmi", "C0", 1),
        ("e_cmi_pooled", "C1", None),
        ("measured gap", "k", 0),
    ):
        ends = [study.intervals.get(label, study.measured_gap) for study in studies.values()]
        axes.plot(sizes, [x.mean for x in ends], "o-", color=colour, label=label)
        lows, highs = [x.low for x in ends], [x.high for x in ends]
        axes.fill_between(sizes, lows, highs, color=colour, alpha=0.15, linewidth=0)
        if published is not None:
            values = [PUBLISHED[n][published] for n in sizes]
            axes.plot(sizes, values, "x:", color=colour, label=f"{label}, published")
    axes.set(xscale="log", xlabel="n", ylabel="expected gap", ylim=(0, None))
    axes.set_xticks(sizes, map(str, sizes))
    axes.minorticks_off()
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = study_output.parser(__doc__)
    parser.add_argument("--root", required=True, help="the folder with MNIST's four files")
    parser.add_argument("--sizes", type=int, nargs="+", default=list(STEPS), choices=list(STEPS))
    parser.add_argument("--supersamples", type=int, default=5)
    parser.add_argument("--splits", type=int, default=30)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs, to resume from")
    options = parser.parse_args()
    config = DataConfig(name="mnist49", root=options.root, test_size=1, reserved=0)
    pool = load_split(config, seed=0).train
    studies = {
        n: measure_gap(
            functools.partial(train, steps=STEPS[n]),
            torch.from_numpy(pool.inputs),
            torch.from_numpy(pool.targets),
            n=n,
            supersamples=options.supersamples,
            splits=options.splits,
            workers=options.workers,
            out=options.keep and options.keep / str(n),
            resume=options.keep is not None,
        )
        for n in options.sizes
    }
    shared = "overlapping" if any(study.overlapping for study in studies.values()) else "disjoint"
    study_output.write(
        options.out,
        "mnist_cmi",
        title="CMI estimates on MNIST 4 against 9",
        made_by=study_output.command(parser, options),
        header=["n", *map(str, studies)],
        rows=table(studies),
        remark=(
            f"{options.supersamples} {shared} supersamples with {options.splits} splits each. The "
            "published figures are those of Harutyunyan et al. (2021), for a CNN trained with "
            "Adam. The network here is not theirs: it has three convolutions and about 14,000 "
            f"weights, and takes {', '.join(str(STEPS[n]) for n in studies)} steps on batches of "
            f"{BATCH_SIZE}. As the learners differ, the last row compares the estimators alone. "
            "MNIST is by LeCun, Cortes and Burges."
        ),
        figure=picture(studies),
    )


if __name__ == "__main__":
    main()
