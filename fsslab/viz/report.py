"""Executed notebooks as HTML."""

import html
import logging
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat
import papermill
from nbconvert import HTMLExporter

import fsslab
from fsslab.errors import InputError, require_choice
from fsslab.storage import write_text
from fsslab.storage.outputs import OutputDirectory
from fsslab.viz.parameters import list_assigned_names

_INDEX = "index.html"
_WIDGET = "application/vnd.jupyter.widget-view+json"


def notebooks() -> dict[str, Path]:
    """fsslab's own: inside the package when it is installed, and beside it in a checkout."""
    package = Path(fsslab.__file__).parent
    return {file.stem: file for home in (package, package.parent) for file in sorted(home.glob("notebooks/*.ipynb"))}


def write_reports(names: Sequence[str], out: Path, parameters: dict[str, Any]) -> Path:
    """Run notebooks, each with those of the parameters that it has, and give the index of the folder's reports."""
    sources = [_source(name) for name in names]
    declared_names = {source: _list_parameters(source) for source in sources}
    for name in parameters:
        require_choice("parameter", name, dict.fromkeys(chain(*declared_names.values())))
    sources_by_stem: dict[str, Path] = {}
    for source in sources:
        if not sources_by_stem.setdefault(source.stem, source).samefile(source):
            raise InputError(f"{sources_by_stem[source.stem]} and {source} have the same report name. Rename one.")
        if (out / source.name).resolve() == source.resolve():
            raise InputError(f"The report would overwrite the notebook {source}. Pass another `out`.")
    outputs = OutputDirectory(out)
    report_names = [name for source in sources for name in (source.name, f"{source.stem}.html")]
    outputs.require_replaceable(out / name for name in [*report_names, _INDEX])
    for source, declared in declared_names.items():
        try:
            _write_report(source, outputs, {name: value for name, value in parameters.items() if name in declared})
        finally:
            _write_index(outputs)
    return out / _INDEX


def _list_parameters(source: Path) -> list[str]:
    """Return the names in the cell tagged ``parameters``. papermill's own parser rejects many valid declarations."""
    try:
        cells = [cell for cell in nbformat.read(source, 4).cells if "parameters" in cell.metadata.get("tags", ())]
        return list_assigned_names(cells[0].source) if cells else []
    except (SyntaxError, ValueError) as error:
        raise InputError(f"Cannot read the parameters of the notebook {source}: {error}") from error


def _source(notebook: str) -> Path:
    if Path(notebook).is_file():
        return Path(notebook)
    require_choice("notebook", notebook, notebooks())
    return notebooks()[notebook]


def _write_index(outputs: OutputDirectory) -> None:
    rows = []
    for file in sorted(outputs.list_files()):
        if file.suffix != ".ipynb" or not file.exists() or not file.with_suffix(".html").exists():
            continue
        notebook = nbformat.read(file, 4)
        headings = (cell.source.partition("\n")[0] for cell in notebook.cells if cell.cell_type == "markdown")
        title = next((heading.lstrip("# ") for heading in headings), file.stem)
        given = notebook.metadata.get("papermill", {}).get("parameters", {})
        settings = ", ".join(f"{name}={value}" for name, value in given.items())
        link = f'<a href="{quote(file.stem)}.html">{html.escape(title)}</a>'
        rows.append(f"<li>{link} <small>{html.escape(settings)}</small></li>")
    style = "body {font: 16px/1.9 system-ui, sans-serif; max-width: 44em; margin: 3em auto} small {color: #555}"
    head = f'<!doctype html><meta charset="utf-8"><title>fsslab reports</title><style>{style}</style>'
    outputs.write_text(outputs.path / _INDEX, f"{head}<h1>fsslab reports</h1><ul>{''.join(rows)}</ul>")


def _write_report(source: Path, outputs: OutputDirectory, parameters: dict[str, Any]) -> None:
    """Write the executed notebook and its HTML page. A report has no kernel, so widgets become static images."""
    notebook_path = outputs.path / source.name
    page_path = outputs.path / f"{source.stem}.html"
    failure = None
    with outputs.write(notebook_path) as temporary_path:
        try:
            result = _execute_notebook(source, temporary_path, parameters)
        except papermill.PapermillExecutionError as error:
            failure = error
            result = nbformat.read(temporary_path, 4)
        result.metadata.papermill["output_path"] = str(notebook_path)
        result.metadata.pop("widgets", None)
        for cell in result.cells:
            for output in cell.get("outputs", ()):
                output.get("data", {}).pop(_WIDGET, None)
        write_text(temporary_path, nbformat.writes(result))
    if failure:
        outputs.remove_unmodified([page_path])
        message = f"{source.name} failed with {failure.ename}: {failure.evalue} See {notebook_path}."
        raise InputError(message) from failure
    offline = HTMLExporter(
        mathjax_url="",
        require_js_url="",
        mermaid_js_url="",
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
    outputs.write_text(page_path, offline.from_notebook_node(result, {"metadata": {"name": source.stem}})[0])


def _execute_notebook(source: Path, output_path: Path, parameters: dict[str, Any]) -> Any:
    """Run papermill, without its warnings about the declarations that it cannot parse. ``parameters`` are valid."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(("Passed unknown parameter", "Unable to parse line"))

    loggers = [logging.getLogger(name) for name in ("papermill", "papermill.translators")]
    for logger in loggers:
        logger.addFilter(is_relevant)
    try:
        progress_bar = {"desc": source.stem}
        return papermill.execute_notebook(
            source, output_path, parameters, kernel_name="python3", progress_bar=progress_bar
        )
    finally:
        for logger in loggers:
            logger.removeFilter(is_relevant)
