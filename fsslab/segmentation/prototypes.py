"""Baselines that compare frozen features with the support's, and learn nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.backbones.patches import DINOV2, PatchBackbone, stock_patches
from fsslab.backbones.pyramid import PyramidBackbone, stock_pyramid
from fsslab.backbones.transformers import is_transformer_name
from fsslab.data.images import Picture, Size, as_size, resize_image
from fsslab.products import inner_products
from fsslab.runtime import Runtime
from fsslab.segmentation.auto.probe import solve_ridge
from fsslab.segmentation.checkpoint import PAPER_BACKBONE, PAPER_SIZE
from fsslab.segmentation.method import Predictor, Segmenter
from fsslab.storage.feature_cache import FeatureCache


class FrozenFeatures(Segmenter):
    """A ViT's last patches, or the end of a ResNet's third stage, which matches across images better than its last."""

    def __init__(self, name: str, backbone: str, image_size: int | None, device: str | None, precision: str) -> None:
        runtime = Runtime.choose(device, precision)
        self._extract: Callable[[np.ndarray], Tensor]
        if not is_transformer_name(backbone):
            pyramid, size = stock_pyramid(backbone, runtime), as_size(image_size or PAPER_SIZE, 32, 1024)
            self._extract = partial(_third_stage, pyramid, size)
            record = runtime.record | {"backbone": backbone, "weights": pyramid.fingerprint, "image_size": size}
        else:
            patches = stock_patches(backbone, image_size or 448, runtime)
            self._extract, record = partial(_last_patches, patches), patches.record
        self.record, self.cache = {"name": name} | record, FeatureCache(record, runtime.device)

    def features(self, image: np.ndarray) -> Tensor:
        """(h, w, channels) in float32."""
        return self.cache.get(image, lambda pixels: [self._extract(pixels)])[0]


class PANet(FrozenFeatures):
    """PANet's rule (Wang et al., 2019): the cosine to one masked mean a side. The backbone is not fine-tuned."""

    def __init__(
        self,
        *,
        backbone: str = PAPER_BACKBONE,
        image_size: int | None = None,
        device: str | None = None,
        precision: str = "auto",
    ) -> None:
        super().__init__("panet", backbone, image_size, device, precision)

    def _fit(self, images: list[np.ndarray], masks: list[np.ndarray]) -> "LinearPredictor":
        means = []
        for image, mask in zip(images, masks, strict=True):
            features = self.features(image)
            inside = _coverage(mask, features)
            means.append(F.normalize(torch.stack([1 - inside, inside]), p=1, eps=1e-5) @ features.flatten(0, 1))
        background, foreground = F.normalize(torch.stack(means).mean(0))
        return LinearPredictor(self, foreground - background, 0.0)


class Ridge(FrozenFeatures):
    """Class-balanced ridge regression from unit features to how much of each cell the mask covers."""

    def __init__(
        self,
        *,
        backbone: str = DINOV2,
        image_size: int | None = None,
        device: str | None = None,
        precision: str = "auto",
    ) -> None:
        super().__init__("ridge", backbone, image_size, device, precision)

    def _fit(self, images: list[np.ndarray], masks: list[np.ndarray]) -> "LinearPredictor":
        maps = [self.features(image) for image in images]
        x = F.normalize(torch.cat([features.flatten(0, 1) for features in maps]))
        inside = torch.cat([_coverage(mask, features) for mask, features in zip(masks, maps, strict=True)])
        sides = F.normalize(torch.stack([1 - inside, inside]), p=1) / 2
        weights, pulls = sides.sum(0), sides[1] - sides[0]  # every pixel counts, so a thin mask is not lost
        centre = weights @ x
        scaled = ((x - centre) * weights.sqrt()[:, None]).mT.contiguous()
        (direction,) = solve_ridge(inner_products(scaled, scaled), (x - centre).mT @ pulls[:, None], 0.01)
        return LinearPredictor(self, direction, float(pulls.sum() - direction @ centre))


@dataclass
class LinearPredictor(Predictor):
    method: FrozenFeatures
    direction: Tensor
    bias: float

    def predict(self, image: Picture) -> np.ndarray:
        pixels = self.read_query(image)
        scores = F.normalize(self.method.features(pixels), dim=2) @ self.direction + self.bias
        return (F.interpolate(scores[None, None], pixels.shape[:2], mode="bilinear")[0, 0] > 0).cpu().numpy()


def _coverage(mask: np.ndarray, features: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(torch.tensor(mask).to(features)[None], (len(features), features.shape[1])).flatten()


def _third_stage(pyramid: PyramidBackbone, size: Size, image: np.ndarray) -> Tensor:
    return pyramid.pyramid(resize_image(image, size), levels=2)[1][-1].to(torch.float32, copy=True)


def _last_patches(patches: PatchBackbone, image: np.ndarray) -> Tensor:
    return patches.patches(image, {1.0: 1.0}).unflatten(0, (patches.cells, patches.cells))
