"""The cache key of a method, which the method's own evaluation does not change."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fsslab.storage.cache_keys import UnhashableError, create_cache_key

_initial_keys: dict[tuple[int, str], str] = {}
"""By a method's id and its key after an evaluation: its key before that evaluation."""


class MethodKey:
    """Stands for ``method`` among the inputs of a stored run.

    Fitting must not change how a method behaves. What it does write to the method, such as a cache, a counter or the
    last support set, is therefore no new configuration: that object keeps its key until something else changes it.
    """

    def __init__(self, method: Any) -> None:
        self._method = method
        self._key: str | None = None

    def __cache_key__(self) -> str:
        key = create_cache_key(self._method)
        self._key = _initial_keys.get((id(self._method), key), key)
        return self._key

    @contextmanager
    def ignore_changes(self) -> Iterator[None]:
        """Give the state in which the block leaves the method the key that was last computed, if any."""
        try:
            yield
        finally:
            if self._key:
                with suppress(UnhashableError):
                    _initial_keys[id(self._method), create_cache_key(self._method)] = self._key
