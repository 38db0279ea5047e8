"""Output files. fsslab replaces or deletes one only if its content is what fsslab wrote."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from fsslab.errors import InputError
from fsslab.storage.hashing import hash_file
from fsslab.storage.serialization import PathLike, atomic, write_text

MANIFEST_NAME = ".fsslab-outputs.jsonl"
_MAX_NAME_BYTES = 255
_CHECKSUMS_PER_FILE = 2  # a process may be killed between recording a new version and renaming it


class OutputDirectory:
    """A directory with a manifest of the checksums of the files that fsslab wrote in or below it.

    Args:
        path: The directory. It is created by the first write.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._manifest_path = self.path / MANIFEST_NAME
        self._load_manifest()

    def list_files(self) -> list[Path]:
        """Return every path in the manifest, including files that were edited or deleted since."""
        return [self.path / name for name in self._checksums]

    def is_unmodified(self, path: Path) -> bool:
        """Return whether ``path`` is a file with the content that fsslab wrote."""
        checksums = self._checksums.get(self._get_name(path), [])
        return bool(checksums) and path.is_file() and hash_file(path) in checksums

    def require_replaceable(self, paths: Iterable[Path]) -> None:
        """Raise ``InputError`` if writing ``paths`` would replace a file that is foreign or was edited."""
        conflicts = [path for path in paths if os.path.lexists(path) and not self.is_unmodified(path)]
        if conflicts:
            self._load_manifest()  # another process may have written them
            conflicts = [path for path in conflicts if not self.is_unmodified(path)]
        if conflicts:
            others = f" The same holds for {len(conflicts) - 1} more output files." if len(conflicts) > 1 else ""
            raise InputError(
                f"{conflicts[0]} exists already, and fsslab did not write it or it was edited since.{others} "
                "This run would overwrite it. Move or delete it, or pass another `out`."
            )

    @contextmanager
    def write(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path that atomically replaces ``path``. Threads may write different paths concurrently.

        Raises:
            InputError: If ``path`` is foreign or was edited, even while the block ran.
        """
        with atomic(path) as temporary_path:
            yield temporary_path
            self.require_replaceable([path])
            self._record_checksum(self._get_name(path), hash_file(temporary_path))

    def write_text(self, path: Path, text: str) -> None:
        """Write ``text`` to ``path`` as UTF-8, under the rules of ``write``."""
        with self.write(path) as temporary_path:
            write_text(temporary_path, text)

    def remove_unmodified(self, paths: Iterable[Path]) -> None:
        """Delete those of ``paths`` that have the content that fsslab wrote."""
        for path in filter(self.is_unmodified, paths):
            path.unlink()

    def compact_manifest(self) -> None:
        """Drop superseded checksums if they are most of the manifest. Call it while no thread is writing."""
        record_count = self._load_manifest()
        records = [[name, checksum] for name, checksums in self._checksums.items() for checksum in checksums]
        if record_count > 2 * len(records):
            write_text(self._manifest_path, "\n".join(map(json.dumps, records)))

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _load_manifest(self) -> int:
        """Read the manifest, and return its record count."""
        records = read_json_lines(self._manifest_path)
        checksums: dict[str, list[str]] = {}
        for record in records:
            match record:
                case [str(name), str(checksum)] if not (Path(name).anchor or ".." in Path(name).parts):
                    checksums[name] = [*checksums.get(name, []), checksum][-_CHECKSUMS_PER_FILE:]
        self._checksums = checksums
        return len(records)

    def _record_checksum(self, name: str, checksum: str) -> None:
        checksums = self._checksums.get(name, [])
        if checksums[-1:] != [checksum]:
            append_json_line(self._manifest_path, [name, checksum])
            self._checksums[name] = [*checksums, checksum][-_CHECKSUMS_PER_FILE:]


def create_file_name(stem: str, suffix: str) -> str:
    """Return ``stem + suffix``. If that exceeds 255 bytes, the end of ``stem`` is replaced by its hash."""
    if len(os.fsencode(stem + suffix)) <= _MAX_NAME_BYTES:
        return stem + suffix
    suffix = f"-{xxhash.xxh3_64_hexdigest(os.fsencode(stem))}{suffix}"
    return os.fsencode(stem)[: _MAX_NAME_BYTES - len(os.fsencode(suffix))].decode(errors="ignore") + suffix


def append_json_line(path: Path, value: Any) -> None:
    """Append ``value`` in one write. The newline comes first, so a truncated line does not corrupt the next one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as stream:
        stream.write(f"\n{json.dumps(value)}".encode())


def read_json_lines(path: Path) -> list[Any]:
    """Return the value of each valid line of ``path``, or an empty list if it does not exist."""
    values = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):
            values.append(json.loads(line))
    return values
