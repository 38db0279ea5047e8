"""The files that a labelling run reports on."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from fsslab.data.listing import IMAGE_SUFFIXES, is_visible
from fsslab.errors import InputError
from fsslab.storage import PathLike
from fsslab.storage.outputs import OutputDirectory

PROJECT_DIRECTORY_NAME = "fsslab-output"
_SYSTEM_FILE_NAMES = frozenset({"thumbs.db", "desktop.ini"})
_CONVERTIBLE_SUFFIXES = frozenset({".heic", ".heif", ".dcm"})


@dataclass
class QueryListing:
    """The result of ``list_queries``.

    Attributes:
        images: Each file to read, with its path relative to the directory that was passed.
        errors: Each other entry, with the reason why it cannot be labelled.
    """

    images: dict[Path, Path] = field(default_factory=dict)
    errors: dict[Path, str] = field(default_factory=dict)


Queries = PathLike | Iterable[PathLike] | QueryListing
"""Image files, or directories of them."""


def list_queries(queries: Queries, excluded: Collection[Path] = (), *, recursive: bool = True) -> QueryListing:
    """List the files in ``queries``.

    Hidden files, fsslab's own outputs, and HEIC or DICOM files that have a converted copy are not queries.

    Args:
        queries: Image files and directories. A ``QueryListing`` is returned unchanged.
        excluded: Paths to skip inside the directories, such as the run's output.
        recursive: Whether to list subdirectories. If false, each is an entry of ``errors``.
    """
    if isinstance(queries, QueryListing):
        return queries
    paths = [Path(queries)] if isinstance(queries, str | os.PathLike) else list(map(Path, queries))
    listing = QueryListing()
    skipped_paths = set(map(os.path.realpath, excluded))
    visited_directories: set[str] = set()

    def scan_directory(directory: Path, root: Path) -> None:
        real_directory = Path(os.path.realpath(directory))
        if str(real_directory) in visited_directories:
            return
        visited_directories.add(str(real_directory))
        try:
            entries = sorted(filter(_is_user_file, directory.iterdir()))
        except OSError as error:
            listing.errors[directory] = f"Cannot list the directory {directory}: {error.strerror}."
            return
        if not entries and directory != root:
            listing.errors[directory] = f"The directory {directory} contains no images."
        skipped_paths.update(map(str, OutputDirectory(real_directory).list_files()))
        entries = [entry for entry in entries if str(real_directory / entry.name) not in skipped_paths]
        image_stems = {entry.stem for entry in entries if entry.suffix.lower() in IMAGE_SUFFIXES}
        for entry in entries:
            if entry.is_dir() and recursive:
                scan_directory(entry, root)
            elif entry.is_dir():
                listing.errors[entry] = f"{entry} is a subdirectory. Open it as a project, or move its images up."
            elif entry.suffix.lower() in IMAGE_SUFFIXES:
                listing.images.setdefault(entry, entry.relative_to(root))
            elif entry.suffix.lower() not in _CONVERTIBLE_SUFFIXES or entry.stem not in image_stems:
                listing.errors[entry] = f"{entry} is not in a supported image format. Convert it to PNG, JPEG or TIFF."

    for path in paths:
        if path.is_dir():
            scan_directory(path, path)
        else:
            listing.images.setdefault(path, Path(path.name))
    listing.errors = {path: error for path, error in listing.errors.items() if path not in listing.images}
    if not listing.images and not listing.errors:
        source = paths[0] if paths else "`queries`"
        raise InputError(f"There are no images in {source}. Pass image files, or directories that contain them.")
    return listing


def _is_user_file(path: Path) -> bool:
    return is_visible(path.name) and path.name.lower() not in _SYSTEM_FILE_NAMES and path.name != PROJECT_DIRECTORY_NAME
