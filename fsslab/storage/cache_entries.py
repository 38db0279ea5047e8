"""Files in the cache directory. Each has a checksum, and only its owner can read it."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fsslab.storage.hashing import digest, hash_file
from fsslab.storage.serialization import atomic

PRIVATE_FILE_MODE = 0o600
_PRIVATE_DIRECTORY_MODE = 0o700


def get_cache_directory() -> Path:
    """Return ``FSSLAB_CACHE``, or by default the user's cache directory for fsslab."""
    if directory := os.environ.get("FSSLAB_CACHE"):
        return Path(directory).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("fsslab")


def create_private_directory(directory: Path) -> None:
    """Create ``directory``, which is inside the cache directory, and restrict each level to its owner.

    An existing cache directory keeps its own mode, since the user may have chosen one that holds other files.
    """
    path = get_cache_directory()
    path.mkdir(_PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
    for name in directory.relative_to(path).parts:
        path /= name
        path.mkdir(_PRIVATE_DIRECTORY_MODE, exist_ok=True)
        if path.stat().st_mode & 0o077:
            with suppress(PermissionError):  # some file systems have no modes
                path.chmod(_PRIVATE_DIRECTORY_MODE)


@contextmanager
def write_entry(path: Path) -> Iterator[Path]:
    """Yield a temporary path whose content becomes the entry at ``path``, for ``is_valid_entry`` to verify.

    The checksum is the name of an empty sibling file. It exists before the entry is replaced and the previous one
    is removed afterwards, so a process that is killed at any point leaves a valid entry.
    """
    create_private_directory(path.parent)
    with atomic(path, mode=PRIVATE_FILE_MODE) as temporary_path:
        yield temporary_path
        checksum_path = _get_checksum_path(path, hash_file(temporary_path))
        checksum_path.touch(PRIVATE_FILE_MODE)
    for other_path in _find_checksum_paths(path):
        if other_path != checksum_path:
            other_path.unlink(missing_ok=True)


def is_valid_entry(path: Path) -> bool:
    """Return whether ``path`` holds exactly what ``write_entry`` wrote."""
    with suppress(OSError):
        return _get_checksum_path(path, hash_file(path)).exists()
    return False


def remove_entry(path: Path) -> None:
    """Delete a file that ``write_entry`` wrote, and its checksum, if that is possible."""
    with suppress(OSError):
        for file_path in (path, *_find_checksum_paths(path)):
            file_path.unlink(missing_ok=True)


def load_or_compute_json[T](path: Path, compute: Callable[[], T], *, force: bool = False) -> T:
    """Return the value cached at ``path``. If it is missing or corrupt, or with ``force``, compute and cache it.

    Write errors are ignored, so the computed value is returned even if the disk is full.
    """
    if not force:
        with suppress(OSError, ValueError, TypeError):
            checksum, text = json.loads(path.read_bytes())
            if checksum == digest([path.name, text]):
                return json.loads(text)
    value = compute()
    text = json.dumps(value, default=_convert_scalar)
    with suppress(OSError):
        create_private_directory(path.parent)
        with atomic(path, mode=PRIVATE_FILE_MODE) as temporary_path:
            temporary_path.write_text(json.dumps([digest([path.name, text]), text]))
    return value


def _convert_scalar(value: Any) -> Any:
    """Return a NumPy or PyTorch scalar as a Python number."""
    if not hasattr(value, "item"):
        raise TypeError(f"A value of type {type(value).__name__} cannot be stored as JSON.")
    return value.item()


def _get_checksum_path(path: Path, checksum: str) -> Path:
    return path.with_name(f"{path.name}.{checksum}.checksum")


def _find_checksum_paths(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{path.name}.*.checksum"))
