"""The convex schedule: measured excess risk under its bound, as n grows."""

import numpy as np
import study_output
import torch
from matplotlib.figure import Figure
from scipy import special, stats

import itgen

# Points lie on a sphere of radius SPREAD around a centre of norm RADIUS, which is the best w. The
# loss ‖w − z‖ is convex and 1-Lipschitz, and stays in an interval of length 2·SPREAD for each w.
PARAMETERS, RADIUS, SPREAD, STEPS = 5, 1.0, 0.5, 2000
SIZES = (10, 100, 1_000, 10_000, 100_000)
CENTRE = np.full(PARAMETERS, RADIUS / PARAMETERS**0.5)


def excess_risks(weights: np.ndarray) -> np.ndarray:
    """E‖w − z‖ − E‖centre − z‖, by quadrature over the cosine between z and w at the centre."""
    cosines, masses = special.roots_jacobi(400, *[(PARAMETERS - 3) / 2] * 2)
    offsets = np.linalg.norm(weights - CENTRE, axis=1, keepdims=True)
    distances = np.sqrt(offsets**2 - 2 * offsets * SPREAD * cosines + SPREAD**2)
    return distances @ masses / masses.sum() - SPREAD


def average_iterates(n: int, schedule: itgen.theory.ConvexSchedule, runs: int) -> np.ndarray:
    """Independent runs side by side: each row of the weights has its own sample and noise."""
    generator = np.random.default_rng(n)
    directions = generator.standard_normal((runs, n, PARAMETERS), dtype=np.float32)
    directions /= np.linalg.norm(directions, axis=2, keepdims=True)
    weights = torch.zeros(runs, PARAMETERS, dtype=torch.float64, requires_grad=True)
    optimizer = itgen.SGLD([weights], lr=schedule.lr, noise_std=schedule.noise_std, seed=n)
    total = torch.zeros_like(weights)
    for _ in range(STEPS):
        total += weights.detach()
        points = CENTRE + SPREAD * directions[np.arange(runs), generator.integers(n, size=runs)]
        optimizer.zero_grad()
        (weights - torch.from_numpy(points)).norm(dim=1).sum().backward()
        optimizer.step()
    return total.numpy() / STEPS


def main() -> None:
    parser = study_output.parser(__doc__)
    parser.add_argument("--runs", type=int, default=100)
    options = parser.parse_args()
    rows = []
    for n in SIZES:
        schedule = itgen.theory.convex_schedule(
            radius=RADIUS, lipschitz=1, sub_gaussian=SPREAD, steps=STEPS, parameters=PARAMETERS, n=n
        )
        risks = excess_risks(average_iterates(n, schedule, options.runs))
        margin = stats.t.ppf(0.975, options.runs - 1) * stats.sem(risks)
        figures = (schedule.lr, schedule.noise_std, risks.mean(), margin, schedule.excess_risk)
        rows.append([f"{n:,}", *figures, "yes" if risks.mean() <= schedule.excess_risk else "NO"])

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    means, margins, bounds = np.transpose([row[3:6] for row in rows])
    axes.plot(SIZES, bounds, label="bound")
    axes.errorbar(SIZES, means, margins, fmt="ko-", label="measured")
    axes.set(xscale="log", yscale="log", xlabel="n", ylabel="expected excess risk")
    axes.legend(frameon=False)
    study_output.write(
        options.out,
        "convex_case",
        title="The convex case",
        made_by=study_output.command(parser, options),
        header=["n", "lr", "noise_std", "excess risk", "± (95%)", "bound", "under it"],
        rows=rows,
        remark=(
            f"The distance to a point on a sphere of radius {SPREAD} in {PARAMETERS} dimensions, "
            f"whose centre has norm {RADIUS:g}; {STEPS:,} steps on one point each; means over "
            f"{options.runs} runs, each with its own sample and its risk by quadrature."
        ),
        figure=figure,
    )


if __name__ == "__main__":
    main()
