"""Baselines that never look at the query. A method that cannot beat them has learned nothing."""

import numpy as np

from fsslab.data.images import Picture
from fsslab.data.masks import resize_mask
from fsslab.segmentation.method import Predictor, Segmenter


class FixedMasks(Predictor):
    """Predicts what at least half of some masks cover, once they are stretched to the query's size."""

    def __init__(self, masks: list[np.ndarray]) -> None:
        self.masks = masks

    def predict(self, image: Picture) -> np.ndarray:
        height, width, _ = self.read_query(image).shape
        return np.mean([resize_mask(mask, (height, width)) for mask in self.masks], axis=0) >= 0.5


class CopyMask(Segmenter):
    def __init__(self) -> None:
        self.record = {"name": "copy-mask"}

    def _fit(self, images: list[np.ndarray], masks: list[np.ndarray]) -> FixedMasks:
        return FixedMasks(masks)


class AllForeground(Segmenter):
    def __init__(self) -> None:
        self.record = {"name": "all-foreground"}

    def _fit(self, images: list[np.ndarray], masks: list[np.ndarray]) -> FixedMasks:
        return FixedMasks([np.ones((1, 1), bool)])
