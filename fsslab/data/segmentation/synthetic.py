"""The built-in synthetic segmentation domains: one source and four targets, drawn from a seed."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from fsslab.data.dataset import Item
from fsslab.data.segmentation import scenes
from fsslab.data.segmentation.dataset import SegmentationDataset
from fsslab.errors import require_count
from fsslab.storage.hashing import digest
from fsslab.storage.memory_cache import content_key

_DOMAINS: dict[str, tuple[scenes.Painter, list[str]]] = {
    "synthetic-objects": (scenes.objects, [f"object-{i:02}" for i in range(12)]),
    "synthetic-cutouts": (scenes.cutouts, [f"cutout-{i}" for i in range(6)]),
    "synthetic-aerial": (scenes.aerial, ["crops", "forest", "scrub", "town"]),
    "synthetic-lesions": (scenes.lesions, ["dark", "mottled", "pale"]),
    "synthetic-scans": (scenes.scans, ["lobes"]),
}
SOURCE, *TARGETS = _DOMAINS
_PER_CLASS, _FOR_TRAINING = 40, 30


class SyntheticDomain(SegmentationDataset):
    """Nothing is stored: each picture is painted from (seed, domain, class, number) when it is asked for."""

    def __init__(self, name: str, *, seed: int = 0) -> None:
        require_count("seed", seed, least=0)
        self.seed = seed
        self._domain = name
        classes = {label: [f"{label}/{i}" for i in range(_PER_CLASS)] for label in _DOMAINS[name][1]}
        parts = {"train": slice(_FOR_TRAINING), "val": slice(_FOR_TRAINING, None)} if name == SOURCE else {}
        splits = {split: {label: names[part] for label, names in classes.items()} for split, part in parts.items()}
        super().__init__(name, classes, splits=splits, synthetic=True)

    @property
    def fingerprint(self) -> str:
        return digest([self.name, self.seed, self.counts, content_key(self.mask(self.items()[0]))])

    def image(self, item: Item) -> np.ndarray:
        return (self._paint(item)[0].clip(0, 1) * 255).round().astype(np.uint8)

    def mask(self, item: Item) -> np.ndarray:
        return self._paint(item)[1].astype(np.uint8)

    def files(self) -> Iterable[Path]:
        return ()

    def _paint(self, item: Item) -> scenes.Scene:
        painter, labels = _DOMAINS[self._domain]
        domain, kind = list(_DOMAINS).index(self._domain), labels.index(item.label)
        return painter(kind, np.random.default_rng([self.seed, domain, kind, int(item.name.partition("/")[2])]))


SAMPLES: dict[str, Callable[..., SegmentationDataset]] = {name: partial(SyntheticDomain, name) for name in _DOMAINS}
