"""Images with one binary mask for each class that they show, and their episodes."""

import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain, islice, zip_longest
from pathlib import Path
from threading import RLock
from typing import Any, Self

import numpy as np

from fsslab.data.dataset import Classes, Dataset, Item
from fsslab.data.duplicates import DuplicateDetector
from fsslab.data.episodes import MOST_EPISODES, Episode, Episodes
from fsslab.data.images import Size, resize_image
from fsslab.data.masks import read_mask, resize_mask
from fsslab.errors import InputError, require_count
from fsslab.storage.memory_cache import BoundedCache

READER_POOL = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "fsslab-reader")
"""The threads that decode and resize images ahead of their use."""

_LOAD_LOCKS = [RLock() for _ in range(1024)]
"""Indexed by a sample's hash. They are not attributes, so that a dataset can be copied and pickled."""


class SegmentationDataset(Dataset):
    """``len`` counts images; one that shows several classes is a sample of each.

    Args:
        benchmark: The split that the benchmark scores, and its number of images.
        exhaustive: Whether queries go through the whole set in turn, rather than being drawn at random.
    """

    task = "segmentation"

    def __init__(
        self,
        name: str,
        classes: Classes,
        *,
        benchmark: tuple[str | None, int] | None = None,
        exhaustive: bool = False,
        **description: Any,
    ) -> None:
        super().__init__(name, classes, **description)
        self.exhaustive = exhaustive
        self.benchmark_split = benchmark[0] if benchmark else None
        self._benchmark, self._notes = benchmark, self.off_protocol
        self.off_protocol = self._notes + self._departures()
        self._prepared: BoundedCache[tuple[np.ndarray, np.ndarray]] = BoundedCache(0.25)

    @abstractmethod
    def mask(self, item: Item) -> np.ndarray:
        """Bytes: 1 on the item's class, 0 off it, and ``VOID`` where nothing is scored."""

    def __len__(self) -> int:
        return len(set(chain(*self.classes.values())))

    def narrow(self, split: str) -> Self:
        part = super().narrow(split)
        part.off_protocol = self._notes + part._departures()
        return part

    def load(self, item: Item, size: Size | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return an item's read-only (height, width, 3) image and (height, width) mask, resized to ``size`` if given.

        If another thread is loading the same item, this waits for its result and does not decode the files again.
        """
        key = item, size
        with _LOAD_LOCKS[hash(key) % len(_LOAD_LOCKS)]:
            return self._prepared.get(key) or self._prepared.put(key, self._read_sample(item, size))

    def read_ahead(self, items: Iterable[Item], size: Size | None) -> None:
        """Start loading ``items`` at ``size`` in threads. An invalid file raises only in a later call of ``load``."""
        for item in dict.fromkeys(items):
            if self._prepared.get((item, size)) is None:
                READER_POOL.submit(self.load, item, size)

    def items(self) -> list[Item]:
        """Every (class, image) pair, taking the classes in turn."""
        return _interleave_classes(self.classes)

    def supports(self, query: Item, shots: int, random: np.random.Generator) -> tuple[Item, ...]:
        """Draw ``shots`` images of the class of ``query``, excluding ``query`` and its exact duplicates.

        For equal states of ``random``, fewer shots are a prefix of more.
        """
        names = [name for name in self.classes[query.label] if name != query.name]
        candidates = (Item(query.label, names[index]) for index in random.permutation(len(names)))
        usable = (item for item in candidates if not self._detector.is_duplicate(item, query) or self._is_placeholder())
        return tuple(islice(usable, shots))

    def require_shots(self, shots: int) -> None:
        """Raise ``InputError`` unless every image can be a query with ``shots`` supports."""
        require_count("shots", shots)
        vars(self).pop("_detector", None)  # every run starts here, and files may have changed since the last
        for label, names in self.classes.items():
            if len(names) <= shots:
                raise InputError(
                    f"The class {label!r} of {self.name} has {len(names)} images, and {shots}-shot episodes need "
                    f"{shots + 1}. Use fewer shots or add images."
                )
            if len(set(self._detector.identify_images([Item(label, name) for name in names[: shots + 1]]))) <= shots:
                self._require_unique_images(label, shots)

    def episodes(self, shots: int = 1, count: int | None = None, seed: int = 0, *, shuffle: bool = True) -> Episodes:
        """Draw episodes, cycling through the classes. Episode i depends only on the data, ``seed`` and i.

        Args:
            shots: The number of supports. None of them is an exact duplicate of the query.
            count: By default 600, or one for each (class, image) pair of an exhaustive dataset.
            seed: The seed of the queries and supports.
            shuffle: Whether an exhaustive dataset's classes and queries are permuted by ``seed``, so that a short
                list is a random sample. Otherwise they are sorted by name.
        """
        self.require_shots(shots)
        require_count("seed", seed, least=0)
        labels = list(self.classes)
        queries = []
        if self.exhaustive:
            queries = _interleave_classes(_shuffle_classes(self.classes, seed) if shuffle else self.classes)
        count = (len(queries) if self.exhaustive else 600) if count is None else count
        require_count("count", count, most=MOST_EPISODES)

        def draw_episode(index: int) -> Episode:
            rng = np.random.default_rng([seed, index])
            label = labels[index % len(labels)]
            random_query = Item(label, self.classes[label][int(rng.integers(len(self.classes[label])))])
            query = queries[index % len(queries)] if self.exhaustive else random_query
            return Episode(index, self.supports(query, shots, rng), (query,))

        settings = {"shots": shots, "seed": seed} | ({"placeholder": True} if self._is_placeholder() else {})
        return Episodes(self, tuple(map(draw_episode, range(count))), settings)

    @cached_property
    def _detector(self) -> DuplicateDetector[Item]:
        return DuplicateDetector(self)

    def _is_placeholder(self) -> bool:
        return self._detector.is_placeholder(self.iterate_classes())

    def _require_unique_images(self, label: str, shots: int) -> None:
        names = self.classes[label]
        identifiers = self._detector.identify_images([Item(label, name) for name in names])
        ((most_common, copy_count),) = Counter(identifiers).most_common(1)
        if len(names) - copy_count < shots and not self._is_placeholder():
            copies = [name for name, identifier in zip(names, identifiers, strict=True) if identifier == most_common]
            raise InputError(
                f"In class {label!r} of {self.name}, {copy_count} of {len(names)} images are exact duplicates, such as "
                f"{copies[0]} and {copies[1]}, which leaves too few supports for shots={shots}. "
                "Pass a smaller `shots` or add images."
            )

    def _read_sample(self, item: Item, size: Size | None) -> tuple[np.ndarray, np.ndarray]:
        image = self.image(item)
        mask = self.mask(item)
        require_same_shape(image, mask, f"The mask of {item.name} in {self.name}")
        if not (mask == 1).any():
            raise InputError(f"The mask of {item.name} in {self.name} is empty. Paint it, or remove the pair.")
        if size:
            image = resize_image(image, size)
            mask = resize_mask(mask, size)
        image.flags.writeable = False
        mask.flags.writeable = False
        return image, mask

    def _departures(self) -> list[str]:
        if not self._benchmark:
            return []
        split, size = self._benchmark
        if split != self.split:
            return [f"The benchmark scores the {size:,} images of split={split!r}; this is {len(self):,} of any split."]
        return [] if len(self) == size else [f"The benchmark has {size:,} images here; this copy has {len(self):,}."]


class PairedFiles(SegmentationDataset):
    """Each item is an image file and a mask file."""

    def __init__(self, name: str, pairs: Mapping[Item, tuple[Path, Path]], **description: Any) -> None:
        self._pairs = dict(sorted(pairs.items()))
        super().__init__(name, by_class(self._pairs), **description)

    def image(self, item: Item) -> np.ndarray:
        return self._read_image(item)

    def get_image_path(self, item: Item) -> Path:
        return self._pairs[item][0]

    def mask(self, item: Item) -> np.ndarray:
        return read_mask(self._pairs[item][1], foreground="white").astype(np.uint8)

    def files(self) -> Iterable[Path]:
        return [file for item in self.items() for file in self._pairs[item]]


def by_class(items: Iterable[Item]) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for label, name in sorted(items):
        classes.setdefault(label, []).append(name)
    return classes


def _interleave_classes(classes: Classes) -> list[Item]:
    columns = ([Item(label, name) for name in names] for label, names in classes.items())
    return [item for row in zip_longest(*columns) for item in row if item]


def _shuffle_classes(classes: Classes, seed: int) -> Classes:
    """Permute the classes and the samples of each, with a random stream that no episode uses."""
    (rng,) = np.random.default_rng(seed).spawn(1)
    entries = list(classes.items())
    shuffled = (entries[index] for index in rng.permutation(len(entries)))
    return {label: [names[index] for index in rng.permutation(len(names)).tolist()] for label, names in shuffled}


def require_same_shape(image: np.ndarray, mask: np.ndarray, what: str) -> None:
    if image.shape[:2] != mask.shape:
        raise InputError(
            f"{what} is {mask.shape[0]}×{mask.shape[1]} (height × width), but its image is "
            f"{image.shape[0]}×{image.shape[1]}. Check that they belong together, and resize one."
        )
