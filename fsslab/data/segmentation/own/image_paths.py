"""Resolution of the image paths in annotation files, which often come from another machine."""

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from fsslab.data.dataset import SPLITS
from fsslab.data.listing import IMAGE_WORD, MASK_WORD, RENDERING_WORD, image_files, subfolders
from fsslab.data.split_names import detect_splits
from fsslab.data.tables import caseless
from fsslab.errors import InputError


class ImageResolver:
    """Maps each recorded directory to one local directory, so that a missing image is never taken from another."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings: dict[Path, dict[str, Path]] = {}

    def resolve_paths(self, recorded_paths: Iterable[str], annotation_path: Path) -> dict[str, Path]:
        """Return the local file for each of ``recorded_paths`` that exists. ``annotation_path`` lists them."""
        groups: dict[PureWindowsPath, dict[str, str]] = defaultdict(dict)
        for recorded_path in recorded_paths:
            path = PureWindowsPath(recorded_path)
            groups[path.parent][recorded_path] = path.name
        exact = {parent: self._find_exact(parent, annotation_path) for parent in groups}
        resolved = {}
        for parent, names in groups.items():
            directory = exact[parent] or self._search(parent, set(names.values()), annotation_path, exact.values())
            for recorded_path, name in names.items():
                if directory and (file := self._find_file(directory, name)):
                    resolved[recorded_path] = file
        return resolved

    def list_images(self, directory: Path) -> dict[str, Path]:
        """Return the images in ``directory``, keyed by their case-folded file names."""
        if directory not in self._listings:
            self._listings[directory] = {caseless(path.name): path for path in image_files(directory)}
        return self._listings[directory]

    @cached_property
    def _directories(self) -> list[Path]:
        nested = (path for child in subfolders(self._root) for path in [child, *subfolders(child)])
        return [self._root, *(path for path in nested if not _is_derived(path.name))]

    def _find_file(self, directory: Path, name: str) -> Path | None:
        path = directory / name
        return path if path.is_file() else self.list_images(directory).get(caseless(name))

    def _find_exact(self, parent: PureWindowsPath, annotation_path: Path) -> Path | None:
        if parent.anchor or not parent.parts:
            return None
        bases = annotation_path.parent, self._root, self._root / "images"
        return next(filter(Path.is_dir, (Path(os.path.normpath(base.joinpath(*parent.parts))) for base in bases)), None)

    def _search(
        self, parent: PureWindowsPath, names: set[str], annotation_path: Path, claimed: Iterable[Path | None]
    ) -> Path | None:
        """Return the best match for ``parent`` that is not ``claimed`` by another path and not in another split."""
        folded_names = set(map(caseless, names))
        split = _get_split(annotation_path.stem)
        excluded = set(claimed)
        ranking = {
            directory: (
                _count_common_suffix(parent.parts, directory.parts),
                directory.name in annotation_path.stem or bool(split and _get_split(directory.name) == split),
                directory in (self._root, annotation_path.parent) or bool(IMAGE_WORD.search(directory.name)),
                match_count,
                directory == annotation_path.parent,
                directory == self._root,
                directory == self._root / "images",
            )
            for directory in dict.fromkeys([annotation_path.parent, *self._directories])
            if directory not in excluded
            and (not split or _get_split(directory.name) in (None, split))
            and (match_count := len(folded_names & self.list_images(directory).keys()))
        }
        best = [directory for directory, rank in ranking.items() if rank == max(ranking.values())]
        if len(best) > 1:
            raise InputError(
                f"{annotation_path} lists {min(names)}, which could be in {best[0]} or {best[1]}. "
                "Record the directory in the file's image paths, or move one directory."
            )
        return best[0] if best else None


def _is_derived(directory_name: str) -> bool:
    is_mask_directory = MASK_WORD.search(directory_name) and not IMAGE_WORD.search(directory_name)
    return bool(is_mask_directory or RENDERING_WORD.search(directory_name))


def _get_split(name: str) -> str | None:
    split = detect_splits([name]).get(name)
    return split if split in SPLITS else None


def _count_common_suffix(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(reversed(first), reversed(second), strict=False))))
