"""A directory of annotated images as a dataset."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fsslab.data.dataset import Item
from fsslab.data.duplicates import is_jpeg_only
from fsslab.data.images import Picture
from fsslab.data.listing import image_files, list_unused_files, subfolders
from fsslab.data.mask_encoding import Foreground
from fsslab.data.segmentation.dataset import SegmentationDataset, by_class
from fsslab.data.segmentation.own.annotation import Annotated, Found
from fsslab.data.segmentation.own.directories import MAX_DIRECTORY_COUNT, find_mask_files
from fsslab.data.segmentation.own.labelme import open_image_source
from fsslab.data.segmentation.own.masks import read_masks
from fsslab.data.segmentation.own.names import Sides
from fsslab.data.segmentation.own.outlines import find_annotation_files, has_outlines, read_outlines
from fsslab.data.split_names import detect_splits, parse_split_paths
from fsslab.errors import InputError

OBJECT = "object"
"""The class of binary masks that no directory names."""

ANNOTATION_FORMATS = "masks", "coco", "labelme"


class OwnData(SegmentationDataset):
    """Images with mask files, or with COCO or LabelMe annotations. Subdirectories are splits or classes.

    Args:
        root: A directory, or one annotation file.
        format: One of ``ANNOTATION_FORMATS``. By default mask files take precedence.
        images: The name of the image directory, if several are candidates.
        masks: The name of the mask directory, if several are candidates.
        foreground: The value or colour of the object in mask files, as for ``read_mask``.
    """

    def __init__(
        self,
        root: Path,
        *,
        format: str | None = None,
        images: str | None = None,
        masks: str | None = None,
        foreground: Foreground = None,
    ) -> None:
        base_directory = root if root.is_dir() else _get_base_directory(root)
        if root.is_file():
            indices = read_outlines([root], base_directory)
        else:
            mask_files: dict[str, Sides] = {}
            indices = {}
            _scan_directory(root, "", mask_files, indices, format, images, masks)
            indices |= _read_mask_files(mask_files, root, foreground)
        self._samples: dict[Item, Annotated] = {}
        splits: dict[str, list[Item]] = {}
        left_out: dict[str, list[str]] = {}
        for key, (split, class_name) in parse_split_paths(indices).items():
            for sample in indices[key].samples:
                item = Item(sample.label or class_name or OBJECT, _get_relative_name(sample.image, base_directory))
                if item in self._samples:
                    raise InputError(
                        f"Both {self._samples[item].source} and {sample.source} annotate {item.name}. Keep one of them."
                    )
                self._samples[item] = sample
                splits.setdefault(split, []).append(item)
            for reason, names in indices[key].left_out.items():
                left_out.setdefault(reason, []).extend(names)
        left_out |= _list_unlisted_files(root, base_directory, indices.values())
        if not self._samples:
            reasons = "; ".join(
                f"{reason}: {len(names)}, such as {names[0]}" for reason, names in left_out.items() if names
            )
            raise InputError(f"No image under {root} has a mask or an outline ({reasons}). Check the annotations.")
        named_splits = {split: by_class(items) for split, items in splits.items() if split}
        super().__init__(base_directory.name, by_class(self._samples), splits=named_splits, left_out=left_out)
        self.has_uniform_encoding = is_jpeg_only(sample.pixel_path.name for sample in self._samples.values())

    def image(self, item: Item) -> np.ndarray:
        return self._read_image(item)

    def _get_image_source(self, item: Item) -> Picture:
        return open_image_source(self._samples[item].pixel_path)

    def get_image_path(self, item: Item) -> Path | None:
        sample = self._samples[item]
        return None if sample.is_embedded else sample.image

    def mask(self, item: Item) -> np.ndarray:
        return self._samples[item].drawing.draw()

    def files(self) -> Iterable[Path]:
        samples = [self._samples[item] for item in self.items()]
        return dict.fromkeys(file for sample in samples for file in (sample.image, sample.source))

    @staticmethod
    def recognises(root: Path, *, require_outlines: bool = True) -> bool:
        """Return whether ``root`` has masks or annotation files. With ``require_outlines``, those must have shapes."""
        is_annotated = has_outlines if require_outlines else find_annotation_files
        if is_annotated(root) or find_mask_files(root):
            return True
        for directories in _iterate_levels(root):
            probed = directories[:MAX_DIRECTORY_COUNT]
            annotated_count = sum(bool(is_annotated(path)) for path in probed)
            # One annotation file among many class directories is a stray file.
            if 2 * annotated_count >= len(probed) > 0 or any(map(find_mask_files, probed[:3])):
                return True
        return False


def _iterate_levels(root: Path) -> Iterator[list[Path]]:
    """Yield the subdirectories of ``root`` to probe. If they are splits, yield each, and then its subdirectories."""
    children = subfolders(root)
    yield children
    if detect_splits([path.name for path in children]):
        for path in children:
            yield [path]
            yield subfolders(path)


def _scan_directory(
    directory: Path,
    key: str,
    mask_files: dict[str, Sides],
    indices: dict[str, Found],
    format_name: str | None,
    images: str | None,
    masks: str | None,
) -> None:
    """Add the annotations of ``directory``, or else of its subdirectories, to ``mask_files`` and ``indices``."""
    if format_name in (None, "masks") and (files := find_mask_files(directory, images, masks)):
        mask_files |= {f"{key}/{name}": entry for name, entry in files.items()}
    elif format_name != "masks" and (paths := find_annotation_files(directory, format_name)):
        indices |= {f"{key}/{name}": index for name, index in read_outlines(paths, directory).items()}
    elif key.count("/") < 2:
        for child in subfolders(directory):
            _scan_directory(child, f"{key}/{child.name}", mask_files, indices, format_name, images, masks)


def _read_mask_files(mask_files: dict[str, Sides], root: Path, foreground: Foreground) -> dict[str, Found]:
    indices = read_masks(mask_files, root, foreground) if mask_files else {}
    for key, (image_paths, mask_paths) in mask_files.items():
        indices[key].listed_paths.update(image_paths, mask_paths)
    return indices


def _list_unlisted_files(root: Path, base_directory: Path, indices: Iterable[Found]) -> dict[str, list[str]]:
    """Return the files that no annotation refers to. For one annotation file, only its image directories are listed."""
    listed_paths = {path for index in indices for path in index.listed_paths}
    if root.is_dir():
        return list_unused_files(root, {_get_relative_name(path, root) for path in listed_paths})
    directories = sorted({path.parent for path in listed_paths - {root}})
    unlisted = (path for directory in directories for path in image_files(directory) if path not in listed_paths)
    return {"image without an annotation": [_get_relative_name(path, base_directory) for path in unlisted]}


def _get_relative_name(path: Path, base_directory: Path) -> str:
    return os.path.relpath(path, base_directory).replace(os.sep, "/")


def _get_base_directory(annotation_path: Path) -> Path:
    directory = annotation_path.parent
    return directory.parent if directory.name.lower().startswith("ann") else directory
