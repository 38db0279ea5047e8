"""Checks on the paths that training writes to, made before the first step."""

from pathlib import Path
from tempfile import TemporaryFile

from fsslab.errors import InputError
from fsslab.storage.serialization import load_verified_tensors


def require_replaceable(path: Path, checkpoint_format: str) -> None:
    """Raise ``InputError`` if ``path`` exists and is not an unmodified fsslab file of ``checkpoint_format``."""
    if path.exists() and load_verified_tensors(path, checkpoint_format) is None:
        raise InputError(
            f"{path} exists, and is not a {checkpoint_format} checkpoint as fsslab wrote it. "
            "Pass another `out`, or remove the file."
        )


def create_parent_directory(path: Path) -> None:
    """Create the directory that will hold ``path``, or raise ``InputError`` if it is not writable."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error}). Pass another `out`.") from error
