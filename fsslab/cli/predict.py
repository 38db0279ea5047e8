"""``fsslab segment`` and ``classify``: a few labelled pictures in, labels for the rest out."""

__lazy_modules__ = [
    "fsslab.data.listing",
    "fsslab.labelling",
    "fsslab.labelling.queries",
    "fsslab.labelling.run",
    "pandas",
]

import sys
from pathlib import Path
from typing import Annotated

import pandas as pd
from typer import Argument, Option

import fsslab
from fsslab.cli import options as o
from fsslab.data.listing import image_files, subfolders
from fsslab.errors import InputError
from fsslab.labelling import batch
from fsslab.labelling.queries import list_queries
from fsslab.labelling.run import LabellingRun, create_segmentation_run


def segment(
    queries: o.Queries,
    image: Annotated[list[Path], Option(help="A support image. Repeat it for more shots.")],
    mask: Annotated[list[Path], Option(help="The mask of each support image, in the same order.")],
    out: Annotated[Path, Option(help="The folder for NAME_mask.png, the overlays and masks.csv.")],
    method: str = "auto",
    checkpoint: o.Checkpoint = None,
    backbone: o.Backbone = None,
    image_size: o.ImageSize = None,
    steps: o.Steps = None,
    device: o.Device = None,
    precision: o.Precision = None,
    settings: o.Settings = None,
    overwrite: o.Overwrite = False,
    foreground: Annotated[
        str | None, Option(help="The object's mask value or R,G,B, or white, black, interior, nonzero, classes.")
    ] = None,
) -> None:
    """Segment images from a few examples."""
    listing = list_queries(queries, [out])
    create_segmentation_run(listing, out).require_writable(overwrite, [*image, *mask])
    options = o.gather(
        settings,
        checkpoint=checkpoint,
        backbone=backbone,
        image_size=image_size,
        steps=steps,
        device=device,
        precision=precision,
    )
    predictor = fsslab.segmenter(method, **options).fit(image, mask, foreground=foreground)
    _finish(batch.segment_files(predictor, listing, out, overwrite=overwrite), f"masks to {out}")


def classify(
    support: Annotated[Path, Argument(help="A folder with a folder of example images for each class.")],
    queries: o.Queries,
    out: Annotated[Path, Option(help="The CSV file of labels.")] = Path("labels.csv"),
    method: str = "auto",
    checkpoint: o.Checkpoint = None,
    backbone: o.Backbone = None,
    image_size: o.ImageSize = None,
    steps: o.Steps = None,
    device: o.Device = None,
    precision: o.Precision = None,
    settings: o.Settings = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Label images from a few examples of each class."""
    listing = list_queries(queries, [out, support])
    classes = {folder: image_files(folder) for folder in subfolders(support)}
    if empty := [folder for folder, found in classes.items() if not found]:
        raise InputError(f"The class folder {empty[0]} holds no images. Add some, or remove it.")
    examples = [file for found in classes.values() for file in found]
    LabellingRun(listing, out).require_writable(overwrite, examples)
    options = o.gather(
        settings,
        checkpoint=checkpoint,
        backbone=backbone,
        image_size=image_size,
        steps=steps,
        device=device,
        precision=precision,
    )
    predictor = fsslab.classifier(method, **options).fit(examples, [file.parent.name for file in examples])
    _finish(batch.classify_files(predictor, listing, out, overwrite=overwrite), f"labels to {out}")


def _finish(table: pd.DataFrame, what: str) -> None:
    errors = table["error"].dropna()
    for error in errors:
        print(f"Skipped: {error}", file=sys.stderr)
    print(f"Wrote {len(table) - len(errors)} {what}")
    if len(errors):
        raise InputError(f"{len(errors)} of {len(table)} queries could not be read; they are named above.")
