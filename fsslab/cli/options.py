"""Options that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fsslab.errors import InputError

Sources = Annotated[list[str], Argument(help="Data sets: folders, a folder of them, or built-in names.")]
Queries = Annotated[list[Path], Argument(help="Images, or folders of them.")]
Split = Annotated[str | None, Option(help="Use one split of the data, such as train, val or test.")]
DataOptions = Annotated[list[str] | None, Option("--data-option", help="A loader's NAME=VALUE, such as fold=0.")]
Settings = Annotated[list[str] | None, Option("--set", help="Any other option of the Python call, as NAME=VALUE.")]
Checkpoint = Annotated[Path | None, Option(help="Trained weights, or a bank's folder.")]
Backbone = Annotated[str | None, Option(help="A timm name, or resnet18-84.")]
ImageSize = Annotated[int | None, Option(help="The side that images are stretched to.")]
Steps = Annotated[int | None, Option(help="Gradient steps.")]
Seed = Annotated[int | None, Option(help="By default 0.")]
Device = Annotated[str | None, Option(help="By default cuda or mps if there is one, else cpu.")]
Precision = Annotated[
    str | None, Option(help="float32 or bfloat16; by default bfloat16 where it is native, but for TSA.")
]
Force = Annotated[bool, Option("--force", help="Compute again what is in the run store.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]


def gather(settings: list[str] | None = None, **options: Any) -> dict[str, Any]:
    """The options that were given, with ``NAME=VALUE`` settings. A value is JSON where it can be, else text."""
    given = {name: value for name, value in options.items() if value is not None}
    for setting in settings or ():
        name, equals, text = setting.partition("=")
        if not equals:
            raise InputError(f"The setting {setting!r} has no value. Write NAME=VALUE.")
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except json.JSONDecodeError:
            value = text
        given[name.strip().replace("-", "_")] = value
    return given
