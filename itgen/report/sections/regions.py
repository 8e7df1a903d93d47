"""For data with two features: what each predictor decides, in the columns' own units."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from itgen.errors import InputError
from itgen.report import drawing
from itgen.report.drawing import MUTED, as_label
from itgen.report.parts import Exhibit, Section
from itgen.report.plane import Plane, read_plane
from itgen.report.reading import Finished, of_kind
from itgen.report.sections import patterns
from itgen.runs import folder
from itgen.runs.predictor import Predictor
from itgen.runs.result import RunResult

_MARKERS = "o^sDvP<X>*"
_MOST_NAMED = 12


def sections(runs: Sequence[Finished], factory: str | None) -> list[Section]:
    planar = [run for run in of_kind(runs, RunResult) if (run.folder.path / folder.POINTS).exists()]
    if not planar:
        return []
    plots, notes, networks, axes = [], [], [], []
    for run in planar[: drawing.MOST_RUNS]:
        stored = folder.read_model(run.folder)
        needed = run.result.trained_by.stored_factory(stored["model"])
        if needed is not None and needed != factory:
            notes.append(
                f"{run.label} is not drawn, since its network is built by {needed}. itgen never "
                "imports code that a run folder names. Pass --model.factory to allow it."
            )
            continue
        voting = run.result.trained_by.randomized
        try:
            predictor = Predictor(run.folder.path, factory=needed and factory, vote=voting, seed=0)
        except InputError as error:
            if needed is None:
                raise
            notes.append(f"{run.label} is not drawn: {error}.")
            continue
        plane = read_plane(run, predictor.encoder)
        decisions = predictor.predict_encoded(plane.grid, check=False).reshape(plane.shape)
        title = as_label(run.label, 34)
        figure = regions_figure(plane, decisions, predictor.classes, title)
        plots.append(
            drawing.finish(figure, f"{run.slug}-regions", f"{run.label}: decision regions")
        )
        axes.append(f"{plane.names[0]} (across) and {plane.names[1]} (up)")
        if voting:
            networks.append((run, stored, plane))
    if len(planar) > drawing.MOST_RUNS:
        notes.append(f"Only the first {drawing.MOST_RUNS} runs are drawn.")
    features = "; ".join(dict.fromkeys(axes))
    caption = (
        f"The predicted class over {features}, in the data's own units. The marks are a "
        "random sample of the training rows, with their true classes; far outliers are left out."
    )
    if networks:
        caption += (
            " For PAC-Bayes this is the posterior's majority vote, which has a certificate of its "
            "own in the table. A classifier drawn from the posterior varies around it."
        )
    exhibits = [Exhibit(plots=plots, caption=caption)] if plots else []
    regions = Section(anchor="regions", title="Decision regions", exhibits=exhibits, notes=notes)
    return [regions, *patterns.sections(networks)]


def _class_colours(count: int) -> np.ndarray:
    if count <= 9:
        return np.array(colormaps["Dark2" if count <= 8 else "Set1"](range(count)))[:, :3]
    return np.array(colormaps["turbo"](np.linspace(0.03, 0.97, count)))[:, :3]


def regions_figure(
    plane: Plane, decisions: np.ndarray, classes: Sequence[str], title: str
) -> Figure:
    if plane.targets.max() >= len(classes):
        raise InputError(f"{folder.POINTS} does not belong to its run; restore it, or remove it")
    colours = _class_colours(len(classes))
    named = len(classes) <= _MOST_NAMED
    labels = [as_label(label, 20) for label in classes]
    columns = 4 if max(map(len, labels)) <= 7 else 2
    figure, axes = drawing.canvas(drawing.HALF, 3.1)
    for decided in np.unique(decisions):
        tint = tuple(1 - 0.24 * (1 - colours[decided]))
        axes.contourf(*plane.centres, 1.0 * (decisions == decided), [0.5, 1.5], colors=[tint])
    entries: list[tuple[Artist, str]] = []
    for target in range(-1, len(classes)):
        colour = MUTED if target < 0 else tuple(colours[target])
        marker = _MARKERS[target % len(_MARKERS)]
        if len(points := plane.points[plane.targets == target]):
            across, up = points.T
            axes.plot(across, up, marker, color=colour, ms=3, mec="white", mew=0.25)
        if target >= 0 or len(points):
            handle = Line2D([], [], color=colour, marker=marker, markersize=5, linestyle="")
            entries.append((handle, "(another class)" if target < 0 else labels[target]))
    plane.frame(axes)
    axes.set(xlabel=as_label(plane.names[0]), ylabel=as_label(plane.names[1], 32), title=title)
    if named:
        drawing.legend(figure, entries, columns=columns)
    return figure
