"""Any torchvision-style data set as a domain."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fsslab.data.classification.dataset import ClassificationDataset
from fsslab.data.classification.sources import Source, numbered_rows
from fsslab.data.dataset import Classes, Item
from fsslab.data.duplicates import is_jpeg_only, read_trailer
from fsslab.data.images import Picture, read_image
from fsslab.errors import InputError
from fsslab.progress import track
from fsslab.storage.hashing import digest
from fsslab.storage.memory_cache import content_key


class Wrapped(Source):
    """A sample's name is its index in the wrapped data set."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._is_jpeg_directory = hasattr(dataset, "imgs") and is_jpeg_only(str(path) for path, _ in dataset.imgs)

    def get_signature(self, item: Item) -> bytes | None:
        return read_trailer(Path(self.dataset.imgs[int(item.name)][0])) if self._is_jpeg_directory else None

    def read(self, item: Item) -> Picture:
        image = self.dataset[int(item.name)][0]
        if hasattr(image, "detach"):
            image = image.detach().cpu().numpy()
            return np.moveaxis(image, 0, -1) if image.ndim == 3 else image
        return image

    def files(self, classes: Classes) -> Iterator[Path]:
        if hasattr(self.dataset, "imgs"):  # ImageFolder's (path, label) pairs
            yield from (Path(self.dataset.imgs[int(row)][0]) for rows in classes.values() for row in rows)

    def __cache_key__(self) -> Any:
        """Return an ``ImageFolder``'s settings, since ``files`` covers its content, or else every image's hash."""
        if hasattr(self.dataset, "imgs"):
            path_attributes = "root", "imgs", "samples"
            return type(self.dataset), {k: v for k, v in vars(self.dataset).items() if k not in path_attributes}
        return [content_key(read_image(self.read(Item("", str(row))))) for row in range(len(self.dataset))]


def from_torchvision(dataset: Any, *, name: str | None = None) -> ClassificationDataset:
    """Wrap an indexable set of (image, label), whose images are Pillow's, arrays or channel-first tensors.

    Give it without augmentation or normalisation: an image is read once and then cached.
    """
    name = name or type(dataset).__name__
    try:
        labels = _labels(dataset, name)
    except InputError:
        raise
    except (TypeError, ValueError, LookupError) as error:
        raise InputError(f"{name} is no indexable set of (image, label) with one label each: {error}") from error
    if not labels:
        raise InputError(f"{name} is empty. Give a data set that holds images.")
    classes, source = numbered_rows(labels), Wrapped(dataset)
    firsts = (read_image(source.read(Item(label, rows[0]))) for label, rows in list(classes.items())[:16])
    source.identity = digest([labels, [content_key(pixels) for pixels in firsts]])
    return ClassificationDataset(name, classes, source)


def _labels(dataset: Any, name: str) -> list[str]:
    """Taken from the data set's own list where it has one, which saves decoding every image."""
    plain = getattr(dataset, "target_transform", None) is None
    lists = (getattr(dataset, attribute, ()) for attribute in ("targets", "labels", "_labels"))
    values = next((own for own in lists if plain and own is not None and len(own) == len(dataset)), None)
    if values is None:
        values = [label for _, label in (dataset[row] for row in track(range(len(dataset)), name))]
    values = [np.asarray(value).item() for value in values]
    if not all(isinstance(value, int | float | str) for value in values):
        raise TypeError("a label must be a number or text")
    names = list(map(str, getattr(dataset, "classes", ()))) if plain else []
    if len(set(names)) == len(names) and all(isinstance(v, int) and 0 <= v < len(names) for v in values):
        return [names[value] for value in values]
    return list(map(str, values))
