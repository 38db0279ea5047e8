"""fsslab's own segmenter: a probe of frozen DINOv2 patches, refined at each pixel. It needs no source training."""

from fsslab.segmentation.auto.method import Auto
from fsslab.segmentation.auto.predictor import AutoPredictor

__all__ = ["Auto", "AutoPredictor"]
