"""The three memory-bound operations of the folded encoder, in PyTorch.

These definitions run wherever Triton does not, and compute second derivatives. ``triton_ops`` fuses each of them.
"""

import torch.nn.functional as F
from torch import Tensor

from fsslab.segmentation.masking import EPSILON

_ALIGNMENT = 8


def align_count(count: int) -> int:
    """Round ``count`` up to a multiple of 8, which tensor cores need of a tensor's innermost size."""
    return count + -count % _ALIGNMENT


def normalise_features(features: Tensor, weights: Tensor) -> Tensor:
    """Compute mf / (‖mf‖ + ε) for each feature vector f and its mask weight m.

    Args:
        features: Shape (batch, taps, positions, channels).
        weights: Shape (batch, positions), in float32.

    Returns:
        Shape (batch, taps, aligned positions, channels). The added positions are zero.
    """
    weights = weights[:, None, :, None]
    norms = (features.float().square().sum(-1, keepdim=True) + 1e-20).sqrt()
    normalised = (features * (weights / (weights * norms + EPSILON))).to(features.dtype)
    return F.pad(normalised, (0, 0, 0, -features.shape[2] % _ALIGNMENT))


def fold_correlation(correlation: Tensor, height: int, width: int, stride: int) -> tuple[Tensor, Tensor]:
    """Apply ReLU to a correlation, and move its taps and support columns into the channels.

    Args:
        correlation: Shape (batch, taps, aligned query positions, aligned support positions).
        height: The height of both feature maps.
        width: Their width.
        stride: The support stride of the first convolution.

    Returns:
        The volume, of shape (batch, support rows, height, width, aligned taps × support columns), and the same for
        every ``stride``-th support row and column.
    """
    position_count = height * width
    volume = correlation[..., :position_count, :position_count].relu()
    volume = volume.unflatten(3, (height, width)).unflatten(2, (height, width)).permute(0, 4, 2, 3, 1, 5)
    pivots = volume[:, ::stride, ..., ::stride]
    return _align_channels(volume.flatten(4)), _align_channels(pivots.flatten(4))


def apply_group_norm(
    first: Tensor, second: Tensor, bias: Tensor, scale: Tensor, shift: Tensor, group_count: int, epsilon: float
) -> Tensor:
    """Compute ReLU(GroupNorm(first + second + bias)).

    Args:
        first: Shape (batch, ..., columns × channels).
        second: The same shape.
        bias: Shape (channels,), in float32.
        scale: GroupNorm's weight, of the same shape.
        shift: GroupNorm's bias, of the same shape.
        group_count: The number of channel groups.
        epsilon: Added to the variance.

    Returns:
        A tensor of the shape and type of ``first``.
    """
    x = (first.float() + second).reshape(len(first), -1, len(bias)) + bias
    x = x.unflatten(2, (group_count, -1))
    centred = x - _average_groups(x)
    standardised = centred * (_average_groups(centred.square()) + epsilon).rsqrt()
    return shift.addcmul(standardised.flatten(2), scale).relu().to(first.dtype).reshape(first.shape)


def _average_groups(x: Tensor) -> Tensor:
    """Average (batch, rows, groups, channels) over rows and channels. One reduction over both rounds more on a CPU."""
    return x.mean(1, keepdim=True).mean(3, keepdim=True)


def _align_channels(volume: Tensor) -> Tensor:
    return F.pad(volume, (0, -volume.shape[-1] % _ALIGNMENT)).contiguous()
