"""ABCDFSS (Herzog, 2024): a small head on each frozen tap, fitted by contrast to each query and its support.

It needs no source training. The paper's optional dense CRF is left out.
"""

__lazy_modules__ = ["torchvision.transforms.functional"]

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.functional import InterpolationMode, affine

from fsslab.backbones.pyramid import stock_pyramid
from fsslab.data.images import Picture, Size, as_size, resize_image
from fsslab.errors import require_count, require_positive
from fsslab.optim.descent import descend
from fsslab.products import inner_products, quick_products
from fsslab.runtime import Runtime, seeded
from fsslab.segmentation.auto.probe import otsu
from fsslab.segmentation.checkpoint import PAPER_SIZE
from fsslab.segmentation.hsnet import SIZE_LIMITS
from fsslab.segmentation.method import Predictor, Segmenter
from fsslab.segmentation.norms import unit

WIDTH, TEMPERATURE = 64, 0.5
_VIEWS, _MOST_SHEAR = 2, 20


class Views(NamedTuple):
    """One stage of some images, as (taps, images or views, cells, channels).

    ``moved`` shears each image's features, and ``seen`` holds the features of the sheared image.
    """

    plain: Tensor
    moved: Tensor
    seen: Tensor


class Heads(nn.Module):
    """For each tap of a stage: 1×1 convolution, BatchNorm on the batch at hand, ReLU, 1×1 convolution."""

    def __init__(self, taps: int, channels: int) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.stack([nn.Linear(channels, WIDTH).weight.detach() for _ in range(taps)]))
        self.norm = nn.BatchNorm1d(taps * WIDTH, track_running_stats=False)
        self.second = nn.Conv1d(taps * WIDTH, taps * WIDTH, 1, groups=taps)

    def forward(self, features: Tensor) -> Tensor:
        hidden = inner_products(features.flatten(1, 2), self.first).float().mT.flatten(0, 1)
        hidden = self.norm(hidden[None]).relu().view(len(features), WIDTH, -1)
        weight, bias = (part.view(len(features), -1, WIDTH) for part in self.second.parameters())
        return torch.baddbmm(bias, hidden.mT, weight.mT).view(*features.shape[:3], WIDTH)


