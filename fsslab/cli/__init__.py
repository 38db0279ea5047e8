"""The ``fsslab`` command. Its modules import torch only inside a command, so that help is instant."""

import io
import os
import sys
from pathlib import Path

import typer

import fsslab
from fsslab.cli import cache, data, evaluate, predict, report, train
from fsslab.cli.startup import reduce_startup_time
from fsslab.errors import InputError

app = typer.Typer(
    help="Few-shot segmentation and classification under domain shift.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    predict.segment,
    predict.classify,
    evaluate.evaluate,
    train.train,
    train.bank,
    train.urt,
    report.lab,
    report.report,
    report.figures,
):
    app.command()(command)
app.add_typer(data.app, name="data")
app.add_typer(cache.app, name="cache")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        fsslab.join_ranks()
        if os.environ["RANK"] != "0":
            sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    try:
        with reduce_startup_time():
            app(prog_name="fsslab")
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
