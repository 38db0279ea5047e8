"""Detection of exact duplicates among the samples of an episode. Only those samples are read, never the dataset."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Protocol

from fsslab.data.images import convert_to_rgb, needs_intensity_range
from fsslab.data.raster import read_raster
from fsslab.errors import InputError
from fsslab.storage.memory_cache import content_key

_TRAILER_BYTES = 64
_CACHE_SIZE = 1 << 16


class HashableImages[T](Protocol):
    """The members of ``Dataset`` that detection uses."""

    def get_signature(self, item: T) -> Hashable: ...

    def hash_pixels(self, item: T) -> Hashable: ...


class DuplicateDetector[T: Hashable]:
    """Compares the samples of ``dataset`` by ``get_signature``, and by their pixels where signatures are equal."""

    def __init__(self, dataset: HashableImages[T]) -> None:
        self._dataset = dataset
        self._signatures: dict[T, Hashable] = {}
        self._pixel_hashes: dict[T, Hashable] = {}

    def identify_images(self, items: Sequence[T]) -> list[Hashable]:
        """Return an identifier for each of ``items``. Within one call, they are equal only for equal pixels."""
        signatures = [_get_cached(self._signatures, self._dataset.get_signature, item) for item in items]
        counts = Counter(signatures)
        return [
            (signature, counts[signature] > 1 and _get_cached(self._pixel_hashes, self._dataset.hash_pixels, item))
            for item, signature in zip(items, signatures, strict=True)
        ]

    def is_duplicate(self, first: T, second: T) -> bool:
        first_identifier, second_identifier = self.identify_images([first, second])
        return first_identifier == second_identifier

    def is_placeholder(self, classes: Iterable[Iterable[T]]) -> bool:
        """Return whether each class only repeats one image, as the data of a smoke test do.

        No episode of such a dataset is free of duplicates, so samplers do not exclude them, and results say so.
        """
        return all(self.is_duplicate(*pair) for items in classes for pair in pairwise(items))


def read_trailer(path: Path) -> bytes:
    """Return the last bytes of a file: PNG checksums or JPEG scan data, which a metadata edit does not change."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))  # `open` doubles the system calls
    try:
        with suppress(OSError):  # a shorter file is read from its start
            os.lseek(descriptor, -_TRAILER_BYTES, os.SEEK_END)
        return os.read(descriptor, _TRAILER_BYTES)
    finally:
        os.close(descriptor)


def hash_image_file(path: Path) -> Hashable:
    """Return a hash of the decoded pixels of ``path``, which is cached in memory until the file changes."""
    status = path.stat()
    return _hash_file_version(path, (status.st_ino, status.st_size, status.st_ctime_ns))


def is_jpeg_only(file_names: Iterable[str]) -> bool:
    """Return whether all files are JPEGs. Recompression changes their pixels, so duplicates have equal trailers."""
    return all(name.lower().endswith((".jpg", ".jpeg", ".jfif")) for name in file_names)


@lru_cache(_CACHE_SIZE)
def _hash_file_version(path: Path, version: Hashable) -> Hashable:
    raster = read_raster(path)
    return content_key(raster.samples if needs_intensity_range(raster) else convert_to_rgb(raster, None))


def _get_cached[T: Hashable](cache: dict[T, Hashable], compute_key: Callable[[T], Hashable], item: T) -> Hashable:
    if (key := cache.get(item)) is not None:
        return key
    try:
        key = compute_key(item)
    except (InputError, OSError):  # an unreadable image duplicates nothing, and raises when it is loaded
        return item
    if len(cache) >= _CACHE_SIZE:
        cache.clear()
    cache[item] = key
    return key
