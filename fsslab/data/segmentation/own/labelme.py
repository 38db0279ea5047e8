"""LabelMe annotations: one JSON file for each image."""

import base64
import io
import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fsslab.data.images import Size
from fsslab.data.masks import VOID
from fsslab.data.segmentation.own.annotation import Annotated, Found
from fsslab.data.segmentation.own.geometry import align_with_image, get_declared_size, read_image_size
from fsslab.data.segmentation.own.image_paths import ImageResolver
from fsslab.data.tables import reading
from fsslab.storage import Record

_REMEDY = "Save it again in LabelMe."
_RESERVED_LABELS = {"_background_": 0, "__ignore__": VOID}
_MIN_POINT_COUNTS = {"point": 1, "points": 1, "mask": 1, "rectangle": 2, "circle": 2, "line": 2, "linestrip": 2}
_STROKE_WIDTH = 10
"""The width in pixels that LabelMe gives to lines and points."""


@dataclass
class LabelMeShapes:
    """Each shape with its value in one class's mask. Later shapes cover earlier ones, as in LabelMe's own export."""

    shapes: list[tuple[Record, int]]
    size: Size | None
    image_path: Path
    annotation_path: Path

    def draw(self) -> np.ndarray:
        image = open_image_source(self.image_path)
        canvas = Image.new("L", (self.size or read_image_size(image))[::-1])
        with reading(self.annotation_path, _REMEDY):
            for shape, value in self.shapes:
                _draw_shape(ImageDraw.Draw(canvas), shape, value)
        return align_with_image(np.array(canvas), image)


def open_image_source(path: Path) -> Path | Image.Image:
    """Return the image embedded in ``path`` if it is a LabelMe file, and otherwise ``path``."""
    if path.suffix.lower() != ".json":
        return path
    with reading(path, "Its `imageData` is not an image. Remove that key, and put the image beside the file."):
        return Image.open(io.BytesIO(base64.b64decode(json.loads(path.read_bytes())["imageData"])))


def read_labelme(documents: Mapping[Path, Record], resolver: ImageResolver) -> Found:
    """Read the LabelMe files of one directory, whose ``imageData`` may be reduced to a flag.

    The pixels come from ``imageData`` if present, as in LabelMe. Otherwise the image with the JSON file's stem takes
    precedence over ``imagePath``, which renaming leaves stale.
    """
    index = Found()
    image_paths = _locate_images(documents, resolver)
    for path, document in documents.items():
        image_path = image_paths.get(path)
        index.listed_paths.update([path, image_path or path])
        with reading(path, _REMEDY):
            shapes = [shape for shape in document["shapes"] if _is_complete(shape)]
            if len(shapes) < len(document["shapes"]):
                index.leave_out("shape with too few points", path.name)
            labels = dict.fromkeys(shape["label"] for shape in shapes if shape["label"] not in _RESERVED_LABELS)
            size = get_declared_size(document, "imageHeight", "imageWidth")
        pixel_path = path if document.get("imageData") else image_path
        if not labels:
            index.leave_out("image without an outline", (image_path or path).name)
        elif not pixel_path:
            index.leave_out("listed but missing", document.get("imagePath") or path.name)
        else:
            for label in labels:
                values = [_RESERVED_LABELS.get(shape["label"], int(shape["label"] == label)) for shape in shapes]
                drawing = LabelMeShapes(list(zip(shapes, values, strict=True)), size, pixel_path, path)
                index.samples.append(Annotated(str(label), image_path or path, path, drawing, pixel_path == path))
    return index


def _locate_images(documents: Mapping[Path, Record], resolver: ImageResolver) -> dict[Path, Path]:
    recorded = {path: str(document.get("imagePath") or "") for path, document in documents.items()}
    first_path = next(iter(documents))
    # The file's stem is an image's name here, so it must not be taken for the name of a split.
    resolved = resolver.resolve_paths(filter(None, recorded.values()), first_path.with_name("*.json"))
    by_stem = defaultdict(list)
    for directory in dict.fromkeys([first_path.parent, *(path.parent for path in resolved.values())]):
        for image_path in resolver.list_images(directory).values():
            by_stem[image_path.stem].append(image_path)
    located = {}
    for path, recorded_path in recorded.items():
        target = resolved.get(recorded_path)
        suffix = Path(recorded_path).suffix.lower()
        namesakes = [file for file in by_stem[path.stem] if file.suffix.lower() == suffix] or by_stem[path.stem]
        if target in namesakes:
            located[path] = target
        elif len(namesakes) == 1:
            located[path] = namesakes[0]
        elif target and (namesakes or path.with_stem(target.stem) not in documents):  # not another file's image
            located[path] = target
    return located


def _is_complete(shape: Record) -> bool:
    return len(shape["points"]) >= _MIN_POINT_COUNTS.get(shape.get("shape_type") or "polygon", 3)


def _draw_shape(pen: ImageDraw.ImageDraw, shape: Record, value: int) -> None:
    points = [(x, y) for x, y in shape["points"]]
    match shape.get("shape_type") or "polygon":
        case "rectangle":
            pen.rectangle([*np.min(points, 0), *np.max(points, 0)], value)
        case "circle":
            pen.circle(points[0], math.dist(*points), value)
        case "line" | "linestrip":
            pen.line(points, value, _STROKE_WIDTH)
        case "point" | "points":
            for point in points:
                pen.circle(point, _STROKE_WIDTH / 2, value)
        case "mask":
            stamp = Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L").point(lambda v: 255 * (v > 0))
            pen.bitmap((int(points[0][0]), int(points[0][1])), stamp, value)
        case _:
            pen.polygon(points, value)
