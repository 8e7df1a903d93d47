"""The case with a known answer: floor <= exact information <= every upper bound."""

import functools

import numpy as np
import study_output
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import itgen
from itgen.studies import Snapshot, measure_gap

N, PARAMETERS, STEPS, LR = 50, 20, 6, 0.5
NOISES = (0.01, 0.03, 0.06, 0.12, 0.25, 0.5)
BOUNDS = ("gradient_norm", "incoherence", "subsampled_measured", "folds")


def half_squared_distance(outputs: Tensor, points: Tensor) -> Tensor:
    return (outputs - points).square().sum(1).mean() / 2


def train(inputs: Tensor, signs: Tensor, seed: int, *, noise_std: float) -> Snapshot:
    """SGLD on ½‖w − z‖² for z = sign·input. The floor needs a loss in [0, 1]: sgn⟨w, input⟩'s."""
    model = nn.Linear(1, PARAMETERS, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = itgen.SGLD(model.parameters(), lr=LR, noise_std=noise_std, seed=seed)
    points = TensorDataset(torch.ones(N, 1), signs[:, None] * inputs)
    accountant = itgen.Accountant(model, optimizer, points, loss_fn=half_squared_distance, folds=2)
    for batch in accountant.batches(steps=STEPS):
        accountant.backward(batch)
        optimizer.step()
    return Snapshot(
        step=STEPS,
        predictor=lambda rows: torch.where(rows @ model.weight > 0, 1, -1),
        report=accountant.report(evaluate=False),
    )


def main() -> None:
    parser = study_output.parser(__doc__)
    parser.add_argument("--supersamples", type=int, default=200)
    options = parser.parse_args()
    generator, pool = np.random.default_rng(0), 2 * N * options.supersamples
    inputs = torch.from_numpy(generator.standard_normal((pool, PARAMETERS), dtype=np.float32))
    signs = torch.from_numpy(generator.choice([-1, 1], pool))
    floors, exact, uppers = [], [], []
    for noise_std in NOISES:
        learner = functools.partial(train, noise_std=noise_std)
        study = measure_gap(
            learner, inputs, signs, n=N, supersamples=options.supersamples, splits=2
        )
        case = itgen.theory.gaussian_case([LR] * STEPS, noise_std, n=N, parameters=PARAMETERS)
        floors.append(study.information_floor)
        exact.append(case.information)
        uppers.append([study.bounds[name].information for name in BOUNDS])
    rows = [
        [
            *(noise_std, f"{floor.mean:.3g} ({floor.low:.3g} to {floor.high:.3g})", truth, *upper),
            "yes" if floor.mean <= truth <= min(upper) else "NO",
        ]
        for noise_std, floor, truth, upper in zip(NOISES, floors, exact, uppers, strict=True)
    ]

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, values, style in zip(
        BOUNDS, np.transpose(uppers), ("--", "--", ":", "-."), strict=True
    ):
        axes.plot(NOISES, values, style, label=name)
    axes.plot(NOISES, exact, "k-", label="exact")
    axes.plot(NOISES, [x.mean for x in floors], "o-", color="grey", label="floor")
    lows, highs = [x.low for x in floors], [x.high for x in floors]
    axes.fill_between(NOISES, lows, highs, color="grey", alpha=0.2, linewidth=0)
    axes.set(xscale="log", yscale="log", xlabel="noise_std", ylabel="information in nats")
    axes.legend(frameon=False)
    study_output.write(
        options.out,
        "gaussian_case",
        title="The Gaussian case",
        made_by=study_output.command(parser, options),
        header=[
            "noise_std",
            "floor (95% interval)",
            "exact",
            *(f"`{x}`" for x in BOUNDS),
            "in order",
        ],
        rows=rows,
        remark=(
            f"Nats, for {N} standard normal points in {PARAMETERS} dimensions and {STEPS} "
            f"full-batch steps at rate {LR} on the squared distance; means over "
            f"{2 * options.supersamples} runs. Nothing is clipped, so there is no a priori bound."
        ),
        figure=figure,
    )


if __name__ == "__main__":
    main()
