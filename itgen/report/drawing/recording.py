"""Drawing a figure once, and writing that drawing in any format.

`savefig` lays out every tick, label and legend again for each format, which is most of its time.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from matplotlib.artist import Artist
from matplotlib.backend_bases import FigureCanvasBase, GraphicsContextBase, RendererBase
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.transforms import Affine2D, TransformedPath

POINTS_PER_INCH = 72
# The font to write a text in, given the one that it was laid out in.
FontChoice = Callable[[str, FontProperties], FontProperties]


@dataclass(frozen=True)
class _Target:
    renderer: RendererBase
    scale: Affine2D
    font: FontChoice


class Recorder(RendererBase):
    """Keeps paths, markers and text, in points. It takes no images."""

    def __init__(self, figure: Figure) -> None:
        super().__init__()
        self._figure = figure
        self.strokes: list[tuple[GraphicsContextBase, Callable[[_Target, Any], None]]] = []

    def _keep(self, gc: GraphicsContextBase, stroke: Callable[[_Target, Any], None]) -> None:
        pen = GraphicsContextBase()
        pen.copy_properties(gc)
        self.strokes.append((pen, stroke))

    def flipy(self) -> bool:
        return False

    def get_canvas_width_height(self) -> tuple[float, float]:
        return self._figure.bbox.width, self._figure.bbox.height

    def draw_path(self, gc: Any, path: Any, transform: Any, rgbFace: Any = None) -> None:
        place = transform.frozen()
        self._keep(gc, lambda to, pen: to.renderer.draw_path(pen, path, place + to.scale, rgbFace))

    def draw_markers(
        self,
        gc: Any,
        marker_path: Any,
        marker_trans: Any,
        path: Any,
        trans: Any,
        rgbFace: Any = None,
    ) -> None:
        size, place = marker_trans.frozen(), trans.frozen()

        def stroke(to: _Target, pen: Any) -> None:
            scaled = (size + to.scale).frozen()
            to.renderer.draw_markers(pen, marker_path, scaled, path, place + to.scale, rgbFace)

        self._keep(gc, stroke)

    def draw_text(
        self,
        gc: Any,
        x: float,
        y: float,
        s: str,
        prop: FontProperties,
        angle: float,
        ismath: Any = False,
        mtext: Any = None,
    ) -> None:
        def stroke(to: _Target, pen: Any) -> None:
            across, up = to.scale.transform((x, y))
            if to.renderer.flipy():
                up = to.renderer.get_canvas_width_height()[1] - up
            to.renderer.draw_text(pen, across, up, s, to.font(s, prop), angle, mtext=mtext)

        self._keep(gc, stroke)


class _Canvas(FigureCanvasBase):
    """Gives the layout and the drawing one renderer, so that each text is measured once."""

    def __init__(self, figure: Figure) -> None:
        super().__init__(figure)
        self._recorder = Recorder(figure)

    def get_renderer(self) -> Recorder:
        return self._recorder


class _Replay(Artist):
    def __init__(self, recorder: Recorder, font: FontChoice) -> None:
        super().__init__()
        self._recorder, self._font = recorder, font

    def draw(self, renderer: RendererBase) -> None:
        scale = Affine2D().scale(float(renderer.points_to_pixels(1.0)))  # type: ignore[arg-type]
        target = _Target(renderer, scale, self._font)
        for kept, stroke in self._recorder.strokes:
            pen = renderer.new_gc()
            pen.copy_properties(kept)
            if (box := kept.get_clip_rectangle()) is not None:
                pen.set_clip_rectangle(box.transformed(scale))
            path, place = kept.get_clip_path()
            if path is not None and place is not None:
                pen.set_clip_path(TransformedPath(path, place + scale))  # type: ignore[arg-type]
            stroke(target, pen)
            pen.restore()


class Recording:
    """A figure that has been laid out and drawn."""

    def __init__(self, figure: Figure) -> None:
        figure.set_dpi(POINTS_PER_INCH)
        self._recorder = _Canvas(figure).get_renderer()
        figure.draw(self._recorder)
        self._size = figure.get_figwidth(), figure.get_figheight()

    def saved(self, kind: str, font: FontChoice = lambda _, own: own, **options: Any) -> bytes:
        """The file of that kind; `options` are those of `savefig`."""
        sheet = Figure(figsize=self._size, frameon=False)
        sheet.add_artist(_Replay(self._recorder, font))
        sheet.savefig(file := io.BytesIO(), format=kind, **options)
        return file.getvalue()
