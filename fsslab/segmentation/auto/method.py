"""Fitting the probe and the refiner to a support set."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.backbones.patches import DINOV2, stock_patches
from fsslab.data.images import Picture, Size, resize_image
from fsslab.data.mask_encoding import Foreground
from fsslab.data.masks import LabelMaps, read_label_maps
from fsslab.runtime import Runtime
from fsslab.segmentation.auto.batching import upload_images
from fsslab.segmentation.auto.cues import resize
from fsslab.segmentation.auto.encoder import TileEncoder
from fsslab.segmentation.auto.predictor import AutoPredictor
from fsslab.segmentation.auto.probe import Probe
from fsslab.segmentation.auto.refiner import Refiner
from fsslab.segmentation.auto.tiles import detail_zoom
from fsslab.segmentation.method import Segmenter
from fsslab.storage import Record
from fsslab.storage.feature_cache import FeatureCache

_TILES_A_SUPPORT, _LANDMARKS = 4, 256


class View(NamedTuple):
    """One tile of a support: its bytes, its labels from 0, and the share of each patch that each class covers."""

    image: np.ndarray
    labels: np.ndarray
    coverage: Tensor


class Auto(Segmenter):
    """One configuration for every domain. A mask may hold several classes.

    Args:
        backbone: A timm vision transformer.
        image_size: The side of a tile. An image is one tile, unless it is much larger than what the supports show.
    """

    def __init__(
        self, *, backbone: str = DINOV2, image_size: int = 448, device: str | None = None, precision: str = "auto"
    ) -> None:
        self.backbone = stock_patches(backbone, image_size, Runtime.choose(device, precision))
        self.record = {"name": "auto"} | self.backbone.record
        self.cache = FeatureCache(self.record, self.backbone.runtime.device)
        self.encoder = TileEncoder(self.backbone, self.cache)

    def restore(self, tensors: dict[str, Tensor], state: Record) -> AutoPredictor:
        own = {name: tensor.to(self.backbone.runtime.device) for name, tensor in tensors.items()}
        probe = Probe(*(own[field.name] for field in fields(Probe)))
        refiner = Refiner(*(own[field.name] for field in fields(Refiner)))
        values = np.array(state["values"], state["dtype"])
        return AutoPredictor(
            self.encoder, probe, refiner, values, state["zoom"], tuple(state["field"]), own["landmarks"]
        )

    def _read_masks(self, masks: list[Picture], foreground: Foreground) -> LabelMaps:
        return read_label_maps(masks, foreground)

    @torch.no_grad()
    def _fit(self, images: list[np.ndarray], masks: Any) -> AutoPredictor:
        classes, zoom = len(masks.values) - 1, detail_zoom(masks, self.backbone.size)
        groups = [self._views(image, mask, classes, zoom) for image, mask in zip(images, masks, strict=True)]
        groups += _mirrored(groups)
        features = [torch.cat([self.encoder.encode(view.image) for view in group]) for group in groups]
        coverage = [torch.cat([view.coverage.flatten(1) for view in group], 1) for group in groups]
        probe, held_out = Probe.fit(features, coverage, len(images))

        views = [view for group in groups for view in group]
        grids = [probe.rescale(scores[:, None]).view(classes, -1, *views[0].coverage.shape[1:]) for scores in held_out]
        examples = (
            (upload_images([view.image], scores.device), scores[:, None], view.labels)
            for view, scores in zip(views, torch.cat(grids, 1).unbind(1), strict=True)
        )
        reliance = (0.1 + 0.06 * min(len(images), 5) + 2 * _inexpressible(views)).clamp(max=1)
        refiner = Refiner.fit(examples, len(views), reliance)

        patches = torch.cat(features)
        landmarks = patches[torch.from_numpy(np.random.default_rng(0).permutation(len(patches))[:_LANDMARKS])]
        field = np.median([mask.shape for mask in masks], axis=0) / zoom
        return AutoPredictor(self.encoder, probe, refiner, masks.values, zoom, tuple(field.tolist()), landmarks)

    def _views(self, image: np.ndarray, mask: np.ndarray, classes: int, zoom: float) -> list[View]:
        """The tiles that show most of the classes."""
        tiling, device = self.encoder.create_tiling(zoom, zoom), self.backbone.runtime.device
        labels = _resize_labels(mask, classes, tiling.size, device)
        canvas, windows = resize_image(image, tiling.size), list(tiling.windows(pixels=True))
        areas = np.array([np.bincount(labels[w].ravel(), minlength=classes + 1)[1:] for w in windows])
        order = [*areas.argmax(0), *np.argsort(-areas.sum(1), kind="stable")[:_TILES_A_SUPPORT]]
        views = []
        for window in (windows[i] for i in dict.fromkeys(order)):
            coverage = F.avg_pool2d(_one_hot(labels[window], classes, device).float(), tiling.patch)
            views.append(View(canvas[window], labels[window], coverage))
        return views


def _mirrored(groups: list[list[View]]) -> list[list[View]]:
    """Mirror images of the supports that alone show a class, so that leaving one out still leaves an example."""
    shown = torch.stack([torch.stack([view.coverage.flatten(1).any(1) for view in group]).any(0) for group in groups])
    alone = (shown & (shown.sum(0) == 1)).any(1).tolist()
    return [
        [View(view.image[:, ::-1], view.labels[:, ::-1], view.coverage.flip(2)) for view in group]
        for group, needed in zip(groups, alone, strict=True)
        if needed
    ]


def _inexpressible(views: Sequence[View]) -> Tensor:
    """For each class, 1 − the IoU of its masks with their own versions at the patches' resolution."""
    areas = []
    for view in views:
        truth = _one_hot(view.labels, len(view.coverage), view.coverage.device)
        coarse = resize(view.coverage, truth) > 0.5
        areas.append(torch.stack([(truth & coarse).sum((1, 2)), (truth | coarse).sum((1, 2))]))
    both, either = torch.stack(areas).sum(0)
    return 1 - both / either.clamp(min=1)


def _one_hot(labels: np.ndarray, classes: int, device: torch.device) -> Tensor:
    return torch.from_numpy(labels == np.arange(1, classes + 1)[:, None, None]).to(device)


def _resize_labels(mask: np.ndarray, class_count: int, size: Size, device: torch.device) -> np.ndarray:
    """Return the label that covers most of each resized pixel. A tiny object keeps at least one pixel."""
    labels = torch.zeros(size, dtype=torch.uint8, device=device)
    max_coverage = torch.full(size, 0.4999, device=device)
    for label in range(1, class_count + 1):
        coverage = _shrink(mask == label, size, device)
        coverage = coverage / coverage.max().clamp(1e-6, 0.5) / 2
        labels.masked_fill_(coverage > max_coverage, label)
        max_coverage = torch.maximum(max_coverage, coverage)
    return labels.cpu().numpy()


def _shrink(mask: np.ndarray, size: Size, device: torch.device) -> Tensor:
    planes = torch.from_numpy(mask).to(device, torch.float32)[None, None]
    return F.interpolate(planes, size, mode="bilinear", antialias=True)[0, 0]
