"""The 4D encoder's operations for a GPU: a whole batch as wide 2D convolutions, with shapes independent of the masks.

A volume has the shape (batch, support rows, query rows, query columns, support columns × channels). With the support
columns folded into the channels, each half of a centre-pivot convolution is one channels-last ``conv2d``:

- Over the support, a (k, 1) kernel runs along the rows, and its weight is a Toeplitz matrix over the columns.
- Over the query, a (k, k) kernel runs on the pivots, and its weight is block-diagonal over the columns.

That is more arithmetic than the sparse layout needs, but all of it suits tensor cores.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsslab.runtime import upload
from fsslab.segmentation import fused_ops
from fsslab.segmentation.conv4d import CenterPivotConv
from fsslab.segmentation.fused_ops import align_count
from fsslab.segmentation.masking import LevelMask

_MIN_UNFOLDED_CHANNELS = 64
"""With this many input channels, the query convolution is wide enough without a block-diagonal weight."""


class _Folding(NamedTuple):
    """Where the weights of one centre-pivot convolution go in its two folded, channels-last weights.

    Attributes:
        indices: Shape (pivot columns, weights). Each entry is an index into both folded weights, flattened and
            concatenated. The index past their end discards a value.
        support_shape: The support convolution's (outputs, k, 1, inputs).
        query_shape: The query convolution's (outputs, k, k, inputs).
    """

    indices: Tensor
    support_shape: tuple[int, ...]
    query_shape: tuple[int, ...]


def select_support(features: Tensor, mask: LevelMask) -> Tensor:
    """Return all positions of (batch, taps, h, w, channels) features, as (batch, taps, positions, channels)."""
    return features.flatten(2, 3)


def normalise_query(features: Tensor) -> Tensor:
    """Normalise (batch, taps, h, w, channels) features, to (batch, taps, aligned positions, channels)."""
    features = features.flatten(2, 3)
    weights = features.new_ones(len(features), features.shape[2], dtype=torch.float32)
    return _run_fused(fused_ops.normalise_features, features, weights)


def normalise_support(features: Tensor, mask: LevelMask) -> Tensor:
    """Mask and normalise the result of ``select_support``, to (batch, taps, aligned positions, channels)."""
    return _run_fused(fused_ops.normalise_features, features, mask.weights.flatten(1))


def apply_first_layer(
    conv: CenterPivotConv, norm: nn.GroupNorm, query: Tensor, support: Tensor, mask: LevelMask
) -> Tensor:
    """Correlate normalised features (equation 4), and return the volume after a block's first layer."""
    height, width = mask.weights.shape[1:]
    volume, pivots = _run_fused(fused_ops.fold_correlation, query @ support.mT, height, width, conv.stride)
    return _convolve_and_normalise(conv, norm, volume, pivots, width, is_first=True)


def apply_layer(conv: CenterPivotConv, norm: nn.GroupNorm, volume: Tensor) -> Tensor:
    """Return the volume after a centre-pivot convolution, GroupNorm and ReLU."""
    column_count = volume.shape[4] // conv.conv1.in_channels
    pivots = volume
    if conv.stride > 1:
        pivots = volume.unflatten(4, (column_count, -1))[:, :: conv.stride, :, :, :: conv.stride].flatten(4)
    return _convolve_and_normalise(conv, norm, volume, pivots.contiguous(), column_count, is_first=False)


def upsample_query(volume: Tensor, like: Tensor) -> Tensor:
    """Resize the query axes of ``volume`` bilinearly to those of ``like``."""
    planes = volume.flatten(0, 1).movedim(3, 1)
    planes = F.interpolate(planes, like.shape[2:4], mode="bilinear", align_corners=True)
    return planes.movedim(1, 3).unflatten(0, volume.shape[:2])


def pool_support(volume: Tensor, channel_count: int) -> Tensor:
    """Average a volume over its support axes, to (batch, query rows, query columns, channels)."""
    return volume.unflatten(4, (-1, channel_count)).mean((1, 4))


