"""Built-in domains: five that are drawn from a seed, and scikit-learn's handwritten digits."""

from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image

from fsslab.data.classification import drawing
from fsslab.data.classification.dataset import ClassificationDataset
from fsslab.data.classification.names import Numbers
from fsslab.data.classification.sources import Rows, Source, numbered_rows
from fsslab.data.dataset import SPLITS, Item
from fsslab.errors import require_count

Painter = Callable[[np.random.Generator, np.random.Generator], Image.Image]


class Drawn(Source):
    """Images painted on demand. A label ends in the number of its class."""

    def __init__(self, paint: Painter, seed: int) -> None:
        self.paint, self.seed = paint, seed
        self.identity = [paint.__name__, seed]

    def read(self, item: Item) -> Image.Image:
        stream = [*self.paint.__name__.encode(), self.seed, int(item.label.rpartition("-")[2])]
        return self.paint(*(np.random.default_rng([*stream, part]) for part in (0, 1 + int(item.name))))


def _synthetic(paint: Painter, sizes: tuple[int, ...], images: int, /, seed: int = 0) -> ClassificationDataset:
    require_count("seed", seed, 0)
    labels = iter(f"{paint.__name__.removesuffix('s')}-{number:02d}" for number in range(sum(sizes)))
    splits = {
        split: {next(labels): Numbers(images) for _ in range(size)} for split, size in zip(SPLITS, sizes, strict=True)
    }
    classes = {label: names for own in splits.values() for label, names in own.items()}
    source = Drawn(paint, int(seed))
    return ClassificationDataset(f"synthetic-{paint.__name__}", classes, source, splits=splits, synthetic=True)


def digits(seed: int = 0) -> ClassificationDataset:
    """1,797 real 8 × 8 digits from the UCI repository, all for testing. The seed changes nothing."""
    from sklearn.datasets import load_digits

    stored = load_digits()
    classes = numbered_rows(stored.target)
    source = Rows((stored.images * (255 / 16)).round().astype(np.uint8))
    return ClassificationDataset("digits", classes, source, splits={"test": classes})


SAMPLES: dict[str, Callable[..., ClassificationDataset]] = {
    "synthetic-shapes": partial(_synthetic, drawing.shapes, (40, 12, 12), 60),
    **{
        f"synthetic-{paint.__name__}": partial(_synthetic, paint, (20, 8, 12), 40)
        for paint in (drawing.glyphs, drawing.weaves, drawing.blooms, drawing.signs)
    },
    "digits": digits,
}
"""The first is the source domain; the others are targets."""
