"""A domain of labelled images."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from fsslab.data.classification.sampler import GroupKey, Hierarchy, Sampler, Sizes
from fsslab.data.classification.sources import Source
from fsslab.data.dataset import Classes, Dataset, Item
from fsslab.data.episodes import MOST_EPISODES, Episodes
from fsslab.data.images import Picture
from fsslab.errors import InputError, require_count
from fsslab.storage.hashing import digest
from fsslab.storage.memory_cache import BoundedCache

CACHE_GIGABYTES = 0.5


class ClassificationDataset(Dataset):
    """Images by class. Its splits share one cache of decoded images."""

    task = "classification"

    def __init__(
        self,
        name: str,
        classes: Classes,
        source: Source,
        *,
        splits: Mapping[str, Classes] | None = None,
        treatment: Callable[[np.ndarray], np.ndarray] | None = None,
        hierarchy: Hierarchy | None = None,
        left_out: Mapping[str, Sequence[str]] | None = None,
        off_protocol: Sequence[str] = (),
        synthetic: bool = False,
    ) -> None:
        super().__init__(
            name, classes, splits=splits, left_out=left_out, off_protocol=off_protocol, synthetic=synthetic
        )
        self.source, self.treatment, self.hierarchy = source, treatment, hierarchy
        self._decoded: BoundedCache[np.ndarray] = BoundedCache(CACHE_GIGABYTES)

    def image(self, item: Item) -> np.ndarray:
        """Height × width × 3 read-only bytes, after the benchmark's crop, inversion or enlargement."""
        if (pixels := self._decoded.get(item)) is not None:
            return pixels
        if item.name not in self.classes.get(item.label, ()):
            raise InputError(f"{self.name} has no {item.name!r} in class {item.label!r}. Check the split.")
        pixels = self._read_image(item)
        pixels = np.array(self.treatment(pixels) if self.treatment else pixels, order="C")
        pixels.flags.writeable = False
        return self._decoded.put(item, pixels)

    def get_image_path(self, item: Item) -> Path | None:
        return self.source.get_image_path(item)

    def get_signature(self, item: Item) -> Hashable:
        return self.source.get_signature(item) or super().get_signature(item)

    def _get_image_source(self, item: Item) -> Picture:
        return self.source.read(item)

    def files(self) -> Iterable[Path]:
        return self.source.files(self.classes)

    @cached_property
    def fingerprint(self) -> str:
        return digest([super().fingerprint, self.source.identity])

    def episodes(
        self,
        shots: int | None = None,
        count: int = 600,
        seed: int = 0,
        *,
        ways: int | None = None,
        queries: int | None = None,
        protocol: str | None = None,
        hierarchy: bool = True,
        group: GroupKey | str | None = None,
        min_images: int = 1,
    ) -> Episodes:
        """Draw episodes. Each depends only on the data, these settings and its index.

        No support is an exact duplicate of a query.

        Args:
            queries: For each class. By default 10, or fewer where an episode has a small class.
            protocol: Meta-Dataset's ``varying``, ``five-shot`` or ``one-shot``; or ``fixed``, which is
                5-way 5-shot unless told otherwise and is the default once ``shots`` or ``ways`` is given.
            hierarchy: Whether Meta-Dataset's protocols follow Omniglot's alphabets and ImageNet's WordNet.
            group: A function of a sample's name. Within a class, supports and queries never share its
                value. ``"prefix"`` is the file name up to its first underscore: a traffic sign's track,
                or a COCO photo.
            min_images: Smaller classes are passed over.
        """
        require_count("count", count, most=MOST_EPISODES)
        sizes = Sizes.of(protocol, ways, shots, queries)
        followed = self.hierarchy if hierarchy and sizes.protocol != "fixed" else None
        sampler = Sampler(self, sizes, followed, group, min_images, seed)
        return Episodes(self, tuple(map(sampler.episode, range(count))), sampler.settings)
