"""A grid over two features, both as a model reads it and in the columns' own units."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from itgen.data import Encoder
from itgen.errors import InputError
from itgen.report.reading import Finished
from itgen.runs import folder

_CELLS = 160


@dataclass(frozen=True, kw_only=True, eq=False)
class Plane:
    """Cells that cover a run's stored training rows.

    Attributes:
        grid: the encoded centre of each cell; its results reshape to `shape`, the first feature
            running along a row.
        edges: the cells' borders along each feature, in its own units.
        inputs, points: the rows, encoded and in their own units.
    """

    names: tuple[str, str]
    grid: np.ndarray
    edges: tuple[np.ndarray, np.ndarray]
    inputs: np.ndarray
    points: np.ndarray
    targets: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.edges[1]) - 1, len(self.edges[0]) - 1

    @property
    def centres(self) -> tuple[np.ndarray, ...]:
        return tuple((edges[1:] + edges[:-1]) / 2 for edges in self.edges)

    def frame(self, axes: Axes, bins: int = 5) -> None:
        axes.set(xlim=self.centres[0][[0, -1]], ylim=self.centres[1][[0, -1]])
        axes.spines[:].set_visible(True)
        axes.locator_params(nbins=bins)


def read_plane(run: Finished, encoder: Encoder) -> Plane:
    path = run.folder.path / folder.POINTS
    stored = folder.read_arrays(path)
    inputs, targets = stored.get("inputs", np.empty(0)), stored.get("targets", np.empty(0))
    if (
        encoder.axes is None
        or (inputs.dtype.kind, targets.dtype.kind, targets.ndim) != ("f", "i", 1)
        or inputs.shape != (max(1, len(targets)), 2)
        or not np.isfinite(inputs).all()
    ):
        raise InputError(f"{path} is damaged; restore it, or remove it to leave its figures out")
    points = encoder.original_units(inputs)
    # One far outlier would otherwise squeeze all other rows into a corner.
    first, last = np.quantile(points, [0.02, 0.98], axis=0)
    near = (points >= first - (last - first)) & (points <= last + (last - first))
    low = inputs.min(0, where=near, initial=inputs.max()).astype(np.float64)
    high = inputs.max(0, where=near, initial=inputs.min()).astype(np.float64)
    margin = np.where(high > low, 0.04 * (high - low), 1.0)
    borders = np.linspace(low - margin, high + margin, _CELLS + 1)
    centres = (borders[1:] + borders[:-1]) / 2
    edges = encoder.original_units(borders)
    # The encoder has an order of its own, and a reader expects the file's.
    a, b = (1, 0) if _comes_first(encoder.axes[1], encoder.axes[0], encoder.layout) else (0, 1)
    mesh = np.meshgrid(*centres.T, indexing="ij" if a else "xy")
    return Plane(
        names=(encoder.axes[a], encoder.axes[b]),
        grid=np.stack(mesh, -1).reshape(-1, 2).astype(np.float32),
        edges=(edges[:, a], edges[:, b]),
        inputs=inputs,
        points=points[:, [a, b]],
        targets=targets,
    )


def _comes_first(name: str, other: str, layout: tuple[str, ...]) -> bool:
    return name in layout and other in layout[layout.index(name) :]
