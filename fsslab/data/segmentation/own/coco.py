"""COCO annotations: one JSON file for many images."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fsslab.data.images import Size
from fsslab.data.segmentation.own.annotation import Annotated, Found
from fsslab.data.segmentation.own.geometry import align_with_image, get_declared_size, read_image_size
from fsslab.data.segmentation.own.image_paths import ImageResolver
from fsslab.data.tables import reading
from fsslab.storage import Record

_REMEDY = "Export it again as COCO JSON."


@dataclass
class CocoOutlines:
    """The polygon lists or run-length codes of one class in one image."""

    outlines: list[Any]
    size: Size | None
    image_path: Path
    annotation_path: Path

    def draw(self) -> np.ndarray:
        from pycocotools import mask as rle

        size = self.size or read_image_size(self.image_path)
        codes = []
        with reading(self.annotation_path, _REMEDY):
            for outline in self.outlines:
                if not isinstance(outline, dict):
                    codes += rle.frPyObjects(outline, *size)
                else:
                    codes += [outline] if isinstance(outline["counts"], str) else rle.frPyObjects([outline], *size)
            mask = np.ascontiguousarray(rle.decode(rle.merge(codes)))
        return align_with_image(mask, self.image_path)


def read_coco(document: Record, path: Path, resolver: ImageResolver) -> Found:
    """Return the samples of ``document``, which is the content of the COCO file ``path``."""
    index = Found()
    with reading(path, _REMEDY):
        labels = {category["id"]: str(category["name"]) for category in document["categories"]}
        outlines: dict[Any, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for annotation in document["annotations"]:
            outline = annotation.get("segmentation") or []
            if outline := outline if isinstance(outline, dict) else [points for points in outline if len(points) >= 6]:
                outlines[annotation["image_id"]][labels[annotation["category_id"]]].append(outline)
        image_paths = resolver.resolve_paths((entry["file_name"] for entry in document["images"]), path)
        index.listed_paths.update([path, *image_paths.values()])
        for entry in document["images"]:
            if entry["id"] not in outlines:
                index.leave_out("image without an outline", entry["file_name"])
            elif image_path := image_paths.get(entry["file_name"]):
                size = get_declared_size(entry, "height", "width")
                for label, class_outlines in outlines[entry["id"]].items():
                    drawing = CocoOutlines(class_outlines, size, image_path, path)
                    index.samples.append(Annotated(label, image_path, path, drawing))
            else:
                index.leave_out("listed but missing", entry["file_name"])
    return index
