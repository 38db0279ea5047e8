"""The names of a class's samples, without a Python string for each."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import overload

import numpy as np


class _Compact(Sequence[str]):
    @abstractmethod
    def _name(self, position: int) -> str: ...

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        chosen = range(len(self))[index]
        return [*map(self._name, chosen)] if isinstance(chosen, range) else self._name(chosen)


class Numbers(_Compact):
    """``"0"``, ``"1"``, … below a count."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str) or not name.isdecimal():
            return False
        return name == str(int(name)) and int(name) < len(self)

    def _name(self, position: int) -> str:
        return str(position)


class Names(_Compact):
    """Sorted names in one block of bytes."""

    def __init__(self, names: Iterable[str]) -> None:
        self._bytes = np.array(sorted(map(os.fsencode, names)), dtype=bytes)

    def __len__(self) -> int:
        return len(self._bytes)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (at := self.position(name)) < len(self) and self[at] == name

    def position(self, name: str) -> int:
        """Where the name is, or would be."""
        return int(self._bytes.searchsorted(os.fsencode(name)))

    def _name(self, position: int) -> str:
        return os.fsdecode(self._bytes[position])
