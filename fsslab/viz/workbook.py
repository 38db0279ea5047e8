"""A study in a notebook: a widget for each question, and the verdicts at the end."""

import base64
import html
from collections.abc import Hashable, Sequence

import ipywidgets as widgets
from IPython.display import HTML

from fsslab.data.tables import csv_text
from fsslab.errors import require_choice
from fsslab.storage.hashing import digest
from fsslab.storage.run_store import open_run
from fsslab.studies import Finding, run
from fsslab.studies.study import Study
from fsslab.viz import tables
from fsslab.viz.findings import plot_finding
from fsslab.viz.panel import Panel, picture, shots_menu

_STYLE = """<style>
.fsslab {line-height: 1.4} .fsslab table {border-collapse: collapse; font-size: 12px}
.fsslab table {margin: 4px 0 12px; table-layout: auto}
.fsslab th, .fsslab td {border: 0; padding: 2px 8px; text-align: right; vertical-align: top; white-space: nowrap}
.fsslab tbody th, .fsslab .prose td, .fsslab .prose th {text-align: left} .fsslab .prose td {white-space: normal}
.fsslab thead {border-bottom: 1px solid #999} .fsslab a {text-decoration: underline}
.fsslab .pair {display: flex; flex-wrap: wrap; gap: 0 32px} .fsslab .pair > div {max-width: 100%; overflow-x: auto}
</style>"""


class Explorer(Panel):
    """One question, asked again whenever its data sets or shots change. ``finding`` is the answer on show."""

    def __init__(self, question: str, study: Study, controls: Sequence[str]) -> None:
        self._question, self._study = question, study
        self._findings: dict[Hashable, Finding] = {}
        names = list(study.available)
        self.datasets = widgets.SelectMultiple(
            options=names, value=study.domains, rows=min(len(names), 6), description="Data sets"
        )
        self.shots = shots_menu(study.shots)
        for name in controls:
            require_choice("control", name, ("datasets", "shots"))
        super().__init__([getattr(self, name) for name in controls])

    @property
    def finding(self) -> Finding:
        datasets, shots = choice = self.datasets.value, self.shots.value
        if choice not in self._findings:
            self._findings[choice] = run(self._question, self._study.choose(datasets, shots or None))
        return self._findings[choice]

    def _render(self) -> str:
        """Drawing takes longer than anything else about a stored answer, so the page is stored too."""
        finding = self.finding
        stored_run = open_run("view", self._question, [type(self), self._question, digest(finding.to_record())])
        return stored_run.load_or_compute_json("page", lambda: self._page(finding))

    def _page(self, finding: Finding) -> str:
        sides = {"Ours, with 95% intervals": finding.table, f"Published ({finding.source})": finding.published}
        pair = "".join(
            f"<div><b>{html.escape(title)}</b>{tables.wide(table, finding.axes).to_html(border=0)}</div>"
            for title, table in sides.items()
            if not table.empty and "y" not in table
        )
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in finding.notes)
        exports = {"csv": ("CSV", csv_text(tables.both(finding))), "tex": ("LaTeX", tables.latex(finding))}
        links = " · ".join(
            f'<a download="{self._question}.{suffix}" href="data:text/plain;base64,{_encoded(text)}">{name}</a>'
            for suffix, (name, text) in exports.items()
        )
        body = f'{picture(plot_finding(finding))}<div class="pair">{pair}</div><ul>{notes}</ul><p>Export: {links}</p>'
        return f'{_STYLE}<div class="fsslab">{body}</div>'


class Workbook:
    """Keeps a notebook's explorers, so that its last cell can gather what they show."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.explorers: dict[str, Explorer] = {}

    def explore(self, question: str, controls: Sequence[str] = ("datasets", "shots")) -> Explorer:
        self.explorers[question] = Explorer(question, self.study, controls)
        return self.explorers[question]

    def verdicts(self) -> HTML:
        table = tables.verdicts([explorer.finding for explorer in self.explorers.values()])
        return HTML(f'{_STYLE}<div class="fsslab">{table.to_html(index=False, border=0, classes="prose")}</div>')

    def __repr__(self) -> str:
        return f"{self.study}: {', '.join(self.study.domains)}"


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
