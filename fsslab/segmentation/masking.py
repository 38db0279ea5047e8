"""Support masks on the feature grids (equation 1), and the index of the positions that each mask covers.

Masking zeroes every other position, bias-free adapters keep it zero, and so its correlations are zero. The sparse
layout therefore never computes them. Its indices are computed on the CPU, once for each mask.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.data.images import Size
from fsslab.runtime import upload

EPSILON = 1e-5


class SparseSupportIndex(NamedTuple):
    """One mask on one level's grid. ``positions`` and ``patches`` each end with one entry that stands for zero.

    Attributes:
        positions: Shape (S,). The flat positions with a mask weight m > 0.
        epsilon: Shape (S, 1). It is ε/m, since mf/(‖mf‖ + ε) = f/(‖f‖ + ε/m), and infinite for the zero entry.
        patches: Shape (P, taps, k²). The rows of the (taps·S, queries) correlation under each kernel window that
            overlaps the mask.
        patch_indices: Shape (h, w). For every output of the strided convolution, its entry of ``patches``.
    """

    positions: Tensor
    epsilon: Tensor
    patches: Tensor
    patch_indices: Tensor

    @classmethod
    def from_weights(
        cls, weights: Tensor, tap_count: int, kernel: int, stride: int, device: torch.device
    ) -> "SparseSupportIndex":
        """Index (h, w) mask weights on the CPU for a first convolution with this ``kernel`` and ``stride``."""
        positions = weights.flatten().nonzero()[:, 0]
        zero_row = len(positions)
        rows = torch.full((weights.numel(),), zero_row)
        rows[positions] = torch.arange(zero_row)
        padded = F.pad(rows.view_as(weights), [kernel // 2] * 4, value=zero_row)
        windows = padded.unfold(0, kernel, stride).unfold(1, kernel, stride).flatten(2)
        overlaps_mask = (windows != zero_row).any(dim=2)
        patches = F.pad(windows[overlaps_mask], (0, 0, 0, 1), value=zero_row)
        patch_indices = torch.full(overlaps_mask.shape, len(patches) - 1)
        patch_indices[overlaps_mask] = torch.arange(len(patches) - 1)
        epsilon = EPSILON / F.pad(weights.flatten()[positions], (0, 1))[:, None]
        patches = patches[:, None] + (zero_row + 1) * torch.arange(tap_count)[:, None]
        return cls(*(upload(tensor, device) for tensor in (F.pad(positions, (0, 1)), epsilon, patches, patch_indices)))

    @classmethod
    def from_whole_grid(
        cls, weights: Tensor, tap_count: int, kernel: int, stride: int, device: torch.device
    ) -> "SparseSupportIndex":
        """Index every position, so that all masks have the same shapes. ``epsilon`` zeroes those with m = 0."""
        epsilon = EPSILON / F.pad(weights.flatten(), (0, 1))[:, None]
        return _index_grid(weights.shape, tap_count, kernel, stride, device)._replace(epsilon=upload(epsilon, device))


@lru_cache(maxsize=12)
@torch.inference_mode(False)
def _index_grid(grid: Size, tap_count: int, kernel: int, stride: int, device: torch.device) -> SparseSupportIndex:
    return SparseSupportIndex.from_weights(torch.ones(grid), tap_count, kernel, stride, device)


class LevelMask(NamedTuple):
    """A batch of support masks on one level's grid.

    Attributes:
        weights: Shape (batch, h, w), from 0 to 1.
        indices: One index for each mask in the sparse layout, and none in the folded layout.
    """

    weights: Tensor
    indices: list[SparseSupportIndex]


def compute_mask_weights(masks: Tensor, grids: Sequence[Size]) -> list[Tensor]:
    """Resize masks to each grid, bilinearly with aligned corners.

    A speck or a hairline can lie between all of those sample points, and the public HSNet then ignores the support.
    Such a mask is averaged over each position's area instead.

    Args:
        masks: Shape (batch, height, width).
        grids: The (h, w) of each level.

    Returns:
        One float32 tensor of shape (batch, h, w) for each level.
    """
    masks = masks[:, None].float()
    sampled = [F.interpolate(masks, grid, mode="bilinear", align_corners=True)[:, 0] for grid in grids]
    is_sampled = torch.cat([weights.flatten(1) for weights in sampled], 1).any(1)[:, None, None]
    return [
        weights.where(is_sampled, F.adaptive_avg_pool2d(masks, grid)[:, 0])
        for weights, grid in zip(sampled, grids, strict=True)
    ]
