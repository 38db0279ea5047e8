"""Labelling one image: with a brush, or with a name."""

import base64
import io
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import numpy as np
import traitlets
from PIL import Image, ImageDraw

from fsslab.data.images import read_image
from fsslab.labelling import LabelProject, MaskProject
from fsslab.labelling.pictures import COLOURS, overlay

_SIDE, _UNDO_STEPS = 900, 20


class Brush(anywidget.AnyWidget):
    """``width`` is a share of the picture's longer side. A stroke's points are shares of its width and height."""

    _esm = (Path(__file__).parent / "brush.js").read_text()
    picture, name, colour = (traitlets.Unicode().tag(sync=True) for _ in range(3))
    width = traitlets.Float().tag(sync=True)


class Painter(widgets.VBox):
    """Every stroke is saved as it ends."""

    def __init__(self, project: MaskProject) -> None:
        self._project, self._earlier = project, list[np.ndarray]()
        self.brush = Brush()
        self.tool = widgets.ToggleButtons(options=["Brush", "Outline", "Eraser"], style={"button_width": "80px"})
        self.size = widgets.FloatLogSlider(0.04, min=-2.7, max=-0.7, description="Size", readout=False)
        self.number = widgets.Dropdown(
            options=range(1, len(COLOURS) + 1), description="Class", layout={"width": "150px"}
        )
        self.undo = widgets.Button(description="Undo", layout={"width": "80px"})
        controls = widgets.HBox([self.tool, self.size, self.number, self.undo], layout={"flex_flow": "row wrap"})
        super().__init__([controls, self.brush])
        self.brush.on_msg(self._receive)
        self.undo.on_click(self._undo)
        for control in (self.tool, self.size, self.number):
            control.observe(self._set_brush, "value")
        self._set_brush()

    def show(self, file: Path) -> None:
        self._image, self._mask = read_image(file), self._project.mask(file)
        self._file, self._earlier = file, []
        self._redraw()

    def stroke(self, points: list[list[float]]) -> None:
        """The outline tool fills what the stroke encloses."""
        self._mask = self._project.mask(self._file)  # the file may have been edited since it was shown
        canvas, number = Image.fromarray(self._mask.copy()), 0 if self.tool.value == "Eraser" else self.number.value
        pen, path = ImageDraw.Draw(canvas), [(x * canvas.width, y * canvas.height) for x, y in points]
        if self.tool.value == "Outline":
            pen.polygon([*path, path[0]], number)
        else:
            width = self.size.value * max(canvas.size)
            pen.line(path, number, max(round(width), 1))
            for point in path:
                pen.circle(point, width / 2, number)
        self._earlier = [*self._earlier, self._mask][-_UNDO_STEPS:]
        self._keep(np.array(canvas))

    def _receive(self, _: Brush, stroke: dict[str, Any], __: Any) -> None:
        if stroke["name"] == self._file.name:  # or it was drawn while another image was on its way
            self.stroke(stroke["points"])

    def _undo(self, _: Any) -> None:
        if self._earlier:
            self._keep(self._earlier.pop())

    def _keep(self, mask: np.ndarray) -> None:
        self._project.paint(self._file, mask)
        self._mask = mask
        self._redraw()

    def _redraw(self) -> None:
        with self.brush.hold_sync():
            self.brush.name, self.brush.picture = self._file.name, data_url(overlay(self._image, self._mask, _SIDE))

    def _set_brush(self, _: Any = None) -> None:
        self.brush.width = 0.004 if self.tool.value == "Outline" else self.size.value
        self.brush.colour = "black" if self.tool.value == "Eraser" else COLOURS[self.number.value - 1]


class Namer(widgets.VBox):
    """A label is saved once it is entered."""

    def __init__(self, project: LabelProject) -> None:
        self._project = project
        self.picture, self.label = widgets.HTML(), widgets.Combobox(description="Label", continuous_update=False)
        super().__init__([self.label, self.picture])
        self.label.observe(lambda change: project.name(self._file, change["new"]), "value")

    def show(self, file: Path) -> None:
        self.picture.value = f'<img src="{data_url(overlay(read_image(file), None, _SIDE))}" style="height: 320px">'
        self._file, examples = file, self._project.examples
        self.label.options, self.label.value = sorted(set(examples.values())), examples.get(file, "")


def data_url(picture: Image.Image) -> str:
    picture.save(buffer := io.BytesIO(), "jpeg", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
