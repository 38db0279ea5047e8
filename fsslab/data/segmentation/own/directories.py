"""Detection of the directories that contain a dataset's images and mask files."""

import re
from collections.abc import Sequence
from pathlib import Path

from fsslab.data.duplicates import is_jpeg_only
from fsslab.data.listing import IMAGE_WORD, MASK_WORD, RENDERING_WORD, image_files, subfolders
from fsslab.data.segmentation.own.names import Sides, has_equal_sizes, is_photograph, pair, plausible, side_by_side
from fsslab.errors import InputError

MAX_DIRECTORY_COUNT = 12
_COLOUR_SUFFIX = re.compile(r"[\W_]*(rgb|colou?r(ed)?)$", re.I)

DirectoryPair = tuple[Path, Path, dict[str, Sides]]
"""An image directory, a mask directory, and their files by subdirectory."""


def find_mask_files(root: Path, images: str | None = None, masks: str | None = None) -> dict[str, Sides]:
    """Return the images and masks of ``root``, keyed by the name of their split or class, which may be empty.

    ``images`` and ``masks`` are the names of subdirectories, and override detection.
    """
    directories = subfolders(root)
    if len(directories) > MAX_DIRECTORY_COUNT:
        directories = [path for path in directories if path.name in (images, masks)]
    directories = [path for path in directories if any(map(image_files, [path, *subfolders(path)]))]
    candidates = [path for path in directories if not RENDERING_WORD.search(path.name)]
    mask_directories = [path for path in directories if path.name == masks] if masks else _select_masks(candidates)
    if not mask_directories and not masks and (files := side_by_side(image_files(root))):
        return {"": files}
    if not mask_directories:
        return {} if masks else _pair_by_content(root, candidates)
    others = [path for path in candidates if path not in mask_directories and not MASK_WORD.search(path.name)]
    named = [path for path in directories if path.name == images] if images else _select_images(others)
    pairs = _list_pairs(named or ([root] if image_files(root) else others), mask_directories)
    if not named and not masks:  # `mask` and `no_mask` may be two classes of photographs
        pairs = [entry for entry in pairs if any(plausible(pair(*files)) for files in entry[2].values())]
    return _resolve_pairs(root, pairs)


def _select_masks(directories: Sequence[Path]) -> list[Path]:
    """Select by name. ``semantic_rgb`` beside ``semantic`` is a rendering of it."""
    names = {path.name for path in directories}
    return [
        path
        for path in directories
        if MASK_WORD.search(path.name) and _COLOUR_SUFFIX.sub("", path.name) not in names - {path.name}
    ]


def _select_images(directories: Sequence[Path]) -> list[Path]:
    return [path for path in directories if IMAGE_WORD.search(path.name)]


def _pair_by_content(root: Path, directories: Sequence[Path]) -> dict[str, Sides]:
    """Detect masks whose directory name has no keyword: flat lossless files, each named after a photograph."""
    first_files = {path: files[0] for path in directories if (files := image_files(path))}
    try:
        mask_directories = [
            path for path, file in first_files.items() if not is_jpeg_only([file.name]) and not is_photograph(file)
        ]
        image_directories = [path for path, file in first_files.items() if mask_directories and is_photograph(file)]
        if len(image_directories) > len(mask_directories):  # one class of drawings among several of photographs
            image_directories = _select_images(image_directories)
        pairs = [entry for entry in _list_pairs(image_directories, mask_directories) if _has_masks(entry[2][""])]
    except InputError:  # an unreadable file or an ambiguous name is no evidence of masks
        return {}
    return _resolve_pairs(root, pairs)


def _has_masks(files: Sides) -> bool:
    pairs = pair(*files)
    return 2 * len(pairs) > len(files[1]) and plausible(pairs) and has_equal_sizes(pairs)


def _list_pairs(image_directories: Sequence[Path], mask_directories: Sequence[Path]) -> list[DirectoryPair]:
    pairs = ((images, masks, _list_files(images, masks)) for images in image_directories for masks in mask_directories)
    return [entry for entry in pairs if entry[2]]


def _list_files(image_directory: Path, mask_directory: Path) -> dict[str, Sides]:
    directories = {"": (image_directory, mask_directory)}
    for path in subfolders(mask_directory):
        counterpart = image_directory / path.name
        directories[path.name] = counterpart if counterpart.is_dir() else image_directory, path
    files = {name: (image_files(images), image_files(masks)) for name, (images, masks) in directories.items()}
    return {name: entry for name, entry in files.items() if all(entry)}


def _resolve_pairs(root: Path, pairs: Sequence[DirectoryPair]) -> dict[str, Sides]:
    """Among several candidates, match directories such as ``train_images`` and ``train_masks`` by their qualifier."""
    if len(pairs) <= 1:
        return pairs[0][2] if pairs else {}
    matches = [
        (_get_qualifier(images), files[""])
        for images, masks, files in pairs
        if _get_qualifier(images) == _get_qualifier(masks) and "" in files
    ]
    if len({masks for _, masks, _ in pairs}) == len(matches) == len(dict(matches)):
        return dict(matches)
    names = ", ".join(dict.fromkeys(path.name for entry in pairs for path in entry[:2]))
    raise InputError(
        f"In {root}, it is unclear which of {names} are the images and their masks. Pass the directory names as "
        "`images` and `masks`, or pass format='classification'."
    )


def _get_qualifier(directory: Path) -> str:
    name = IMAGE_WORD.sub("", MASK_WORD.sub("", directory.name.lower()))
    return "_".join(word for word in re.split(r"[\W_]+", name) if word not in ("", "s")).removesuffix("s")
