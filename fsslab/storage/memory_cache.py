"""Keeping computed arrays in memory, within a budget."""

import ctypes
import platform
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cache
from threading import Lock
from typing import Any

import numpy as np
import xxhash

_TRIM_AFTER = 2 * 2**30


def content_key(array: np.ndarray) -> Hashable:
    return array.shape, xxhash.xxh3_128_intdigest(np.ascontiguousarray(array).data)


class BoundedCache[V]:
    """Least-recently-used store of arrays, tensors or lists of them, safe across threads. It pickles as empty."""

    def __init__(self, gigabytes: float) -> None:
        self.gigabytes = gigabytes
        self._entries: OrderedDict[Hashable, V] = OrderedDict()
        self._bytes, self._evicted, self._lock = 0, 0, Lock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Hashable, value: V, evicted: Callable[[Hashable, V], None] = lambda key, value: None) -> V:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value
                self._bytes += _size(value)
            while self._bytes > self.gigabytes * 2**30:
                oldest = self._entries.popitem(last=False)
                self._bytes -= _size(oldest[1])
                self._evicted += _size(oldest[1])
                evicted(*oldest)
            if self._evicted > _TRIM_AFTER and (glibc := _glibc()):
                self._evicted = 0
                glibc.malloc_trim(0)  # evicted values leave holes in the heap, which would grow by gigabytes
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._bytes = 0

    def __cache_key__(self) -> None:
        """Neither the content of a cache nor its size affects a result."""

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return type(self), (self.gigabytes,)


@cache
def reuse_freed_memory() -> None:
    """Have glibc keep freed memory, for the whole process.

    Otherwise each large tensor is mapped afresh, and its page faults cost more than its arithmetic.
    """
    if glibc := _glibc():
        trim_threshold, mmap_max = -1, -4
        glibc.mallopt(mmap_max, 0)
        glibc.mallopt(trim_threshold, 2**30)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, list | tuple) else value.nbytes
