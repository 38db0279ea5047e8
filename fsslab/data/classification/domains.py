"""The facts of Meta-Dataset's 13 domains."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image


def enlarge(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((84, 84), Image.Resampling.LANCZOS))


class Domain(NamedTuple):
    """One domain as the benchmark has it.

    Attributes:
        classes: How many there are in the train, validation and test splits.
        numbered: Whether a class is identified by the number that starts its name.
    """

    classes: tuple[int, int, int]
    images: int
    numbered: bool = False
    treatment: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def test_only(self) -> bool:
        return not any(self.classes[:2])


DOMAINS = {
    "ilsvrc_2012": Domain((712, 158, 130), 1_280_764),
    "omniglot": Domain((883, 81, 659), 32_460, treatment=np.invert),
    "aircraft": Domain((70, 15, 15), 10_000),
    "cu_birds": Domain((140, 30, 30), 11_788, numbered=True),
    "dtd": Domain((33, 7, 7), 5_640),
    "quickdraw": Domain((241, 52, 52), 50_426_266),
    "fungi": Domain((994, 200, 200), 89_760, numbered=True),
    "vgg_flower": Domain((71, 15, 16), 8_189, numbered=True),
    "traffic_sign": Domain((0, 0, 43), 39_209, numbered=True),
    "mscoco": Domain((0, 40, 40), 860_001),
    "mnist": Domain((0, 0, 10), 10_000, treatment=enlarge),
    "cifar10": Domain((0, 0, 10), 10_000, treatment=enlarge),
    "cifar100": Domain((0, 0, 100), 10_000, treatment=enlarge),
}
