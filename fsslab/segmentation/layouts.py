"""The two memory layouts in which the 4D encoder can be computed, and the choice between them."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from fsslab.runtime import uses_batched_paths
from fsslab.segmentation import folded_volumes, sparse_volumes
from fsslab.segmentation.conv4d import CenterPivotConv
from fsslab.segmentation.masking import LevelMask

_MAX_DENSE_POSITIONS = 64 * 64


class VolumeLayout(Protocol):
    """The operations that depend on the layout. ``sparse_volumes`` and ``folded_volumes`` document them."""

    def select_support(self, features: Tensor, mask: LevelMask) -> Tensor: ...

    def normalise_query(self, features: Tensor) -> Tensor: ...

    def normalise_support(self, features: Tensor, mask: LevelMask) -> Tensor: ...

    def apply_first_layer(
        self, conv: CenterPivotConv, norm: nn.GroupNorm, query: Tensor, support: Tensor, mask: LevelMask
    ) -> Tensor: ...

    def apply_layer(self, conv: CenterPivotConv, norm: nn.GroupNorm, volume: Tensor) -> Tensor: ...

    def upsample_query(self, volume: Tensor, like: Tensor) -> Tensor: ...

    def pool_support(self, volume: Tensor, channel_count: int) -> Tensor: ...


def can_correlate_densely(image_size: Sequence[int]) -> bool:
    """Return whether this (height, width) is at most 512 × 512 in area, above which each pair takes gigabytes."""
    return -(-image_size[0] // 8) * -(-image_size[1] // 8) <= _MAX_DENSE_POSITIONS


def should_fold(device: torch.device, image_size: Sequence[int]) -> bool:
    """Return whether images of this (height, width) use the folded layout on ``device``."""
    return uses_batched_paths(device) and can_correlate_densely(image_size)


def get_layout(masks: Sequence[LevelMask]) -> VolumeLayout:
    """Return the layout for which ``masks`` were prepared."""
    if masks[0].indices:
        return sparse_volumes
    return folded_volumes
