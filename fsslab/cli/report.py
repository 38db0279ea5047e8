"""``fsslab lab``, ``report`` and ``fsslab figures``."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsslab.cli.options import gather


def lab(
    folder: Annotated[Path, Argument(help="Where your copies of the notebooks are kept.")] = Path("notebooks"),
    options: Annotated[list[str] | None, Option("--jupyter", help="An option for JupyterLab, as --port=9000.")] = None,
) -> None:
    """Open JupyterLab on fsslab's notebooks. Copies that exist already are left as they are."""
    from fsslab.storage import copy_file
    from fsslab.viz.report import notebooks

    for source in notebooks().values():
        if not (folder / source.name).exists():
            copy_file(source, folder / source.name)
    start = [sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", "--allow-root", str(folder / "00_start_here.ipynb")]
    os.execv(sys.executable, [*start, *(options or ())])


def report(
    names: Annotated[
        list[str] | None, Argument(help="Notebooks' paths, or names of fsslab's; by default 00_start_here.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Run all of fsslab's notebooks.")] = False,
    out: Annotated[Path, Option(help="The folder for the executed notebooks and their HTML.")] = Path("reports"),
    parameters: Annotated[list[str] | None, Option("--set", help="A notebook parameter, as NAME=VALUE.")] = None,
) -> None:
    """Run notebooks with papermill, and write them as indexed pages that read offline."""
    from fsslab.viz.report import notebooks, write_reports

    chosen = [*(notebooks() if everything else ()), *(names or ())] or ["00_start_here"]
    print(f"Wrote {write_reports(chosen, out, gather(parameters))}")


def figures(
    names: Annotated[list[str] | None, Argument(help="Questions or pictures; by default all.")] = None,
    out: Annotated[Path, Option(help="The folder for the figures and their data.")] = Path("figures"),
    page: Annotated[Path | None, Option(help="A Markdown file to list every claim in the folder in.")] = None,
    settings: Annotated[list[str] | None, Option("--set", help="A study's NAME=VALUE, such as seeds=5.")] = None,
) -> None:
    """Answer the papers' questions with three seeds and 48 episodes a cell, and draw them. This takes hours."""
    from fsslab.storage.outputs import OutputDirectory
    from fsslab.viz.figures import write_claims, write_figures

    if page:
        OutputDirectory(page.parent).require_replaceable([page])
    write_figures(names, out, gather(settings))
    if page:
        write_claims(out, page)
    print(f"Wrote {out}")
