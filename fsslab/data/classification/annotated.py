"""The downloads whose labels lie in tables beside the photos: Aircraft, Fungi, VGG Flower and COCO."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fsslab.data.classification.assembly import Found
from fsslab.data.classification.sources import Box, Crops, Files, by_label
from fsslab.data.classification.splits import generate_splits
from fsslab.data.dataset import Item
from fsslab.data.listing import image_files
from fsslab.data.tables import read_lines, reading

MISSING = "listed but missing"
COCO_TABLES = ("instances_train2017.json", "annotations/instances_train2017.json")


def aircraft(root: Path) -> Found:
    data = root / "data"
    tables = [data / f"images_{part}.txt" for part in ("box", "variant_trainval", "variant_test")]
    items, corners = [], {}
    for table in tables[1:]:
        with reading(table):
            for photo, variant in (line.split(" ", 1) for line in read_lines(table)):
                items.append(Item(variant, photo))
    with reading(tables[0]):
        for photo, left, top, right, bottom in map(str.split, read_lines(tables[0])):
            corners[photo] = int(left), int(top), int(right), int(bottom)
        boxes = {item: corners[item.name] for item in items}
    found = _crops(data / "images", boxes, tables)
    found.published = generate_splits("aircraft", sorted(read_lines(data / "variants.txt")))
    return found


def fungi(root: Path) -> Found:
    items = []
    for table in root / "train.json", root / "val.json":
        with reading(table):
            stored = json.loads(table.read_bytes())
            labels = {kind["id"]: f"{kind['id']:04d}.{kind['name']}" for kind in stored["categories"]}
            files = {photo["id"]: photo["file_name"] for photo in stored["images"]}
            items += [Item(labels[row["category_id"]], files[row["image_id"]]) for row in stored["annotations"]]
    found = _photos(root, items)
    found.published = generate_splits("fungi", [labels[number] for number in sorted(labels)])
    return found


def vgg_flower(root: Path) -> Found:
    """The download does not name its classes, so their labels are their numbers: ``001`` to ``102``."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    table = root / "imagelabels.mat"
    with reading(table, also=MatReadError), table.open("rb") as file:
        numbers = loadmat(file)["labels"].ravel().astype(int)
    items = [Item(f"{number:03d}", f"image_{row:05d}.jpg") for row, number in enumerate(numbers, 1)]
    return _photos(root / "jpg", items)


def mscoco(root: Path) -> Found:
    table = next(root / name for name in COCO_TABLES if (root / name).is_file())
    boxes, empty = {}, []
    with reading(table):
        stored = json.loads(table.read_bytes(), object_hook=_without_outline)
        labels = {kind["id"]: kind["name"] for kind in stored["categories"]}
        sizes = {photo["id"]: (photo["width"], photo["height"]) for photo in stored["images"]}
        for row in stored["annotations"]:
            name = f"{row['image_id']:012d}_{row['id']}"
            (x, y, w, h), (width, height) = row["bbox"], sizes[row["image_id"]]
            (left, right), (top, bottom) = _widened(x, w, width), _widened(y, h, height)
            if left < right and top < bottom:
                boxes[Item(labels[row["category_id"]], name)] = left, top, right, bottom
            else:
                empty.append(name)
    found = _crops(root / "train2017", boxes, [table])
    found.left_out = {**found.left_out, "empty boxes": empty}
    found.published = generate_splits("mscoco", list(labels.values()))
    return found


def _without_outline(record: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of COCO's table, and would take gigabytes once parsed."""
    record.pop("segmentation", None)
    return record


def _widened(start: float, length: float, limit: int) -> tuple[int, int]:
    """The pixels under a side of a box that is scaled by 1.2 about its centre."""
    scale = 1.2
    start -= 0.5 * length * (scale - 1)
    return max(round(start - 0.5), 0), min(round(start + length * scale - 0.5) + 1, limit)


def _crops(folder: Path, boxes: dict[Item, Box], tables: list[Path]) -> Found:
    with reading(folder):
        photos = {file.stem for file in image_files(folder)}
    missing = [item for item in boxes if item.name.partition("_")[0] not in photos]
    for item in missing:
        del boxes[item]
    source = Crops(folder, boxes, tables)
    return Found(source.classes, source, left_out={MISSING: [item.name for item in missing]})


def _photos(folder: Path, items: Iterable[Item]) -> Found:
    present = {item: (folder / item.name).is_file() for item in items}
    classes = by_label(item for item, there in present.items() if there)
    missing = [item.name for item, there in present.items() if not there]
    return Found(classes, Files(dict.fromkeys(classes, folder)), left_out={MISSING: missing})
