"""Where a data set's pixels come from. No source keeps a file open."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fsslab.data.classification.names import Names
from fsslab.data.dataset import Classes, Item
from fsslab.data.duplicates import read_trailer
from fsslab.data.images import Picture
from fsslab.data.tables import reading
from fsslab.storage.memory_cache import content_key

Box = tuple[int, int, int, int]
"""Left, top, right, bottom."""


def by_label(items: Iterable[tuple[str, str]]) -> dict[str, Names]:
    """Gather (label, name) pairs into classes."""
    classes = defaultdict(list)
    for label, name in items:
        classes[label].append(name)
    return {label: Names(names) for label, names in sorted(classes.items())}


def numbered_rows(labels: Iterable[object]) -> dict[str, Names]:
    """Classes whose samples are named by their row in ``labels``."""
    return by_label((str(label), str(row)) for row, label in enumerate(labels))


class Source(ABC):
    identity: object = None
    """Whatever determines the pixels apart from the files, as JSON-like data."""

    @abstractmethod
    def read(self, item: Item) -> Picture: ...

    def get_image_path(self, item: Item) -> Path | None:
        """Return the file that stores exactly the image of ``item``, or None if there is no such file."""
        return None

    def get_signature(self, item: Item) -> Hashable | None:
        """Return a value that is equal for exact duplicates, if one is cheaper than the dataset's default."""
        return None

    def files(self, classes: Classes) -> Iterable[Path]:
        return ()


class Files(Source):
    """A file for each sample, whose name is its path from the folder of its class."""

    def __init__(self, folders: Mapping[str, Path]) -> None:
        self.folders = folders

    def read(self, item: Item) -> Path:
        return self.get_image_path(item)

    def get_image_path(self, item: Item) -> Path:
        return self.folders[item.label] / item.name

    def files(self, classes: Classes) -> Iterator[Path]:
        return (self.folders[label] / name for label, names in classes.items() for name in names)


class Crops(Source):
    """Boxes in photos. A sample is named ``<photo>`` or ``<photo>_<box>``, and lies in ``<photo>.jpg``."""

    def __init__(self, folder: Path, boxes: Mapping[Item, Box], tables: Sequence[Path]) -> None:
        self.folder, self.tables = folder, tables
        self.classes = by_label(boxes)
        self._boxes = {
            label: np.array([boxes[Item(label, name)] for name in names], np.int32)
            for label, names in self.classes.items()
        }

    def read(self, item: Item) -> Image.Image:
        left, top, right, bottom = self._get_box(item)
        path = self._photo(item.name)
        # Boxes refer to the pixels as stored, so the crop comes before any EXIF rotation.
        with reading(path), Image.open(path) as photo:
            return photo.crop((left, top, right, bottom))

    def files(self, classes: Classes) -> Iterator[Path]:
        yield from self.tables
        for names in classes.values():
            yield from dict.fromkeys(map(self._photo, names))

    def get_signature(self, item: Item) -> Hashable:
        return read_trailer(self._photo(item.name)), *self._get_box(item)

    def _get_box(self, item: Item) -> list[int]:
        return self._boxes[item.label][self.classes[item.label].position(item.name)].tolist()

    def _photo(self, name: str) -> Path:
        return self.folder / f"{name.partition('_')[0]}.jpg"


class Rows(Source):
    """A small set held as one array. A sample's name is its row."""

    def __init__(self, pixels: np.ndarray, files: Sequence[Path] = ()) -> None:
        self.pixels, self._files, self.identity = pixels, files, content_key(pixels)

    def read(self, item: Item) -> np.ndarray:
        return self.pixels[int(item.name)]

    def get_signature(self, item: Item) -> Hashable:
        return content_key(self.read(item))

    def files(self, classes: Classes) -> Sequence[Path]:
        return self._files
