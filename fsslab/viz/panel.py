"""What fsslab's widgets share: controls over a view that is redrawn, with progress, when one changes."""

import base64
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

from fsslab.errors import InputError
from fsslab.viz.plots import Plot


class Frame(widgets.VBox):
    """Controls, a status line, progress and a view. Where widgets cannot run, the view stands in as plain HTML."""

    def __init__(self, controls: Sequence[widgets.Widget], *more: widgets.Widget) -> None:
        self._controls = controls
        self.status, self.progress, self.view = widgets.Label(), widgets.Output(), widgets.HTML()
        row = widgets.HBox(list(controls), layout={"flex_flow": "row wrap"})
        super().__init__([row, *more, self.status, self.progress, self.view])

    def attempt(self, work: Callable[[], None]) -> None:
        """Do something with the controls locked. Bad input and interrupts end in the status line."""
        self.status.value = "Working. Interrupt the kernel to stop; what is finished stays stored."
        for control in self._controls:
            control.disabled = True
        with self.progress:
            try:
                work()
                self.status.value = ""
            except (InputError, OSError, KeyboardInterrupt) as error:
                self.status.value = str(error) or "Stopped."
            finally:
                self.progress.clear_output()
                for control in self._controls:
                    control.disabled = False

    @staticmethod
    def is_live() -> bool:
        """papermill and nbconvert tell the kernel that nobody is there to answer it."""
        kernel = getattr(get_ipython(), "kernel", None)
        return kernel is not None and kernel.get_parent()["content"].get("allow_stdin", True)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        still = {"text/html": self.view.value, "text/plain": f"<{type(self).__name__}>"}
        return super()._repr_mimebundle_(**options) | still if self.is_live() else still


class Panel(Frame):
    """A view of the controls' values. Each choice is rendered once."""

    def __init__(self, controls: Sequence[widgets.Widget]) -> None:
        self._views: dict[Hashable, str] = {}
        super().__init__(controls)
        self._show()
        for control in controls:
            control.observe(lambda _: self.attempt(self._show), "value")

    def _render(self) -> str:
        """The HTML for the controls' values."""
        raise NotImplementedError

    def _show(self) -> None:
        choice = tuple(control.value for control in self._controls)
        try:
            if choice not in self._views:
                self._views[choice] = self._render()
        finally:
            self.view.value = self._views.get(choice, "")


def picture(plot: Plot) -> str:
    source = base64.b64encode(plot._repr_png_()).decode()
    return f'<img alt="figure" src="data:image/png;base64,{source}" style="max-width:100%">'


def dataset_menu(datasets: Iterable[Any]) -> widgets.Dropdown:
    return widgets.Dropdown(options=[(data.name, i) for i, data in enumerate(datasets)], description="Data set")


def shots_menu(shots: int | None) -> widgets.Dropdown:
    numbers = sorted({1, 2, 3, 5, shots or 1})
    options = [(str(n), n) for n in numbers] + ([("varying", 0)] if shots is None else [])
    return widgets.Dropdown(options=options, value=shots or 0, description="Shots", layout={"width": "180px"})
