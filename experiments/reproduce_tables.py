"""The tables and the picture of reproduce.py, with the published figures to compare with."""

# ruff: noqa: E501
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Result = Mapping[str, Any]
Results = Mapping[str, Sequence[Result]]

# Each config's data set, method and model.
RECORDS = {
    "mnist": ("mnist", "SGLD", "linear, wavelet features"),
    "mnist-pixels": ("mnist", "SGLD", "CNN, learned start"),
    "mnist-scratch": ("mnist", "SGLD", "CNN from scratch"),
    "mnist-gaussian": ("mnist", "PAC-Bayes", "MLP, random prior"),
    "mnist-gaussian-prior": ("mnist", "PAC-Bayes", "CNN, learned prior"),
    "fashion-mnist": ("fashion-mnist", "SGLD", "linear, wavelet features"),
    "fashion-mnist-pixels": ("fashion-mnist", "SGLD", "CNN, learned start"),
    "fashion-mnist-minibatch": ("fashion-mnist", "SGLD", "MLP, batches of 640"),
    "cifar10": ("cifar10", "SGLD", "linear, wavelet features"),
    "cifar10-pretrained": ("cifar10", "SGLD", "linear, frozen DINOv2"),
    "sst2": ("sst2", "SGLD", "linear, frozen text encoder"),
}
POISSON = "fashion-mnist-poisson"
DRAWN = {"mnist": "MNIST", "fashion-mnist": "Fashion-MNIST", "cifar10": "CIFAR-10"}
# Data set, source, figure, whether it certifies a risk, and how it differs from ours.
PUBLISHED = [
    ("mnist", "Pérez-Ortiz et al. 2021, learned prior", 0.0155, True, "PAC-Bayes CNN, prior trained on half of the data; second-hand"),
    ("mnist", "Luo, Luo and Li 2022", 0.037, True, "rounded gradient descent without noise, learned prior, δ = 0.1; submitted version"),
    ("mnist", "Lotfi et al. 2022, data-free prior", 0.116, True, "PAC-Bayes by compression; second-hand"),
    ("mnist", "Wu et al. 2024", 0.158, True, "Recursive PAC-Bayes, learned priors, δ = 0.035"),
    ("mnist", "Pérez-Ortiz et al. 2021, random prior, CNN", 0.2165, True, "PAC-Bayes, Gaussian weights, δ = 0.035; second-hand"),
    ("mnist", "Lampert et al. 2026", 0.248, True, "an MLP trained by DP-SGD; second-hand"),
    ("mnist", "Pérez-Ortiz et al. 2021, random prior, MLP", 0.32, True, "PAC-Bayes, Gaussian weights, δ = 0.035; second-hand"),
    ("mnist", "Haghifam et al. 2020", 0.165, False, "Langevin dynamics, CNN, n = 20,000; read from a figure"),
    ("mnist", "Negrea et al. 2019", 0.21, False, "on the same runs; read from a figure"),
    ("fashion-mnist", "Wu et al. 2024", 0.242, True, "Recursive PAC-Bayes, learned priors, δ = 0.035"),
    ("fashion-mnist", "Haghifam et al. 2020", 0.48, False, "Langevin dynamics, CNN, n = 20,000; read from a figure"),
    ("fashion-mnist", "Negrea et al. 2019", 0.83, False, "on the same runs; read from a figure"),
    ("cifar10", "Lampert et al. 2026", 0.716, True, "DP-SGD; second-hand"),
]  # fmt: skip
# PBGNet (Letarte et al., 2019), with a random prior and with a learned one.
PBGNET = {
    "adult": (0.214, 0.164),
    "mnist17": (0.040, 0.010),
    "mnist49": (0.139, 0.028),
    "mnist56": (0.089, 0.018),
    "mnist-low-high": (0.162, 0.033),
}
_PRIORS = ("-linear", "", "-prior")
LISTED = [*RECORDS, POISSON, *(task + prior for task in PBGNET for prior in _PRIORS)]
_INTRODUCTION = (
    "Written by `python experiments/reproduce.py`. A cell has a figure for each seed, from 0 on, and "
    "each certificate holds by itself at δ = 0.05. The time is that of the slowest seed, on one thread, "
    "with a pretrained encoder's features already cached. [Results](../results.md) says how to read "
    "the comparisons."
)
_BESIDE = (
    "The column *without the charge* treats the config as if it had been fixed in advance, as most "
    "papers do; it is no certificate where `candidates` exceeds 1. The *held-out* bound is for the same "
    "network and features, trained without noise on all the training rows at the first seed, and "
    "needs the test file."
)


