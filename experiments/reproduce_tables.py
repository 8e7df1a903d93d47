"""The tables and the picture of reproduce.py, with the published figures to compare with."""

# ruff: noqa: E501
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Result = Mapping[str, Any]
Results = Mapping[str, Sequence[Result]]

TEN_CLASSES = {
    "mnist": "linear, fixed wavelet features",
    "mnist-pixels": "CNN, pixels",
    "fashion-mnist": "linear, fixed wavelet features",
    "fashion-mnist-pixels": "CNN, pixels",
    "fashion-mnist-minibatch": "MLP, whitened pixels, batches of 640",
}
PACBAYES_HEADING = "## PAC-Bayes, two classes"
# Data set, source, figure, whether it certifies a risk, and how it differs from ours.
PUBLISHED = [
    ("mnist", "Pérez-Ortiz et al. 2021, learned prior", 0.0155, True, "PAC-Bayes CNN, prior trained on half of the data; second-hand"),
    ("mnist", "Luo, Luo and Li 2022", 0.037, True, "rounded gradient descent without noise, learned prior, δ = 0.1; submitted version"),
    ("mnist", "Wu et al. 2024", 0.158, True, "Recursive PAC-Bayes, learned priors, δ = 0.035"),
    ("mnist", "Pérez-Ortiz et al. 2021, data-free prior", 0.2165, True, "PAC-Bayes CNN, δ = 0.035; second-hand"),
    ("mnist", "Lampert et al. 2026", 0.248, True, "an MLP trained by DP-SGD; second-hand"),
    ("mnist", "Haghifam et al. 2020", 0.165, False, "Langevin dynamics, CNN, n = 20,000; read from a figure"),
    ("mnist", "Negrea et al. 2019", 0.21, False, "on the same runs; read from a figure"),
    ("fashion-mnist", "Wu et al. 2024", 0.242, True, "Recursive PAC-Bayes, learned priors, δ = 0.035"),
    ("fashion-mnist", "Haghifam et al. 2020", 0.48, False, "Langevin dynamics, CNN, n = 20,000; read from a figure"),
    ("fashion-mnist", "Negrea et al. 2019", 0.83, False, "on the same runs; read from a figure"),
]  # fmt: skip
# PBGNet (Letarte et al., 2019), with a random prior and with a learned one.
PBGNET = {
    "adult": (0.214, 0.164),
    "mnist17": (0.040, 0.010),
    "mnist49": (0.139, 0.028),
    "mnist56": (0.089, 0.018),
    "mnist-low-high": (0.162, 0.033),
}


def certificate(result: Result) -> float:
    return result["bounds"]["certificate"]["risk"]


def _up(values: Iterable[float]) -> str:
    return ", ".join(f"{math.ceil(value * 1e4) / 1e4:.4f}" for value in values)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _row(name: str, runs: Sequence[Result], *more: Any) -> list[Any]:
    seconds = max(run["seconds"]["cpu"] for run in runs)
    errors = ", ".join(f"{run['test_error']:.4f}" for run in runs)
    sizes = [f"{runs[0]['n']:,}", f"{runs[0]['candidates']:.2g}"]
    return [f"`{name}`", _up(map(certificate, runs)), errors, *more, *sizes, f"{seconds:.0f}"]


def _header(*more: str) -> list[str]:
    return ["config", "certificate", "test error", *more, "n", "candidates", "CPU s"]


def _pacbayes_table(results: Results) -> str:
    rows = [
        _row(task + suffix, results[task + suffix], "" if paper is None else f"{paper:.3f}")
        for task, (random, learned) in PBGNET.items()
        for suffix, paper in (("-linear", None), ("", random), ("-prior", learned))
    ]
    return _table(_header("PBGNet"), rows)


def _sgld_tables(results: Results) -> str:
    poisson = results["fashion-mnist-poisson"]
    ran = {name: model for name, model in TEN_CLASSES.items() if name in results}

    def gaps(name: str) -> str:
        return _up(run["bounds"][name]["gap"] for run in poisson)

    measured = ", ".join(f"{run['test_error'] - run['train_error']:.4f}" for run in poisson)
    parts = [
        "# Results: certificates",
        "Written by `python experiments/reproduce.py`. A cell has a figure for each seed, from 0 on, and each "
        "certificate holds by itself at δ = 0.05. The time is that of the slowest seed, on one "
        "thread. [Results](../results.md) says how to read the comparisons.",
        "## SGLD, ten classes",
        _table(_header("model"), (_row(k, results[k], v) for k, v in ran.items())),
        "## Published figures, ten classes",
        _table(
            ["data", "source", "figure", "bounds", "differences"],
            (
                [d, s, x, "risk" if risk else "expected gap", how]
                for d, s, x, risk, how in PUBLISHED
            ),
        ),
        "## SGLD with Poisson batches",
        _table(
            _header("`subsampled` gap", "`pensia` gap", "measured gap"),
            [_row("fashion-mnist-poisson", poisson, gaps("subsampled"), gaps("pensia"), measured)],
        ),
    ]
    return "\n\n".join(parts)


def write_tables(results: Results, path: Path) -> None:
    """A method that has no results keeps the tables that `path` has for it."""
    earlier = path.read_text(encoding="utf-8") if path.exists() else ""
    sgld, _, pacbayes = (text.strip() for text in earlier.partition(PACBAYES_HEADING))
    if TEN_CLASSES.keys() & results.keys():
        sgld = _sgld_tables(results)
    if PBGNET.keys() <= results.keys():
        pacbayes = _pacbayes_table(results)
    path.write_text(f"{sgld}\n\n{PACBAYES_HEADING}\n\n{pacbayes}\n", encoding="utf-8")


def write_picture(results: Results, path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    panels = figure.subplots(2, 1, sharex=True, height_ratios=[3, 2])
    for axes, (data, title) in zip(
        panels, [("mnist", "MNIST"), ("fashion-mnist", "Fashion-MNIST")], strict=True
    ):
        ours = {
            f"itgen SGLD: {x}": results[k]
            for k, x in TEN_CLASSES.items()
            if k.startswith(data) and k in results
        }
        bars = {label: max(map(certificate, runs)) for label, runs in ours.items()}
        bars |= {source: x for name, source, x, risk, _ in PUBLISHED if name == data and risk}
        labels = sorted(bars, key=bars.__getitem__, reverse=True)
        colours = ["#1f6fb2" if label in ours else "#b5b9be" for label in labels]
        drawn = axes.barh(labels, [bars[label] for label in labels], color=colours, height=0.65)
        axes.bar_label(
            drawn, [_up([bars[k]]) if k in ours else f"{bars[k]:g}" for k in labels], padding=3
        )
        for label, runs in ours.items():
            errors = [run["test_error"] for run in runs]
            axes.plot(errors, [labels.index(label)] * len(runs), "|", color="white", markersize=10)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.12)
    panels[1].set_xlabel("certified risk (ours: worst seed; white marks: test errors)")
    figure.savefig(path, dpi=130)
