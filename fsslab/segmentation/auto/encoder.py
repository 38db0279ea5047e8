"""The patch features of tiles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fsslab.backbones.patches import PatchBackbone
from fsslab.segmentation.auto.batching import upload_images
from fsslab.segmentation.auto.tiles import Tiling
from fsslab.storage.feature_cache import FeatureCache

BLEND = {0.5: 0.25, 1.0: 0.75}
"""The weights in a patch's features of the middle block, which encodes texture and position, and of the last block."""


@dataclass
class TileEncoder:
    """A tile is (size, size, 3) bytes, where ``size`` is the backbone's."""

    backbone: PatchBackbone
    cache: FeatureCache

    def create_tiling(self, vertical_zoom: float, horizontal_zoom: float) -> Tiling:
        return Tiling((vertical_zoom, horizontal_zoom), self.backbone.cells, self.backbone.patch)

    def encode(self, tile: np.ndarray) -> Tensor:
        """Return (patches, channels), from the cache if possible."""
        return self.cache.get(tile, lambda pixels: [self.backbone.patches(pixels, BLEND)])[0]

    def encode_batch(self, tiles: Sequence[np.ndarray], uploaded: Tensor | None = None) -> Tensor:
        """Return (tiles, patches, channels). Several tiles bypass the cache, since hashing them costs more time.

        Args:
            tiles: The tiles on the host.
            uploaded: The same tiles stacked on the device, if the caller has them.
        """
        if len(tiles) == 1:
            return self.encode(tiles[0])[None]
        pixels = upload_images(tiles, self.backbone.runtime.device) if uploaded is None else uploaded
        return self.backbone.extract_patch_features(pixels, BLEND)
