"""What a folder holds, going by the names in it."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

IMAGE_SUFFIXES = frozenset(".jpg .jpeg .jfif .jp2 .png .bmp .tif .tiff .webp .avif .ppm .pgm .gif".split())  # noqa: SIM905
MASK_WORD = re.compile(
    r"mask|truth|(?<!un)annot(ation)?|segmentation|semantic|(?<!un)label|(?<![a-z])(gts?|segs?|anns?|targets?)(?![a-z])",
    re.I,
)
IMAGE_WORD = re.compile(r"image|photo|input|(?<![a-z])(imgs?|rgb|png|jpe?g|frames)(?![a-z])", re.I)
RENDERING_WORD = re.compile(r"visuali[sz]|overlay|preview|thumb|(?<![a-z])vi[sz](?![a-z])", re.I)


def is_visible(name: str) -> bool:
    """False for what file managers, archivers and Jupyter leave in folders."""
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def image_files(folder: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """The images directly in a folder, sorted by name."""
    files = (file for file in folder.iterdir() if file.suffix.lower() in suffixes)
    return sorted(file for file in files if is_visible(file.name))


def subfolders(folder: Path) -> list[Path]:
    """Return the visible subdirectories of ``folder`` in sorted order, without symbolic links that form a cycle."""
    with os.scandir(folder) as entries:
        names = [
            entry.name
            for entry in entries
            if is_visible(entry.name) and (_is_acyclic_link(Path(entry)) if entry.is_symlink() else entry.is_dir())
        ]
    return sorted(folder / name for name in names)


def walk_files(root: Path) -> Iterator[str]:
    """Yield the relative POSIX path of each visible file under ``root``. A linked directory is visited once."""
    visited = {root.resolve()}
    pending = [root]
    for directory in pending:
        prefix = "" if directory == root else f"{directory.relative_to(root).as_posix()}/"
        if not os.access(directory, os.R_OK | os.X_OK):
            yield prefix
            continue
        _, _, file_names = next(os.walk(directory))
        yield from (prefix + name for name in sorted(file_names) if is_visible(name))
        for child in sorted(subfolders(directory), key=Path.is_symlink):
            if (target := child.resolve()) not in visited:
                visited.add(target)
                pending.append(child)


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def list_unused_files(root: Path, used_names: Collection[str]) -> dict[str, list[str]]:
    """Return the files under ``root`` whose relative paths are not in ``used_names``, keyed by the reason."""
    unused: dict[str, list[str]] = {}
    for name in walk_files(root):
        if name not in used_names:
            unused.setdefault("image without an annotation" if is_image_name(name) else "unused file", []).append(name)
    return unused


def _is_acyclic_link(link: Path) -> bool:
    """Return whether ``link`` points to a directory that contains no directory on the path to ``link``."""
    if not link.is_dir():
        return False
    target = link.resolve()
    return not any(parent.resolve().is_relative_to(target) for parent in link.absolute().parents)
