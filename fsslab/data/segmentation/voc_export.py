"""Datasets in PASCAL VOC's directory layout that list their own classes, as LabelMe and CVAT export them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fsslab.data.dataset import Item
from fsslab.data.duplicates import is_jpeg_only
from fsslab.data.listing import image_files, list_unused_files
from fsslab.data.masks import VOID
from fsslab.data.raster import read_raster
from fsslab.data.segmentation.dataset import SegmentationDataset, by_class
from fsslab.data.segmentation.pairing import by_stem, match, survey
from fsslab.data.segmentation.voc import CLASSES
from fsslab.data.split_names import detect_splits
from fsslab.data.tables import folded, read_lines, read_names, reading
from fsslab.errors import InputError

_CLASS_FILES = "labelmap.txt", "class_names.txt"
_MASK_DIRECTORIES = "SegmentationClassPNG", "SegmentationClass"
_BACKGROUND_NAMES = "background", "_background_", "__background__"
_IGNORE_NAMES = "__ignore__", "ignore", "ignored", "void"

Colour = tuple[int, ...]


@dataclass(frozen=True)
class ClassList:
    """The names and RGB colours in a class file. Both are ordered by class index, and include the background."""

    names: Sequence[str]
    colours: Sequence[Colour]
    has_explicit_colours: bool

    def select_indices(self, names: Sequence[str]) -> list[int]:
        return [index for index, name in enumerate(self.names) if name.lower() in names]


class VOCExport(SegmentationDataset):
    """Classes come from ``labelmap.txt`` or ``class_names.txt``, and splits from ``ImageSets/Segmentation``."""

    def __init__(self, root: Path) -> None:
        class_path = _find_class_file(root)
        mask_directory = _find_mask_directory(root)
        if not class_path or not mask_directory or not (root / "JPEGImages").is_dir():
            raise InputError(f"{root} needs JPEGImages, SegmentationClass, and {' or '.join(_CLASS_FILES)}.")
        self._class_path = class_path
        self._class_list = _read_class_list(class_path)
        images = by_stem(image_files(root / "JPEGImages"))
        masks = by_stem(image_files(mask_directory))
        self._pairs, left_out = match(images, masks, root)
        mask_paths = [mask for _, mask in self._pairs.values()]
        list_labels = partial(_list_labels, self._class_list, class_path)
        labels = dict(zip(self._pairs, survey("voc-export", mask_paths, list_labels), strict=True))
        items = [Item(label, name) for name in labels for label in labels[name]]
        if not items:
            raise InputError(f"No mask in {mask_directory} contains a class of {class_path}. Check both.")
        split_paths = sorted((root / "ImageSets/Segmentation").glob("*.txt"))
        split_of = _assign_splits(split_paths, self._pairs)
        splits = {
            split: by_class(item for item in items if split_of.get(item.name) == split)
            for split in dict.fromkeys(split_of.values())
        }
        used_paths = [class_path, *split_paths, *images.values(), *masks.values()]
        left_out["no object"] = [name for name in labels if not labels[name]]
        left_out |= list_unused_files(root, {path.relative_to(root).as_posix() for path in used_paths})
        super().__init__(root.name, by_class(items), splits=splits, left_out=left_out)
        self.has_uniform_encoding = is_jpeg_only(path.name for path in images.values())

    @staticmethod
    def recognises(root: Path) -> bool:
        """Return whether ``root`` has a class file, unless it only repeats the class indices of PASCAL VOC."""
        if not (root / "JPEGImages").is_dir() or not (class_path := _find_class_file(root)):
            return False
        class_list = _read_class_list(class_path)
        is_pascal_voc = tuple(class_list.names[1:]) == CLASSES and not class_list.has_explicit_colours
        return not is_pascal_voc and _find_mask_directory(root) is not None

    def image(self, item: Item) -> np.ndarray:
        return self._read_image(item)

    def get_image_path(self, item: Item) -> Path:
        return self._pairs[item.name][0]

    def mask(self, item: Item) -> np.ndarray:
        indices = _read_indices(self._class_list, self._class_path, self._pairs[item.name][1])
        is_void = np.isin(indices, [-1, *self._class_list.select_indices(_IGNORE_NAMES)])
        return np.where(is_void, VOID, indices == self._class_list.names.index(item.label)).astype(np.uint8)

    def files(self) -> Iterable[Path]:
        return [self._class_path, *(path for item in self.items() for path in self._pairs[item.name])]


def _find_class_file(root: Path) -> Path | None:
    return next(filter(Path.is_file, (root / name for name in _CLASS_FILES)), None)


def _find_mask_directory(root: Path) -> Path | None:
    directories = (root / name for name in _MASK_DIRECTORIES)
    return next((path for path in directories if path.is_dir() and image_files(path)), None)


def _read_class_list(path: Path) -> ClassList:
    """Parse lines of ``name`` or ``name:red,green,blue::``. Without a background line, classes start at index 1."""
    rows = [line.split(":") if path.name == "labelmap.txt" else [line] for line in read_lines(path)]
    rows = [row for row in rows if not row[0].startswith("#")]
    if rows and rows[0][0] == "__ignore__":  # LabelMe's index -1
        del rows[0]
    with reading(path, "Write each line as name:red,green,blue."):
        colours = [tuple(map(int, row[1].split(","))) if row[1:] and row[1].strip() else None for row in rows]
    names = [row[0].strip() for row in rows]
    if not any(name.lower() in _BACKGROUND_NAMES for name in names) and (0, 0, 0) not in colours:
        names.insert(0, "background")
        colours.insert(0, None)
    if len(set(names)) < len(names):
        raise InputError(f"{path} lists a class name twice. Make the names unique.")
    complete_colours = [colour or _compute_voc_colour(index) for index, colour in enumerate(colours)]
    return ClassList(names, complete_colours, any(colours))


def _compute_voc_colour(index: int) -> Colour:
    return tuple(sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(8)) for channel in range(3))


def _read_indices(class_list: ClassList, class_path: Path, mask_path: Path) -> np.ndarray:
    """Return a mask's (height, width) class indices, with -1 for void. A palette is used if its colours are listed."""
    raster = read_raster(mask_path)
    colours, _ = raster.split_alpha()
    lookups = []
    if colours.shape[2] == 3 and (raster.palette is None or class_list.has_explicit_colours):
        weights = np.array([1 << 16, 1 << 8, 1])
        codes = [int(weights @ colour) for colour in (*class_list.colours, _compute_voc_colour(VOID))]
        lookups.append((colours @ weights, codes))
    channels = colours if raster.palette is None else raster.samples
    if (channels == channels[..., :1]).all():
        lookups.append((channels[..., 0].astype(np.int64), [*range(len(class_list.names)), VOID]))
    for values, codes in lookups:
        unique_values, inverse = np.unique(values, return_inverse=True)
        if set(unique_values.tolist()) <= set(codes):
            indices = np.array([codes.index(value) for value in unique_values.tolist()])
            return np.where(indices == len(class_list.names), -1, indices)[inverse].reshape(values.shape)
    raise InputError(
        f"{mask_path} contains a value that {class_path} does not list. Add its class, or pass format='masks'."
    )


def _list_labels(class_list: ClassList, class_path: Path, mask_path: Path) -> list[str]:
    excluded = {-1, *class_list.select_indices(_BACKGROUND_NAMES + _IGNORE_NAMES)}
    indices = np.unique(_read_indices(class_list, class_path, mask_path)).tolist()
    return [class_list.names[index] for index in indices if index not in excluded]


def _assign_splits(list_paths: Sequence[Path], names: Iterable[str]) -> dict[str, str]:
    """Return each image's split. One that another list names is never in ``train``, which defaults to the rest."""
    paths = {path.stem: path for path in list_paths if path.stem != "trainval"}
    splits = detect_splits(paths)
    names_by_key = {folded(name): name for name in names}
    split_of = dict.fromkeys(names_by_key.values(), "train") if splits and "train" not in splits.values() else {}
    for stem in sorted(splits, key=lambda stem: {"train": 0, "val": 2, "test": 3}.get(splits[stem], 1)):
        for entry in read_names(paths[stem]):
            if name := names_by_key.get(entry) or names_by_key.get(Path(entry).stem):
                split_of[name] = splits[stem]
    return split_of