class ABCDFSS(Segmenter):
    """The heads start anew, from ``seed``, for every query."""

    def __init__(
        self,
        *,
        backbone: str = "resnet50.tv2_in1k",
        image_size: int | Size = PAPER_SIZE,
        steps: int = 25,
        lr: float = 0.01,
        seed: int = 0,
        device: str | None = None,
        precision: str = "auto",
    ) -> None:
        require_count("steps", steps, least=0)
        require_positive("lr", lr)
        self.backbone = stock_pyramid(backbone, Runtime.choose(device, precision))
        self.size, self.steps, self.lr, self.seed = as_size(image_size, *SIZE_LIMITS), steps, lr, seed
        self.shears = np.random.default_rng(seed).integers(-_MOST_SHEAR, _MOST_SHEAR + 1, (_VIEWS, 2)).tolist()
        settings = {"image_size": self.size, "steps": steps, "lr": lr, "seed": seed}
        named = {"name": "abcdfss", "backbone": backbone, "weights": self.backbone.fingerprint}
        self.record = named | settings | self.backbone.runtime.record

    @torch.no_grad()
    def views(self, images: list[np.ndarray]) -> list[Views]:
        resized = torch.from_numpy(np.stack([resize_image(image, self.size) for image in images]))
        sheared = self.shear(resized.movedim(3, 1)).movedim(1, 3)
        plain, seen = (
            zip(*(self.backbone.pyramid(image.numpy()) for image in batch), strict=True) for batch in (resized, sheared)
        )
        stages = []
        for own, other in zip(plain, seen, strict=True):
            maps = torch.stack(own, 1)
            moved = torch.stack([self.shear(tap.float().movedim(3, 1)).movedim(1, 3) for tap in maps]).to(maps)
            stages.append(Views(*(part.flatten(2, 3) for part in (maps, moved, torch.stack(other, 1)))))
        return stages

    def shear(self, maps: Tensor) -> Tensor:
        """(images, channels, h, w) under each of the shears in turn."""
        return torch.cat([affine(maps, 0, [0, 0], 1, shear, InterpolationMode.BILINEAR) for shear in self.shears])

    def _fit(self, images: list[np.ndarray], masks: list[np.ndarray]) -> "ContrastPredictor":
        grids = [(-(-self.size[0] // stride), -(-self.size[1] // stride)) for stride in (8, 16, 32)]
        full = [torch.tensor(mask, device=self.backbone.runtime.device).float()[None] for mask in masks]
        shares = [torch.stack([F.adaptive_avg_pool2d(mask, grid) for mask in full]) for grid in grids]
        return ContrastPredictor(self, self.views(images), shares)


@dataclass
class ContrastPredictor(Predictor):
    """``masks`` has each stage's (shots, 1, h, w) foreground shares."""

    method: ABCDFSS
    supports: list[Views]
    masks: list[Tensor]

    @torch.inference_mode(False)
    @quick_products()
    def predict(self, image: Picture) -> np.ndarray:
        pixels = self.read_query(image)
        maps = [
            self._stage(*parts) for parts in zip(self.method.views([pixels]), self.supports, self.masks, strict=True)
        ]
        fused = torch.cat([F.interpolate(own, maps[0].shape[2:], mode="bilinear") for own in maps]).mean(0)
        scores = F.interpolate(fused[None], self.method.size, mode="bilinear")
        return (F.interpolate(scores, pixels.shape[:2], mode="bilinear")[0, 0] > threshold(scores)).cpu().numpy()

    def _stage(self, query: Views, support: Views, mask: Tensor) -> Tensor:
        """(taps, 1, h, w): each query cell's attention to the support's foreground."""
        with seeded(self.method.seed):
            heads = Heads(len(query.plain), query.plain.shape[3]).to(mask.device)
        sheared = self.method.shear(mask).flatten()

        def loss() -> Iterator[Tensor]:
            own, other = ([unit(heads(part), 1e-12) for part in side[1:]] for side in (query, support))
            contrast = sum(consistency(moved, seen, query.plain.dtype) for moved, seen in (own, other))
            yield contrast + separation(other[0], other[1], sheared)

        descend(torch.optim.SGD(heads.parameters(), self.method.lr), loss, self.method.steps)
        with torch.no_grad():
            cells, keys = heads(query.plain), heads(support.plain).flatten(1, 2)[:, None]
            votes = F.scaled_dot_product_attention(cells, keys, mask.reshape(-1, 1).expand_as(keys).contiguous())
        return votes[..., 0].unflatten(2, mask.shape[2:])


def threshold(scores: Tensor) -> Tensor:
    """Otsu's, without the darkest 5% of the range, and at least the mean."""
    bright = scores[scores >= torch.lerp(scores.min(), scores.max(), 0.05)]
    return torch.maximum(scores.mean(), otsu(F.pad(bright[None], (1, 0), "replicate"))[0, 0])


def consistency(moved: Tensor, seen: Tensor, precision: torch.dtype = torch.float32) -> Tensor:
    """A loss with the gradient, though not the value, of InfoNCE over positions plus the gaps of means and variances.

    With the softmax weights P held fixed, Σᵢⱼ Pᵢⱼ oᵢ·tⱼ has the gradient of Σᵢ log Σⱼ exp(oᵢ·tⱼ). So no cells × cells
    logits are kept for a backward pass. Taps add up.
    """
    pulls = _pulls(*(part.flatten(0, 1).to(precision) for part in (moved, seen)))
    to_moved, to_seen = (part.view_as(moved) for part in pulls)
    contrast = (moved * (to_moved - seen) + seen * to_seen).sum(3).mean((1, 2)) / TEMPERATURE
    gaps = ((a - b).abs().mean((1, 2)) for a, b in zip(_moments(moved), _moments(seen), strict=True))
    return (contrast + sum(gaps)).sum()


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and unbiased variance over cells. The CPU's ``var_mean`` is not vectorised."""
    mean, cells = x.mean(2), x.shape[2]
    return mean, (x.square().mean(2) - mean**2) * (cells / max(cells - 1, 1))


@torch.no_grad()
def _pulls(moved: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """P·seen and Pᵀ·moved, from a block of P at a time. The blocks share one buffer, which stays in a CPU's cache."""
    (count, cells, _), to_moved = moved.shape, torch.empty_like(moved)
    views, rows = (2, 512) if moved.is_cpu else (count, 1024)
    to_seen, buffer = torch.zeros_like(seen, dtype=torch.float32), moved.new_empty(views * rows * cells)
    for i, j in product(range(0, count, views), range(0, cells, rows)):
        block, keys = moved[i : i + views, j : j + rows], seen[i : i + views]
        weights = buffer[: block[..., 0].numel() * cells].view(*block.shape[:2], cells)
        torch.softmax(torch.bmm(block / TEMPERATURE, keys.mT, out=weights), 2, out=weights)
        to_moved[i : i + views, j : j + rows] = weights @ keys
        to_seen[i : i + views] += weights.mT @ block
    return to_moved, to_seen


def separation(moved: Tensor, seen: Tensor, mask: Tensor) -> Tensor:
    """Cross-entropy for one view's foreground prototype being nearer the other's foreground than its background."""
    anchor = F.normalize(mask @ moved.flatten(1, 2))
    sides = F.normalize(torch.stack([mask, 1 - mask]) @ seen.flatten(1, 2), dim=2)
    return -(sides @ anchor[..., None]).log_softmax(1)[:, 0].sum()
