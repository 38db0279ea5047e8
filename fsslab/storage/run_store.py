"""The run store: what has been computed, under a key of everything that determines it."""

import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsslab.storage.cache_entries import (
    PRIVATE_FILE_MODE,
    create_private_directory,
    get_cache_directory,
    is_valid_entry,
    load_or_compute_json,
    write_entry,
)
from fsslab.storage.cache_keys import UnhashableError, create_cache_key
from fsslab.storage.serialization import atomic

_DESCRIPTION_NAME = "record.json"
_recomputed_paths: ContextVar[set[Path] | None] = ContextVar("recomputed_paths", default=None)


@dataclass(frozen=True)
class Run:
    """The entries of one computation. With no ``directory``, it has none and stores none."""

    directory: Path | None = None

    def load_or_compute_json[T](self, name: str, compute: Callable[[], T]) -> T:
        """Return the JSON entry ``name``. If it is missing or corrupt, call ``compute`` and store the result."""
        if self.directory is None:
            return compute()
        path = self.directory / f"{name}.json"
        value = load_or_compute_json(path, compute, force=_is_forced(path))
        _mark_recomputed(path)
        return value

    def find_file(self, name: str) -> Path | None:
        """Return the path of the entry ``name``, or None if it is missing, corrupt or to be recomputed."""
        if self.directory is None:
            return None
        path = self.directory / name
        return path if not _is_forced(path) and is_valid_entry(path) else None

    def save_file(self, name: str, save: Callable[[Path], object]) -> Path | None:
        """Store the file that ``save(path)`` writes as the entry ``name``.

        Returns:
            The entry's path, or None if the store is read-only or full. An earlier entry then stays valid.
        """
        if self.directory is None:
            return None
        path = self.directory / name
        try:
            with write_entry(path) as temporary_path:
                save(temporary_path)
        except OSError:
            return None
        _mark_recomputed(path)
        return path


def open_run(kind: str, description: str, inputs: Any) -> Run:
    """Return the run that ``inputs`` determine. If they cannot be hashed, warn and return one that stores nothing.

    Args:
        kind: The category of the run, such as ``training``.
        description: What ``fsslab cache list`` shows. It is not part of the key.
        inputs: The configuration, the data, and the functions and objects that compute the result.
    """
    try:
        key = create_cache_key(inputs)
    except UnhashableError as error:
        warnings.warn(
            f"The {kind} of {description} is not stored, because {error}. To store it, give the object that holds "
            "this value a `__cache_key__` method that returns everything that determines its behaviour.",
            stacklevel=3,
        )
        return Run()
    directory = get_cache_directory() / "runs" / kind / key
    with suppress(OSError):
        if not (directory / _DESCRIPTION_NAME).exists():
            create_private_directory(directory)
            with atomic(directory / _DESCRIPTION_NAME, mode=PRIVATE_FILE_MODE) as temporary_path:
                temporary_path.write_text(json.dumps({"description": description}))
    return Run(directory)


@contextmanager
def recompute_runs(force: bool) -> Iterator[None]:
    """If ``force`` is set, compute each entry that the block uses again, once, and replace the stored one."""
    is_outermost = force and _recomputed_paths.get() is None
    token = _recomputed_paths.set(set() if is_outermost else _recomputed_paths.get())
    try:
        yield
    finally:
        _recomputed_paths.reset(token)


def report_status(message: str, *, show: bool) -> None:
    """Print that a run is reused, resumed or waited for, on the first rank only."""
    if show and os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr)


def read_description(run_directory: Path) -> str:
    """Return the description that ``open_run`` was given, or an empty string if it cannot be read."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads((run_directory / _DESCRIPTION_NAME).read_bytes())["description"])
    return ""


def _is_forced(path: Path) -> bool:
    recomputed_paths = _recomputed_paths.get()
    return recomputed_paths is not None and path not in recomputed_paths


def _mark_recomputed(path: Path) -> None:
    if (recomputed_paths := _recomputed_paths.get()) is not None:
        recomputed_paths.add(path)
