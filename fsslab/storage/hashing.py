"""Hashes of JSON data, tensors and files, which are the same in every process."""

__lazy_modules__ = ["torch"]

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor


class FileStatus(NamedTuple):
    """The file system's metadata of several files.

    Attributes:
        signature: A hash that changes when any of the files is edited, replaced, moved or deleted.
        changed_at_ns: The latest modification or status change, in nanoseconds since the epoch.
        byte_count: The total size.
    """

    signature: str
    changed_at_ns: int
    byte_count: int


def digest(value: Any) -> str:
    """Of JSON-like data."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    state = xxhash.xxh3_64()
    for name in sorted(tensors):
        state.update(name.encode())
        state.update(tensors[name].detach().float().cpu().contiguous().numpy().reshape(-1).data)
    return state.hexdigest()


def digest_lines(lines: Iterable[str]) -> str:
    state = xxhash.xxh3_64()
    for line in lines:
        state.update(os.fsencode(line + "\n"))
    return state.hexdigest()


def hash_tensor(tensor: Tensor) -> str:
    """Return a hash of a dense tensor's dtype, shape and exact values. Its device and strides are not included."""
    values = tensor.detach().cpu().resolve_conj().flatten().contiguous()
    state = xxhash.xxh3_128(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    state.update(values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data)
    return state.hexdigest()


def hash_file(path: Path) -> str:
    """Return a hash of the content of the file at ``path``."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def get_file_status(paths: Iterable[Path]) -> FileStatus:
    """Return the combined metadata of ``paths``, without reading their content."""
    state = xxhash.xxh3_128()
    changed_at_ns = 0
    byte_count = 0
    for path in paths:
        try:
            status = path.stat()
        except OSError:
            state.update(b"missing\n")
            continue
        state.update(
            os.fsencode(f"{path} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n")
        )
        changed_at_ns = max(changed_at_ns, status.st_mtime_ns, status.st_ctime_ns)
        byte_count += status.st_size
    return FileStatus(state.hexdigest(), changed_at_ns, byte_count)
