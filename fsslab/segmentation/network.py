"""HSNet with optional adapters: the DFN paper's equations 1-4."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsslab.backbones.pyramid import PyramidBackbone
from fsslab.graphs import Replay, uses_graphs
from fsslab.products import quick_products
from fsslab.runtime import upload, upload_stack
from fsslab.segmentation import layouts
from fsslab.segmentation.adapters import Adapter, AdapterSpec
from fsslab.segmentation.head import CODE_WIDTH, Head, Pairs
from fsslab.segmentation.layouts import get_layout
from fsslab.segmentation.masking import LevelMask, SparseSupportIndex, compute_mask_weights
from fsslab.storage.feature_cache import FeatureCache

Arrays = Sequence[np.ndarray] | Tensor
"""Arrays of one shape or, for the folded layout, their stack on the device."""


class Shots(NamedTuple):
    """A batch of labelled images.

    Attributes:
        features: The frozen features of each level, of shape (batch, taps, h, w, channels).
        targets: The boolean masks, of shape (batch, height, width).
        masks: The masks on each level's grid.
    """

    features: list[Tensor]
    targets: Tensor
    masks: list[LevelMask]


class Network(nn.Module):
    """The trainable head and adapters around a frozen backbone."""

    title = "HSNet"

    def __init__(self, backbone: PyramidBackbone, spec: AdapterSpec | None, cache_gb: float = 1.0) -> None:
        super().__init__()
        self.backbone = backbone
        self.spec = spec
        self.hpn_learner = Head(backbone.taps)
        self.adapters = self.new_adapters(spec) if spec else nn.ModuleList()
        self.cache = self._new_cache(cache_gb)
        self._replay = Replay()
        self.to(self.device)

    @property
    def position(self) -> str | None:
        return self.spec.position if self.spec else None

    @property
    def device(self) -> torch.device:
        return self.backbone.runtime.device

    def is_folded(self, image_size: Sequence[int]) -> bool:
        """Return whether images of this (height, width) use the folded layout."""
        return layouts.should_fold(self.device, image_size)

    def is_replayed(self, image_size: Sequence[int]) -> bool:
        """Return whether one CUDA graph serves all masks at this (height, width), by correlating every position."""
        return uses_graphs(self.device) and layouts.can_correlate_densely(image_size)

    def new_adapters(self, spec: AdapterSpec) -> nn.ModuleList:
        widths = {
            "shallow": [self.backbone.shallow_width],
            "deep": self.backbone.widths,
            "decoder": [CODE_WIDTH],
        }
        return nn.ModuleList(Adapter(width, spec) for width in widths[spec.position])

    def with_adapters(self, spec: AdapterSpec | None, adapters: nn.ModuleList) -> "Network":
        """Return a network that shares this one's backbone, head and cache."""
        other = copy.copy(self)
        other._modules = self._modules | {"adapters": adapters.to(self.device)}
        other.spec = spec
        if (other.position == "shallow") != (self.position == "shallow"):
            other.cache = other._new_cache(self.cache.memory.gigabytes)
        return other

    def features(self, pixels: np.ndarray) -> list[Tensor]:
        """Return the cached features of one (H, W, 3) image before any adapter: (taps, h, w, channels) per level."""
        return self.cache.get(pixels, self._run_backbone)

    def extract_features(self, images: Arrays) -> list[Tensor]:
        """Return the features of (H, W, 3) images before any adapter: (batch, taps, h, w, channels) per level.

        The folded layout runs the backbone once on all images, which is faster than a cache lookup for each.
        """
        if torch.is_tensor(images) or self.is_folded(images[0].shape):
            return self._run_backbone(upload_stack(images, self.device))
        levels = zip(*map(self.features, images), strict=True)
        return [torch.stack(level) if len(images) > 1 else level[0][None] for level in levels]

    def create_shots(self, images: Arrays, masks: Arrays) -> Shots:
        """Return a batch from (H, W, 3) images and their (H, W) boolean masks."""
        features = self.extract_features(images)
        targets = upload_stack(masks, self.device)
        height, width = targets.shape[1:]
        grids = [(-(-height // stride), -(-width // stride)) for stride in (8, 16, 32)]
        if self.is_folded((height, width)):
            return Shots(
                features, targets, [LevelMask(weights, []) for weights in compute_mask_weights(targets, grids)]
            )
        create_index = SparseSupportIndex.from_weights
        if self.is_replayed((height, width)):
            create_index = SparseSupportIndex.from_whole_grid
        level_masks = []
        host_weights = compute_mask_weights(upload_stack(masks, torch.device("cpu")), grids)
        for weights, tap_count, block in zip(host_weights, self.backbone.taps, self.hpn_learner.levels, strict=True):
            conv = block.layers[0][0]
            geometry = tap_count, conv.kernel, conv.stride
            indices = [create_index(sample, *geometry, self.device) for sample in weights]
            level_masks.append(LevelMask(upload(weights, self.device), indices))
        return Shots(features, targets, level_masks)

    def apply_adapters(self, features: list[Tensor], masks: list[LevelMask] | None = None) -> list[Tensor]:
        """Return the adapted pyramid (equation 3) or, with ``masks``, only its support positions (equation 2).

        Without ``masks``, the features may also be those of one image, with no batch axis.
        """
        if self.position == "shallow":
            features = self.backbone.upper(self.adapters[0](features[0]))
        if masks:
            features = list(map(get_layout(masks).select_support, features, masks))
        if self.position == "deep":
            return [adapter(level) for adapter, level in zip(self.adapters, features, strict=True)]
        return features

    def prepare_queries(self, features: list[Tensor], masks: list[LevelMask]) -> list[Tensor]:
        """Return ``Pairs.query`` from frozen features, in the layout of the supports' ``masks``."""
        return list(map(get_layout(masks).normalise_query, self.apply_adapters(features)))

    def prepare_supports(self, shots: Shots) -> list[Tensor]:
        """Return ``Pairs.support`` for a batch of shots."""
        adapted = self.apply_adapters(shots.features, shots.masks)
        return list(map(get_layout(shots.masks).normalise_support, adapted, shots.masks))

    def create_pairs(self, query_features: list[Tensor], supports: Shots) -> Pairs:
        """Pair each query, given by its frozen features, with the support of the same index."""
        queries = self.prepare_queries(query_features, supports.masks)
        return Pairs(queries, self.prepare_supports(supports), supports.masks)

    def create_self_pairs(self, shots: Shots) -> Pairs:
        """Pair each support with itself as the query. Its features are adapted once for both roles."""
        layout = get_layout(shots.masks)
        adapted = self.apply_adapters(shots.features)
        supports = map(layout.normalise_support, map(layout.select_support, adapted, shots.masks), shots.masks)
        return Pairs(list(map(layout.normalise_query, adapted)), list(supports), shots.masks)

    @quick_products()
    def forward(self, pairs: Pairs, size: Sequence[int]) -> Tensor:
        """Return float32 logits of shape (batch, 2, *size): background, then foreground."""
        image_size = [8 * count for count in pairs.masks[0].weights.shape[1:]]
        # Each fit has its own adapters, so a graph that read them could not be reused.
        if self.position == "decoder" or not self.is_replayed(image_size):
            logits = self._run_head(pairs)
        else:
            logits = self._replay(self._run_head, pairs, module=self.hpn_learner)
        return F.interpolate(logits, size, mode="bilinear", align_corners=True)

    def compute_losses(self, pairs: Pairs, targets: Tensor, *, balanced: bool = False) -> Tensor:
        """Return each pair's cross-entropy, of shape (batch,), for (batch, H, W) boolean query masks."""
        background, foreground = self(pairs, targets.shape[1:]).unbind(1)
        return cross_entropy(foreground - background, targets.float(), balanced=balanced)

    def _run_head(self, pairs: Pairs) -> Tensor:
        code = self.hpn_learner.encode(pairs)
        if self.position == "decoder":
            code = self.adapters[0](code)
        return self.hpn_learner.decode(code)

    def _run_backbone(self, pixels: np.ndarray | Tensor) -> list[Tensor]:
        if self.position == "shallow":
            return [self.backbone.lower(pixels)]
        return self.backbone.pyramid(pixels)

    def _new_cache(self, gigabytes: float) -> FeatureCache:
        identity = *self.backbone.identity, self.position == "shallow"
        return FeatureCache(identity, self.device, gigabytes)


def cross_entropy(margins: Tensor, truth: Tensor, *, balanced: bool) -> Tensor:
    """Each image's mean two-class cross-entropy over (images, H, W), as the binary one of the logits' difference.

    ``balanced`` gives each image's foreground and background half the weight; a side counts as at least 2%.
    """
    share = truth.mean((1, 2), keepdim=True).clamp(0.02, 0.98)
    weights = torch.lerp(0.5 / (1 - share), 0.5 / share, truth) if balanced else None
    return F.binary_cross_entropy_with_logits(margins, truth, weights, reduction="none").mean((1, 2))
