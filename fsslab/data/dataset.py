"""What the data sets of both tasks have in common."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np

from fsslab.data.duplicates import hash_image_file, read_trailer
from fsslab.data.images import Picture, convert_to_rgb, estimate_shared_range, needs_intensity_range
from fsslab.data.intensity import IntensityRange
from fsslab.data.raster import read_raster
from fsslab.errors import InputError
from fsslab.storage import Record
from fsslab.storage.cache_keys import create_cache_key, get_attributes
from fsslab.storage.file_hashes import hash_files
from fsslab.storage.hashing import digest, digest_lines, get_file_status
from fsslab.storage.memory_cache import BoundedCache, content_key

Classes = Mapping[str, Sequence[str]]
"""The names of each class's samples."""

SPLITS = ("train", "val", "test")
_MAX_SAMPLED_IMAGE_COUNT = 128
_SPLIT_ALIASES = {"trn": "train", "training": "train", "valid": "val", "validation": "val", "testing": "test"}
_ATTRIBUTES_OUTSIDE_STAMP = frozenset(
    {"name", "splits", "left_out", "off_protocol", "_notes", "_loader", "_loaded_at_ns", "_file_signature"}
)


def split_name(word: str) -> str:
    return _SPLIT_ALIASES.get(word.lower(), word.lower())


class Item(NamedTuple):
    """One sample, seen as a member of one class."""

    label: str
    name: str