def _up(values: Iterable[float]) -> str:
    return ", ".join(f"{math.ceil(value * 1e4) / 1e4:.4f}" for value in values)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any] | None]) -> str:
    lines = [header, ["---"] * len(header), *filter(None, rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _header(*more: str) -> list[str]:
    return ["config", "certificate", "test error", *more, "n", "candidates", "CPU s"]


def _cells(name: str, runs: Sequence[Result], more: Sequence[str]) -> list[str]:
    certificates = _up(run["bounds"]["certificate"]["risk"] for run in runs)
    errors = ", ".join(f"{run['test_error']:.4f}" for run in runs)
    sizes = [f"{runs[0]['n']:,}", f"{runs[0]['candidates']:.2g}"]
    return [
        f"`{name}`",
        certificates,
        errors,
        *more,
        *sizes,
        f"{max(run['seconds'] for run in runs):.0f}",
    ]


def _written_rows(path: Path) -> dict[str, list[str]]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| `")
    )
    return {row[0].strip("`"): row for row in rows}


def _own_columns(name: str, runs: Sequence[Result]) -> list[str]:
    if name in RECORDS:
        beside = [_up(run["uncharged"] for run in runs), _up([runs[0]["held_out"]])]
        return [*beside, ", ".join(RECORDS[name][1:])]
    if name == POISSON:
        gaps = [
            _up(run["bounds"][bound]["gap"] for run in runs) for bound in ("subsampled", "pensia")
        ]
        return [*gaps, ", ".join(f"{run['test_error'] - run['train_error']:.4f}" for run in runs)]
    task = name.removesuffix("-prior")
    return [f"{PBGNET[task][task != name]:.3f}" if task in PBGNET else ""]


def write_tables(results: Results, path: Path) -> None:
    """A config that has no results keeps the row that `path` has for it."""
    rows = _written_rows(path)
    rows |= {name: _cells(name, runs, _own_columns(name, runs)) for name, runs in results.items()}
    published = (
        [d, s, x, "risk" if risk else "expected gap", how] for d, s, x, risk, how in PUBLISHED
    )
    parts = [
        "# Results: certificates",
        _INTRODUCTION,
        "## Images and text",
        _table(_header("without the charge", "held-out", "model"), map(rows.get, RECORDS)),
        _BESIDE,
        "## Published figures, ten classes",
        _table(["data", "source", "figure", "bounds", "differences"], published),
        "## SGLD with Poisson batches",
        _table(_header("`subsampled` gap", "`pensia` gap", "measured gap"), [rows.get(POISSON)]),
        "## Sign networks, two classes",
        _table(_header("PBGNet"), (rows.get(task + prior) for task in PBGNET for prior in _PRIORS)),
    ]
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _numbers(cell: str) -> list[float]:
    return [float(number) for number in cell.split(",")]


def write_picture(tables: Path, path: Path) -> None:
    rows, figure = _written_rows(tables), Figure(figsize=(8, 6.5), layout="constrained")
    panels = figure.subplots(len(DRAWN), 1, height_ratios=[11, 4, 3])
    for axes, (data, title) in zip(panels, DRAWN.items(), strict=True):
        ours = {
            f"itgen {method}: {model}": rows[name]
            for name, (own, method, model) in RECORDS.items()
            if own == data and name in rows
        }
        bars = {label: max(_numbers(row[1])) for label, row in ours.items()}
        bars |= {source: x for name, source, x, risk, _ in PUBLISHED if name == data and risk}
        labels = sorted(bars, key=bars.__getitem__, reverse=True)
        colours = ["#1f6fb2" if label in ours else "#b5b9be" for label in labels]
        drawn = axes.barh(labels, [bars[label] for label in labels], color=colours, height=0.65)
        axes.bar_label(drawn, [f"{bars[label]:g}" for label in labels], padding=3)
        for label, row in ours.items():
            errors = _numbers(row[2])
            axes.plot(
                errors, [labels.index(label)] * len(errors), "|", color="white", markersize=10
            )
        axes.set_title(title, loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.12)
    panels[-1].set_xlabel("certified risk (ours: worst seed; white marks: test errors)")
    figure.savefig(path, dpi=130)