def _convolve_and_normalise(
    conv: CenterPivotConv, norm: nn.GroupNorm, volume: Tensor, pivots: Tensor, column_count: int, *, is_first: bool
) -> Tensor:
    support_weight, query_weight = _fold_weights(conv, column_count, is_first, volume.dtype)
    padding = conv.kernel // 2
    output_shape = (*pivots.shape[:4], -1)
    over_support = F.conv2d(volume.flatten(2, 3).movedim(3, 1), support_weight, None, (conv.stride, 1), (padding, 0))

    # An unfolded weight sees the pivot columns interleaved with the query columns, and skips them by dilation.
    dilation = pivots.shape[4] // query_weight.shape[1]
    planes = pivots.view(-1, pivots.shape[2], pivots.shape[3] * dilation, query_weight.shape[1]).movedim(3, 1)
    over_query = F.conv2d(planes, query_weight, None, 1, (padding, padding * dilation), (1, dilation))

    halves = [half.movedim(1, 3).reshape(output_shape) for half in (over_support, over_query)]
    return _run_fused(fused_ops.apply_group_norm, *halves, conv.bias, norm.weight, norm.bias, norm.num_groups, norm.eps)


def _fold_weights(
    conv: CenterPivotConv, column_count: int, is_first: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the support and query weights. One scatter builds both, so its gradient is one gather."""
    weights = torch.cat([conv.conv2.weight.flatten(), conv.conv1.weight.flatten()]).to(dtype)
    geometry = conv.conv1.in_channels, conv.conv1.out_channels, conv.kernel, conv.stride, column_count
    indices, support_shape, query_shape = _plan_folding(*geometry, is_first, weights.device)
    sizes = [math.prod(support_shape), math.prod(query_shape), 1]
    support_weight, query_weight, _ = weights.new_zeros(sum(sizes)).index_put_((indices,), weights).split(sizes)
    return support_weight.view(support_shape).movedim(3, 1), query_weight.view(query_shape).movedim(3, 1)


@cache  # unbounded, because CUDA graphs hold the addresses of the indices
@torch.inference_mode(False)
def _plan_folding(
    input_count: int,
    output_count: int,
    kernel: int,
    stride: int,
    column_count: int,
    is_first: bool,
    device: torch.device,
) -> _Folding:
    pivot_count = -(-column_count // stride)
    pivot, output, channel, kernel_row, kernel_column = np.ogrid[
        :pivot_count, :output_count, :input_count, :kernel, :kernel
    ]

    def get_input_index(column: np.ndarray, count: int) -> np.ndarray:
        """A correlation's channels are (taps, columns), and every later volume's are (columns, channels)."""
        return channel * count + column if is_first else column * input_count + channel

    output_index = pivot * output_count + output
    support_shape = pivot_count * output_count, kernel, 1, align_count(column_count * input_count)
    column = pivot * stride + kernel_column - kernel // 2
    support = (output_index * kernel + kernel_row) * support_shape[3] + get_input_index(column, column_count)

    block_count = pivot_count if is_first or input_count < _MIN_UNFOLDED_CHANNELS else 1
    query_shape = block_count * output_count, kernel, kernel, align_count(block_count * input_count)
    query = ((output_index * kernel + kernel_row) * kernel + kernel_column) * query_shape[3]
    query = math.prod(support_shape) + query + get_input_index(pivot, block_count)

    discarded = math.prod(support_shape) + math.prod(query_shape)
    support = np.where((column >= 0) & (column < column_count), support, discarded)
    query = np.where(pivot < block_count, query, discarded)
    indices = np.hstack([support.reshape(pivot_count, -1), query.reshape(pivot_count, -1)])
    return _Folding(upload(indices, device), support_shape, query_shape)


def _run_fused(function: Callable[..., Any], tensor: Tensor, *arguments: Any) -> Any:
    """Call a function of ``fused_ops``, as a Triton kernel if the device of ``tensor`` runs those."""
    if kernel := _load_kernels(tensor.device).get(function):
        with torch.cuda.device_of(tensor):
            return kernel(tensor, *arguments)
    return function(tensor, *arguments)


@cache
def _load_kernels(device: torch.device) -> dict[Callable[..., Any], Callable[..., Any]]:
    """Triton comes with PyTorch on Linux only, and needs a C compiler and a recent GPU, so try one launch."""
    if device.type != "cuda":
        return {}
    try:
        from fsslab.segmentation.triton_ops import KERNELS

        with torch.cuda.device(device):
            KERNELS[fused_ops.normalise_features](
                torch.ones(1, 1, 8, 8, device=device), torch.ones(1, 8, device=device)
            )
    except Exception:  # Triton raises many unrelated types
        return {}
    return KERNELS