class Dataset(ABC):
    """Labelled samples of one domain.

    Attributes:
        splits: The classes of each split that is known: ``train``, ``val`` or ``test``.
        left_out: Names of what was found but not loaded, under the reason.
        off_protocol: Each way in which this copy departs from its benchmark. Results repeat them.
        benchmark_split: The split that the dataset's benchmark scores, if it defines one.
        has_uniform_encoding: Whether image files with equal pixels have equal encoded data, as in a benchmark's
            download. Duplicates are then detected without decoding.
    """

    task: ClassVar[str]
    benchmark_split: str | None = None
    has_uniform_encoding = True
    _loader: "Callable[[], Dataset] | None" = None
    _loaded_at_ns = 0
    _file_signature: str | None = None

    def __init__(
        self,
        name: str,
        classes: Classes,
        *,
        splits: Mapping[str, Classes] | None = None,
        left_out: Mapping[str, Sequence[str]] | None = None,
        off_protocol: Sequence[str] = (),
        synthetic: bool = False,
    ) -> None:
        self.name, self.synthetic = name, synthetic
        self.classes = _filled(classes)
        self.split: str | None = None
        self.splits = {split: _filled(part) for split, part in (splits or {}).items() if _filled(part)}
        self.left_out = {reason: names for reason, names in (left_out or {}).items() if names}
        self.off_protocol = list(off_protocol)
        self._all_classes = self.classes

    @abstractmethod
    def image(self, item: Item) -> np.ndarray:
        """Height × width × 3 bytes, which carry no trace of the label."""

    @abstractmethod
    def files(self) -> Iterable[Path]:
        """Every file that the samples are read from, in a fixed order."""

    def iterate_classes(self) -> Iterator[Iterator[Item]]:
        """Yield an iterator over the samples of each class."""
        for label, names in self.classes.items():
            yield map(partial(Item, label), names)

    def get_image_path(self, item: Item) -> Path | None:
        """Return the file that stores exactly the image of ``item``, or None if there is no such file."""
        return None

    def hash_pixels(self, item: Item) -> Hashable:
        """Return a hash of the decoded image of ``item``."""
        path = self.get_image_path(item)
        return hash_image_file(path) if path else content_key(self.image(item))

    def get_signature(self, item: Item) -> Hashable:
        """Return a value that is equal for exact duplicates, and is cheaper than ``hash_pixels`` where possible."""
        if self.synthetic:
            return item
        path = self.get_image_path(item)
        return read_trailer(path) if path and self.has_uniform_encoding else self.hash_pixels(item)

    def _get_image_source(self, item: Item) -> Picture:
        """Return what ``_read_image`` decodes for ``item``."""
        return self.get_image_path(item) or self.image(item)

    def _read_image(self, item: Item) -> np.ndarray:
        """Return (height, width, 3) bytes. Samples of other types are mapped with the dataset's intensity range."""
        raster = read_raster(self._get_image_source(item))
        return convert_to_rgb(raster, self.intensity_range if needs_intensity_range(raster) else None)

    @cached_property
    def intensity_range(self) -> IntensityRange | None:
        """The values that are mapped to 0 and 255, estimated from evenly spaced images of all splits."""
        items = [Item(label, name) for label, names in self._all_classes.items() for name in names]
        indices = np.linspace(0, len(items) - 1, min(len(items), _MAX_SAMPLED_IMAGE_COUNT)).astype(int)
        return estimate_shared_range([self._get_image_source(items[index]) for index in indices])

    def __len__(self) -> int:
        return sum(self.counts.values())

    @property
    def counts(self) -> dict[str, int]:
        return {label: len(names) for label, names in self.classes.items()}

    def narrow(self, split: str) -> Self:
        """This data set, cut down to one of its splits."""
        split = split_name(split)
        if split not in self.splits:
            known = f"It has: {', '.join(self.splits)}." if self.splits else " ".join(self.off_protocol)
            raise InputError(f"{self.name} has nothing in a split named {split!r}. {known}".strip())
        part = copy.copy(self)
        part.split, part.classes = split, self.splits[split]
        vars(part).pop("fingerprint", None)
        return part

    @cached_property
    def fingerprint(self) -> str:
        """A hash of classes, counts, file names and file sizes: the same for a copy on another machine."""
        return digest([self.name, self.counts, digest_lines(f"{f.name} {f.stat().st_size}" for f in self.files())])

    @property
    def stamp(self) -> str:
        """A hash of the samples' content, their labels and the code that reads them, without any path."""
        self.refresh()
        files = list(self.files())
        state = {name: value for name, value in get_attributes(self).items() if name not in _ATTRIBUTES_OUTSIDE_STAMP}
        if self.split and files and self._has_deep_images:  # the range also depends on the files of the other splits
            state["intensity_range"] = self.intensity_range
        return create_cache_key([type(self), state, hash_files(files)], follow_paths=not files)

    @cached_property
    def _has_deep_images(self) -> bool:
        """Whether the first image's samples are mapped through ``intensity_range``."""
        label, names = next(iter(self.classes.items()))
        with suppress(InputError):  # it is raised again when that image is used
            return needs_intensity_range(read_raster(self._get_image_source(Item(label, names[0]))))
        return False

    def __cache_key__(self) -> str:
        return self.stamp

    @staticmethod
    def load_refreshable(loader: "Callable[[], Dataset]") -> "Dataset":
        """Return ``loader()``, whose ``refresh`` calls ``loader`` again after one of its files is edited."""
        loaded_at_ns = time.time_ns()
        data = loader()
        data._loader = loader
        data._loaded_at_ns = loaded_at_ns
        return data

    def refresh(self) -> None:
        """Discard everything that was decoded or parsed from files or arrays that may have changed since."""
        if self.synthetic:
            return
        status = get_file_status(self.files())
        if status.byte_count and status.signature == self._file_signature:
            return
        attributes = get_attributes(self)
        for value in attributes.values():
            if isinstance(value, BoundedCache):
                value.clear()
        if self._loader and status.changed_at_ns > self._loaded_at_ns:
            data = self.load_refreshable(self._loader)
            attributes = vars(data.narrow(self.split) if self.split else data) | {"name": self.name}
        self.__dict__ = attributes | {"_file_signature": status.signature}

    @property
    def record(self) -> Record:
        return {
            "name": self.name,
            "task": self.task,
            "split": self.split,
            "classes": list(self.classes),
            "samples": len(self),
            "fingerprint": self.fingerprint,
            "synthetic": self.synthetic,
            "off_protocol": list(self.off_protocol),
        }

    def __repr__(self) -> str:
        kind = ", ".join(filter(None, [self.task, self.split, "synthetic" if self.synthetic else ""]))
        counts = [f"{label} {count}" for label, count in self.counts.items()]
        lines = [
            f"{self.name} ({kind}): {len(self)} samples in {len(counts)} class{'es' * (len(counts) > 1)}",
            _some(counts, 20),
        ]
        lines += [f"left out, {why}: {len(names)} ({_some(names, 3)})" for why, names in self.left_out.items()]
        lines += [f"off protocol: {note}" for note in self.off_protocol]
        return "\n  ".join(lines)


def _filled(classes: Classes) -> Classes:
    return {label: names for label, names in classes.items() if len(names)}


def _some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (", …" if len(names) > most else "")
