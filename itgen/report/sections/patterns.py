"""A sign network's vote, taken apart by the pattern of signs in its first hidden layer.

The chance of class k at x is Σ_s Pr[s | x]·Pr[k | s], with Pr[s | x] = Π_j (1 + s_j·m_j(x))/2 and
m_j the mean of unit j's sign (Letarte, Germain, Guedj and Laviolette, 2019).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from itgen.core.streams import stream
from itgen.methods.pacbayes_storage import load_network
from itgen.models import Features
from itgen.pacbayes import SignNetwork
from itgen.pacbayes.posteriors.sign.layers import Signs
from itgen.report import drawing
from itgen.report.drawing import MEASURED, as_label
from itgen.report.parts import Column, Exhibit, Section, Table
from itgen.report.plane import Plane
from itgen.report.reading import Finished
from itgen.report.text import percent

_MOST_SHOWN, _ENUMERATED_WIDTH, _CANDIDATES, _DRAWS = 8, 12, 4096, 10_000
_PURPLE = (0.33, 0.15, 0.56)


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
                "chance": float(chances.max()),
            }
        )
    maps = shares(means(plane.grid), patterns).T.reshape(-1, *plane.shape)
    titles = [
        f"{number}: {percent(row['share'])}\nfor {as_label(row['choice'], 8)}"
        for number, row in enumerate(rows, 1)
    ]
    plot = drawing.finish(
        patterns_figure(plane, maps, titles), anchor, "Each hidden pattern's share over the plane"
    )
    caption = (
        f"Each pattern's share of the vote over {plane.names[0]} (across) and {plane.names[1]} "
        "(up): the chance that a network drawn from the posterior has that pattern there. The "
        "axes are those of the decision regions, and dots are training rows."
    )
    rest = max(0.0, 1 - float(weights.sum())) if 2**width > len(rows) else None
    return Section(
        anchor=anchor,
        title=title,
        template="patterns.html",
        context={"width": width},
        tables=[_table(anchor, rows, rest, points=len(plane.inputs))],
        exhibits=[Exhibit(plots=[plot], caption=caption)],
    )


def _table(name: str, rows: Sequence[Mapping[str, Any]], rest: float | None, points: int) -> Table:
    title = "Every pattern" if rest is None else "The heaviest patterns"
    cells = [
        [f"{k}: {' '.join(x['signs'])}", percent(x["share"]), x["choice"], f"{x['chance']:.0%}"]
        for k, x in enumerate(rows, 1)
    ]
    return Table(
        name=name,
        title=title + " that a random search found" * (len(rows[0]["signs"]) > _ENUMERATED_WIDTH),
        caption=f"Shares are averaged over {points:,} training rows. A pattern's choice is "
        f"estimated from {_DRAWS:,} draws of the later layers.",
        columns=[
            *(Column("Pattern", "name"), Column("Share of the vote")),
            *(Column("Votes for", "text"), Column("With chance")),
        ],
        rows=cells + [["All others", percent(rest), "–", "–"]] * (rest is not None),
        records=rows,
    )


def patterns_figure(plane: Plane, maps: np.ndarray, titles: Sequence[str]) -> Figure:
    columns = min(4, len(maps))
    rows = len(maps) // columns
    side, above, below = drawing.HALF / columns, 0.34, 0.55  # inches
    height = rows * (side + above) + below
    figure = Figure(figsize=(drawing.HALF, height))
    levels = MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(0, max(maps.max(), 1e-9))
    # Tints of one hue, which keep their order in dark mode.
    tints = [tuple(1 - x * (1 - np.array(_PURPLE))) for x in np.linspace(0, 1, len(levels) - 1)]
    for place, (values, title) in enumerate(zip(maps, titles, strict=True)):
        row, column = divmod(place, columns)
        bottom = (below + (rows - 1 - row) * (side + above) + 0.05) / height
        axes = figure.add_axes(
            ((column + 0.04) / columns, bottom, 0.92 / columns, 0.92 * side / height)
        )
        bands = axes.contourf(*plane.centres, values, levels, colors=tints)
        axes.plot(*plane.points[:150].T, ".", color=MEASURED, alpha=0.4, ms=2, mew=0)
        plane.frame(axes)
        axes.set(xticks=[], yticks=[])
        axes.set_title(title, fontsize=8.5, fontweight="normal", pad=3)
    key = figure.add_axes((0.2, 0.42 / height, 0.6, 0.08 / height))
    scale = figure.colorbar(bands, key, orientation="horizontal", ticks=levels[::2])
    scale.ax.xaxis.set_major_formatter(PercentFormatter(1))
    scale.set_label("share of the vote")
    return figure
