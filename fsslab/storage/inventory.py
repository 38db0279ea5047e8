"""Listing and deleting what fsslab stored in the cache directory, which may also hold the user's own files."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fsslab.storage.cache_entries import get_cache_directory
from fsslab.storage.run_store import read_description

_OTHER_CACHES = "features", "surveys", "hashes"
_ENTRY_STEM = re.compile(r"([\w-]+-)?[0-9a-f]{16}([0-9a-f]{16})?")


class CacheEntry(NamedTuple):
    """A run, or one of the other caches as a whole. ``modified_at`` is in seconds since the epoch."""

    kind: str
    key: str
    description: str
    byte_count: int
    modified_at: float
    paths: tuple[Path, ...]


def list_cache_entries() -> list[CacheEntry]:
    """Return every run and other cache that holds a file, the most recently modified first."""
    root = get_cache_directory()
    groups = [(path.parent.name, path.name, read_description(path), [path]) for path in _find_entries(root, "runs/*/*")]
    groups += [(kind, "", "", _find_entries(root, f"{kind}/**/*.*")) for kind in _OTHER_CACHES]
    entries = []
    for kind, key, description, paths in groups:
        with suppress(FileNotFoundError):  # another process may be deleting it
            if statuses := [file.stat() for path in paths for file in (path, *path.rglob("*")) if file.is_file()]:
                byte_count = sum(status.st_size for status in statuses)
                modified_at = max(status.st_mtime for status in statuses)
                entries.append(CacheEntry(kind, key, description, byte_count, modified_at, tuple(paths)))
    return sorted(entries, key=lambda entry: -entry.modified_at)


def remove_cache_entry(entry: CacheEntry) -> None:
    """Delete the files of ``entry``."""
    for path in entry.paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _find_entries(root: Path, pattern: str) -> list[Path]:
    return [path for path in root.glob(pattern) if _ENTRY_STEM.fullmatch(path.stem)]
