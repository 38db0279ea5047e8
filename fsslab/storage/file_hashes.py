"""Hashes of the content of many files, cached for as long as the file system reports no change."""

import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

from fsslab.progress import track
from fsslab.storage.cache_entries import get_cache_directory, load_or_compute_json
from fsslab.storage.hashing import digest_lines, get_file_status, hash_file

_MIN_CACHED_BYTES = 2**24
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9
_THREAD_COUNT = 8
_FILES_PER_TASK = 64


def hash_files(paths: Iterable[Path]) -> str:
    """Return a hash of the content of ``paths``, in their order. Their names and timestamps are not included."""
    paths = list(paths)
    status = get_file_status(paths)
    # A second edit within the resolution of the timestamps would leave the signature unchanged.
    is_recent = abs(time.time_ns() - status.changed_at_ns) < _TIMESTAMP_RESOLUTION_NS
    if is_recent or status.byte_count < _MIN_CACHED_BYTES:
        return _compute_hash(paths)
    cache_path = get_cache_directory() / "hashes" / f"files-{status.signature}.json"
    return load_or_compute_json(cache_path, lambda: _compute_hash(paths))


def _compute_hash(paths: list[Path]) -> str:
    chunks = list(batched(paths, _FILES_PER_TASK))
    if len(chunks) <= 1:
        return digest_lines(map(_hash_chunk, chunks))
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        return digest_lines(track(pool.map(_hash_chunk, chunks), "Hashing files", total=len(chunks)))


def _hash_chunk(paths: Iterable[Path]) -> str:
    return digest_lines(hash_file(path) if path.exists() else "missing" for path in paths)
