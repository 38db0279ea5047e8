"""Frozen features of images, computed once: kept in memory, and during stored runs also on disk."""

import os
import shutil
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsslab.errors import InputError
from fsslab.storage.cache_entries import PRIVATE_FILE_MODE, create_private_directory, get_cache_directory
from fsslab.storage.cache_keys import create_cache_key
from fsslab.storage.hashing import digest
from fsslab.storage.memory_cache import BoundedCache, content_key
from fsslab.storage.package_syntax import hash_package_modules
from fsslab.storage.serialization import load_verified_tensors, save_tensors

DISK_GIGABYTES = 8.0
_SMALL, _FRESH_SECONDS = 8 * 2**20, 600
_is_disk_allowed = ContextVar("is_disk_allowed", default=True)
_default_gigabytes = ContextVar("default_gigabytes", default=0.0)


class FeatureCache:
    """An image is known by its content, and the extractor by ``identity``: its weights, precision and settings.

    Small features go to disk at once. Large ones cost a good part of their computing time to write, so they go only
    when memory is full. An accelerator computes features faster than it could read them, and uses no disk.

    Images can be reconstructed from their features, so the disk is used only within ``enable_disk_by_default`` or if
    ``FSSLAB_FEATURES_GB`` is set.
    """

    def __init__(self, identity: Any, device: torch.device, gigabytes: float = 1.0) -> None:
        self.identity, self.on_disk = identity, device.type == "cpu"
        self.memory: BoundedCache[list[Tensor]] = BoundedCache(gigabytes)

    @torch.inference_mode(False)
    def get(self, pixels: np.ndarray, compute: Callable[[np.ndarray], list[Tensor]]) -> list[Tensor]:
        key = content_key(pixels)
        if (features := self.memory.get(key)) is None:
            features = self._read(key) or compute(pixels)
            if sum(tensor.nbytes for tensor in features) <= _SMALL:
                self._write(key, features)
            self.memory.put(key, features, evicted=self._write)
        return features

    def __cache_key__(self) -> None:
        """A cache does not affect a result."""

    def _file(self, key: Hashable) -> Path | None:
        """In one of 16 directories, each with an equal part of the budget, so that pruning lists few files."""
        if not (self.on_disk and _is_disk_allowed.get() and _budget()):
            return None
        name = digest([self._extractor_key, key, torch.get_num_threads()])
        return get_cache_directory() / "features" / name[0] / f"{name}.safetensors"

    @cached_property
    def _extractor_key(self) -> str:
        kernels = str(torch.__version__), torch.backends.cpu.get_cpu_capability()
        return create_cache_key([self.identity, kernels, hash_package_modules(["fsslab.segmentation"])])

    def _read(self, key: Hashable) -> list[Tensor] | None:
        if not (file := self._file(key)) or not os.access(file, os.R_OK):
            return None
        tensors = load_verified_tensors(file, "features")
        with suppress(OSError):
            if tensors is None:
                file.unlink()
            else:
                os.utime(file)
        return [tensors[str(index)] for index in range(len(tensors))] if tensors else None

    def _write(self, key: Hashable, features: list[Tensor]) -> None:
        with suppress(OSError):
            file = self._file(key)
            if file and not file.exists() and _make_room(file.parent, sum(t.nbytes for t in features) + 1024):
                tensors = {str(index): tensor for index, tensor in enumerate(features)}
                save_tensors(file, "features", tensors, {}, half=False)
                file.chmod(PRIVATE_FILE_MODE)


@contextmanager
def without_disk() -> Iterator[None]:
    """For timing, and for counting arithmetic."""
    token = _is_disk_allowed.set(False)
    try:
        yield
    finally:
        _is_disk_allowed.reset(token)


@contextmanager
def enable_disk_by_default() -> Iterator[None]:
    """Within the block, an unset ``FSSLAB_FEATURES_GB`` means ``DISK_GIGABYTES`` instead of 0."""
    token = _default_gigabytes.set(DISK_GIGABYTES)
    try:
        yield
    finally:
        _default_gigabytes.reset(token)


def _budget() -> float:
    given = os.environ.get("FSSLAB_FEATURES_GB") or _default_gigabytes.get()
    try:
        return max(float(given), 0) * 2**30
    except ValueError as error:
        raise InputError(f"FSSLAB_FEATURES_GB is {given!r}. Give a number of gigabytes, or 0 for none.") from error


def _make_room(folder: Path, size: int) -> bool:
    """Remove the longest unused files, but no fresh one: a data set beyond the budget would only churn the disk.

    The last of a disk is left for results.
    """
    create_private_directory(folder)
    files = sorted((status.st_mtime, status.st_size, file) for file in folder.iterdir() for status in [file.stat()])
    excess = sum(own for _, own, _ in files) + size - _budget() / 16
    for used, own, file in files:
        if excess > 0 and time.time() - used > _FRESH_SECONDS:
            file.unlink()
            excess -= own
    return excess <= 0 and shutil.disk_usage(folder).free > _budget()
