"""The MNIST MLP of Haghifam et al. (2020), with their curves' end values beside ours."""

from pathlib import Path

import study_output
from matplotlib.figure import Figure

from itgen.runs import RunFolder, load_config, run_sgld

CONFIG = Path(__file__).resolve().parents[1] / "configs" / "haghifam-mnist-mlp.yaml"
# For each of our bounds: whose it is, its published end value, and its colour.
BOUNDS = {
    "incoherence": ("Negrea et al. (2019)", 0.68, "C1"),
    "haghifam": ("Haghifam et al. (2020)", 0.45, "C0"),
    "trajectory_cmi": ("the information that `haghifam` bounds", None, "C2"),
}


def draw(run: RunFolder) -> Figure:
    steps, evaluations = run.steps(), run.evaluations()
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, (_, published, color) in BOUNDS.items():
        axes.plot(steps["step"], steps[f"gap_bound/{name}"], color=color, label=name)
        if published is not None:
            axes.plot(steps["step"][-1], published, "o", color=color, mfc="white", mew=1.5)
    axes.plot(evaluations["step"], evaluations["measured_gap"], "k.-", label="measured gap")
    axes.plot([], [], "o", color="gray", mfc="white", mew=1.5, label="published end value")
    axes.set(xlabel="step", ylabel="expected gap between test and training error")
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = study_output.parser(__doc__)
    parser.add_argument("--root", help="the folder with MNIST's files; else they are fetched")
    parser.add_argument(
        "--keep", type=Path, default=Path("runs/haghifam"), help="the run's folder, to go on from"
    )
    options = parser.parse_args()
    run = RunFolder(options.keep)
    if not (run.path / "result.json").exists():
        run_sgld(load_config(CONFIG, {"data.root": options.root}), run.path, resume=True)

    result, sgld = run.result(), run.config().sgld
    train, test = result["train_error"], result["test_error"]
    ratios = [result["bounds"][name]["gap"] / x for name, (_, x, _) in BOUNDS.items() if x]
    study_output.write(
        options.out,
        "haghifam",
        title="The MNIST MLP of Haghifam et al.",
        made_by=study_output.command(parser, options),
        header=["bound", "what it is", f"ours, at step {sgld.steps}", "published"],
        rows=[
            [f"`{name}`", source, result["bounds"][name]["gap"], published or "none"]
            for name, (source, published, _) in BOUNDS.items()
        ],
        remark=(
            f"One run of `configs/{CONFIG.name}`: Langevin dynamics without clipping on "
            f"{result['n']:,} images, with the paper's layers, step sizes and noise, from torch's "
            f"default initial weights. It ends with a training error of {train:.3f} and a test "
            f"error of {test:.3f}, so the measured gap is {test - train:.3f}. Each figure in the "
            "table estimates a bound on the expected gap; the last two rest on "
            f"{sgld.partners:,} pairs of a training and a test image. The published values are "
            "second-hand: both were read from a figure of Haghifam et al. (2020). "
            f"Ours are {ratios[0]:.2f} and {ratios[1]:.2f} times as large. We have not traced the "
            "difference; the initial weights may not be the paper's."
        ),
        figure=draw(run),
    )


if __name__ == "__main__":
    main()
