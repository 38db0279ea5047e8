"""A method whose every picture first takes on another domain's style."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fsslab.analysis import shift_style
from fsslab.storage import Record


@dataclass
class Restyled:
    """Wraps a method and, once fitted, its predictor. A picture's content chooses its style among ``styles``."""

    inner: Any
    styles: Any
    strength: float

    @property
    def record(self) -> Record:
        return self.inner.record | {"style": [self.styles.name, self.strength]}

    def fit(self, images: list[np.ndarray], masks: list[np.ndarray]) -> "Restyled":
        return replace(self, inner=self.inner.fit([self._restyle(image) for image in images], masks))

    def predict(self, image: np.ndarray) -> np.ndarray:
        return self.inner.predict(self._restyle(image))

    def _restyle(self, image: np.ndarray) -> np.ndarray:
        items = self.styles.items()
        style, _ = self.styles.load(items[zlib.crc32(image.tobytes()) % len(items)], image.shape[:2])
        shifted = shift_style(torch.tensor(image).movedim(2, 0), torch.tensor(style).movedim(2, 0), self.strength)
        return shifted.movedim(0, 2).clamp(0, 255).round().byte().numpy()
