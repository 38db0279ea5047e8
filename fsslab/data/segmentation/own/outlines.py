"""Detection of COCO and LabelMe files."""

import json
import mmap
import re
from collections.abc import Sequence
from pathlib import Path

from fsslab.data.listing import is_visible, subfolders
from fsslab.data.segmentation.own.annotation import Found
from fsslab.data.segmentation.own.coco import read_coco
from fsslab.data.segmentation.own.image_paths import ImageResolver
from fsslab.data.segmentation.own.labelme import read_labelme
from fsslab.data.tables import reading
from fsslab.storage import Record

_FORMAT_PATTERNS = {
    "labelme": re.compile(rb'"(shapes|imagePath|imageData)"\s*:'),
    "coco": re.compile(rb'"(images|annotations|categories|licenses)"\s*:'),
}
_OUTLINE_PATTERN = re.compile(rb'"segmentation"\s*:\s*(\[\s*\[\s*[-\d]|\{)|"points"\s*:\s*\[\s*\[')


def find_annotation_files(root: Path, format_name: str | None = None) -> list[Path]:
    """Return the COCO or LabelMe files in ``root``, or else in its annotation directory, whatever their key order."""
    patterns = [pattern for name, pattern in _FORMAT_PATTERNS.items() if format_name in (None, name)]
    children = [path for path in subfolders(root) if path.name.lower().startswith(("ann", "label", "json"))]
    for directory in [root, *children]:
        paths = sorted(directory.glob("*.json", case_sensitive=False))
        if matches := [path for path in paths if is_visible(path.name) and _contains_pattern(path, patterns)]:
            return matches
    return []


def has_outlines(root: Path) -> bool:
    """Return whether an annotation file of ``root`` contains a shape, and not only boxes or image labels."""
    return any(_contains_pattern(path, [_OUTLINE_PATTERN]) for path in find_annotation_files(root))


def read_outlines(paths: Sequence[Path], root: Path) -> dict[str, Found]:
    """Read annotation files. With several COCO files, each result is keyed by its file's stem, and otherwise by ''."""
    resolver = ImageResolver(root)
    labelme_documents: dict[Path, Record] = {}
    coco_indices: dict[str, Found] = {}
    for path in paths:
        with reading(path, "Export it again, as COCO or LabelMe JSON."):
            document = json.loads(path.read_bytes())
            if "shapes" in document:
                labelme_documents[path] = document | {"imageData": bool(document.get("imageData"))}
            elif "categories" in document:
                coco_indices[path.stem] = read_coco(document, path, resolver)
    indices = {"": read_labelme(labelme_documents, resolver)} if labelme_documents else {}
    if len(coco_indices) == 1 and not indices and len(paths) == 1:
        return {"": next(iter(coco_indices.values()))}
    return indices | coco_indices


def _contains_pattern(path: Path, patterns: Sequence[re.Pattern[bytes]]) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with reading(path), path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(pattern.search(content) is not None for pattern in patterns)
