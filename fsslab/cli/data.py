"""``fsslab data``: look at data sets, and fetch them."""

from pathlib import Path
from typing import Annotated

import typer

import fsslab
from fsslab.cli.options import DataOptions, Split, gather

app = typer.Typer(help="Look at data sets, and fetch them.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def info(
    source: str,
    split: Split = None,
    data_options: DataOptions = None,
    excluded: Annotated[bool, typer.Option("--excluded", help="List every excluded file.")] = False,
) -> None:
    """Show a dataset's counts, its excluded files, and how it departs from its benchmark."""
    dataset = fsslab.load_dataset(source, split=split, **gather(data_options))
    print(dataset)
    for reason, names in dataset.left_out.items() if excluded else ():
        print(f"\n{reason}:", *names, sep="\n  ")


@app.command()
def download(
    name: str,
    folder: Annotated[Path, typer.Option(envvar="FSSLAB_DATA", help="Where data sets are kept.")] = Path("data"),
) -> None:
    """Fetch a data set and its published lists, or say where to get them."""
    from fsslab.data.download import download

    print(download(name, folder.expanduser()))
