"""A project in a notebook: choose an image, label it, label the rest, and go on with the least certain."""

import html
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from fsslab.data.images import read_image
from fsslab.errors import InputError
from fsslab.labelling import MaskProject
from fsslab.labelling.pictures import overlay
from fsslab.viz.editors import Namer, Painter, data_url
from fsslab.viz.panel import Frame

_THUMBNAIL, _MOST_EXAMPLES = 150, 12


class Studio(Frame):
    """Where widgets cannot run, as under papermill, the examples that exist label the rest at once."""

    def __init__(self, project: Any) -> None:
        self.project = project
        self.editor = Painter(project) if isinstance(project, MaskProject) else Namer(project)
        self.image = widgets.Dropdown(description="Image")
        self.upload = widgets.FileUpload(accept="image/*", multiple=True)
        self.run = widgets.Button(description="Label the rest", button_style="primary")
        self.next = widgets.Button(description="Least certain next", layout={"width": "160px"})
        super().__init__([self.image, self.upload, self.run, self.next], self.editor)
        self.image.observe(self._on(self._open), "value")
        self.upload.observe(self._on(self._receive), "value")
        self.run.on_click(self._on(self._label_the_rest))
        self.next.on_click(self._on(self._open_least_certain))
        self._list_files()
        self.view.value = self._examples()
        if project.examples and not self.is_live():
            self._label_the_rest()

    def _on(self, work: Callable[[], None]) -> Callable[[Any], None]:
        return lambda _: self.attempt(work)

    def _list_files(self) -> None:
        names, chosen = [file.name for file in self.project.files], self.image.value
        self.image.options = names
        self.image.value = chosen if chosen in names else next(iter(names), None)

    def _open(self) -> None:
        self.editor.layout.display = "none"
        if self.image.value:
            self.editor.show(self.project.folder / self.image.value)
            self.editor.layout.display = None

    def _receive(self) -> None:
        errors = []
        for file in self.upload.value:
            try:
                self.project.add(file["name"], bytes(file["content"]))
            except InputError as error:
                errors.append(str(error))
        self._list_files()
        if errors:
            raise InputError(" ".join(errors))

    def _open_least_certain(self) -> None:
        if not (files := self.project.least_certain(1)):
            raise InputError("Press “Label the rest” first." if self.project.results is None else "All are labelled.")
        self.image.value = files[0].name

    def _label_the_rest(self) -> None:
        project = self.project
        table = project.run().set_index("file")
        try:
            trust = repr(project.trust())
        except InputError as error:
            trust = str(error)
        lines = [f"Labelled {table['error'].isna().sum()} images, into {project.out}.", trust, *table["error"].dropna()]
        cards = []
        for file in project.least_certain():
            row = table.loc[str(file)]
            shown = project.overlay(file) if "mask" in row else file
            cards.append(_card(shown, None, file.name, row.get("label", ""), f"certainty {row['certainty']:.2f}"))
        text = "".join(f"<p>{html.escape(line)}</p>" for line in lines)
        self.view.value = text + self._examples() + _gallery("The least certain, to label next", cards)

    def _examples(self) -> str:
        masks, examples = isinstance(self.project, MaskProject), list(self.project.examples.items())[:_MOST_EXAMPLES]
        cards = [_card(f, own, f.name) if masks else _card(f, None, f.name, own) for f, own in examples]
        return _gallery("Examples", cards)


def _card(image: Path, mask: Any, *captions: str) -> str:
    source = data_url(overlay(read_image(image), mask, 2 * _THUMBNAIL))
    caption = "<br>".join(html.escape(text) for text in captions if text)
    style = f"margin: 0; width: {_THUMBNAIL}px; font-size: 12px; line-height: 1.3; overflow-wrap: anywhere"
    return f'<figure style="{style}"><img src="{source}" style="width: 100%; display: block">{caption}</figure>'


def _gallery(title: str, cards: list[str]) -> str:
    row = f'<div style="display: flex; flex-wrap: wrap; gap: 8px; margin: 0 0 8px">{"".join(cards)}</div>'
    return f"<b>{title}</b>{row}" if cards else ""
