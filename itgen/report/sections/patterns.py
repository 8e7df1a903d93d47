"""A sign network's vote, taken apart by the pattern of signs in its first hidden layer.

The chance of class k at x is Σ_s Pr[s | x]·Pr[k | s], with Pr[s | x] = Π_j (1 + s_j·m_j(x))/2 and
m_j the mean of unit j's sign (Letarte, Germain, Guedj and Laviolette, 2019).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from itgen.core.streams import stream
from itgen.methods.pacbayes_storage import load_network
from itgen.models import Features
from itgen.pacbayes import SignNetwork
from itgen.pacbayes.posteriors.sign.layers import Signs
from itgen.report import drawing
from itgen.report.drawing import MEASURED, as_label
from itgen.report.parts import Exhibit, Section
from itgen.report.plane import Plane
from itgen.report.reading import Finished
from itgen.report.text import percent

_MOST_SHOWN, _ENUMERATED_WIDTH, _CANDIDATES, _DRAWS = 8, 12, 4096, 10_000


def shares(means: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """Pr[s | x], shaped (rows, patterns), from sign means (rows, h) and patterns (patterns, h)."""
    up, down = (np.log(np.maximum((1 + sign * means) / 2, 1e-300)) for sign in (1, -1))
    return np.exp(up @ (patterns > 0).T + down @ (patterns < 0).T)


def heaviest(means: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The patterns with the largest mean share over the rows, and those shares.

    In a wide layer, the candidates are each row's likeliest pattern and some random draws.
    """
    width = means.shape[1]
    if width <= _ENUMERATED_WIDTH:
        positive = (np.arange(2**width)[:, None] >> np.arange(width)) & 1 == 1
    else:
        repeated = np.resize(means, (_CANDIDATES, width))
        drawn = stream(seed, "report patterns").uniform(-1, 1, repeated.shape) < repeated
        positive = np.unique(np.concatenate([means > 0, drawn]), axis=0)
    patterns = np.where(positive, 1.0, -1.0)
    weights = shares(means, patterns).mean(0)
    order = np.argsort(-weights, kind="stable")[:_MOST_SHOWN]
    return patterns[order], weights[order]


@torch.no_grad()
def ballot(network: SignNetwork, pattern: np.ndarray, seed: int) -> np.ndarray:
    """Pr[k | s] for each class k, from draws of the later layers."""
    generator = stream(seed, "report ballots")
    signs = pattern[None]
    for layer in network.layers[1:]:
        u, v = (part.numpy() for part in layer.standardized(torch.float64))
        outputs = signs @ u.T + v + generator.standard_normal((_DRAWS, len(u)))
        signs = np.where(outputs > 0, 1.0, -1.0)
    winners = (outputs[:, 0] > 0).astype(int) if network.binary else outputs.argmax(1)
    return np.bincount(winners, minlength=len(network.classes)) / _DRAWS


def sections(networks: Sequence[tuple[Finished, Mapping[str, Any], Plane]]) -> list[Section]:
    """For PAC-Bayes runs, each with its stored model and its plane."""
    found = []
    for run, stored, plane in networks:
        if not stored["model"]["settings"].get("hidden"):  # It has no sign layers.
            continue
        network, features = load_network(stored["model"]), Features.from_state(stored["features"])
        if isinstance(network, SignNetwork):
            found.append(_section(run, network, features.transform, stored["classes"], plane))
    return found


@torch.no_grad()
def _section(
    run: Finished,
    network: SignNetwork,
    transform: Callable[[np.ndarray], torch.Tensor],
    classes: Sequence[str],
    plane: Plane,
) -> Section:
    anchor, title = f"{run.slug}-patterns", f"{run.label}: hidden patterns and the vote"
    signs = Signs(network.layers, network.hidden, network.posterior, network.input_scale)
    if len(network.hidden) > 1 and not signs.shares_signs:
        note = "In a tree posterior each unit draws signs of its own, so no one pattern votes."
        return Section(anchor=anchor, title=title, notes=[note])

    def means(inputs: np.ndarray) -> np.ndarray:
        return signs.first_means(network.embed(transform(inputs)).double()).numpy()

    width, seed = network.hidden[0], run.result.seed
    patterns, weights = heaviest(means(plane.inputs), seed)
    rows: list[dict[str, Any]] = []
    for pattern, weight in zip(patterns, weights, strict=True):
        chances = ballot(network, pattern, seed)
        rows.append(
            {
                "signs": "".join("+" if sign > 0 else "−" for sign in pattern),
                "share": float(weight),
                "choice": classes[int(chances.argmax())],
                "chance": f"{chances.max():.0%}",
            }
        )
    maps = shares(means(plane.grid), patterns).T.reshape(-1, *plane.shape)
    titles = [
        f"{number}: {percent(row['share'])}\nfor {as_label(row['choice'], 16)}"
        for number, row in enumerate(rows, 1)
    ]
    plot = drawing.finish(
        patterns_figure(plane, maps, titles), anchor, "Each hidden pattern's share over the plane"
    )
    caption = (
        "Each pattern's share of the vote at every point: the chance that a network drawn from the "
        "posterior has that pattern there. Dots are training rows."
    )
    context = {
        "rows": rows,
        "width": width,
        "rest": max(0.0, 1 - float(weights.sum())) if 2**width > len(rows) else None,
        "enumerated": width <= _ENUMERATED_WIDTH,
        "points": len(plane.inputs),
        "draws": _DRAWS,
    }
    return Section(
        anchor=anchor,
        title=title,
        template="patterns.html",
        context=context,
        exhibits=[Exhibit(plots=[plot], caption=caption)],
    )


def patterns_figure(plane: Plane, maps: np.ndarray, titles: Sequence[str]) -> Figure:
    columns = min(4, len(maps))
    rows = len(maps) // columns
    figure = Figure(figsize=(1 + 1.6 * columns, 0.5 + 1.8 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    for axes, values, title in zip(panels.flat, maps, titles, strict=True):
        mesh = axes.pcolormesh(
            *plane.edges, values, cmap="Purples", vmin=0, vmax=maps.max(), rasterized=True
        )
        axes.scatter(*plane.points[:300].T, 1, color=MEASURED, alpha=0.35, lw=0)
        plane.frame(axes)
        axes.locator_params(nbins=3)
        axes.set_title(title, fontsize=8, fontweight="normal")
    figure.supxlabel(as_label(plane.names[0]), fontsize=8.5)
    figure.supylabel(as_label(plane.names[1], 32), fontsize=8.5)
    figure.colorbar(
        mesh, ax=panels, label="share of the vote", format=PercentFormatter(1), pad=0.02
    )
    return figure
