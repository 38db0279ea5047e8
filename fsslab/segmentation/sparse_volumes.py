"""The 4D encoder's operations for a CPU: only the support positions inside a mask are adapted and correlated.

A volume has the shape (batch, query rows, support rows, support columns, query columns, channels). In that order both
halves of a centre-pivot convolution read it without a copy. The support convolution takes the query rows as its batch,
and the query convolution sees one tall image, whose rows it skips by dilation.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsslab.kernels import convolve, convolve_outer
from fsslab.products import inner_products
from fsslab.segmentation.conv4d import CenterPivotConv
from fsslab.segmentation.masking import EPSILON, LevelMask, SparseSupportIndex
from fsslab.segmentation.norms import group_norm, sparse_group_norm, unit


def select_support(features: Tensor, mask: LevelMask) -> Tensor:
    """Gather the masked positions of (batch, taps, h, w, channels) features, padded to the largest mask's count."""
    positions = _stack_padded([index.positions for index in mask.indices], 0)
    samples = _split_batch(features.flatten(2, 3))
    return _stack_samples([sample.index_select(1, row) for sample, row in zip(samples, positions, strict=True)])


def normalise_query(features: Tensor) -> Tensor:
    """Normalise (batch, taps, h, w, channels) features, to (batch, taps, positions, channels)."""
    return unit(features.flatten(2, 3), EPSILON)


def normalise_support(features: Tensor, mask: LevelMask) -> Tensor:
    """Mask and normalise the result of ``select_support``."""
    return unit(features, _stack_padded([index.epsilon for index in mask.indices], torch.inf)[:, None])


def apply_first_layer(
    conv: CenterPivotConv, norm: nn.GroupNorm, query: Tensor, support: Tensor, mask: LevelMask
) -> Tensor:
    """Correlate normalised features (equation 4), and return the volume after a block's first layer."""
    volumes = []
    for queries, supports, index in zip(_split_batch(query), _split_batch(support), mask.indices, strict=True):
        if supports.shape[1] > len(index.positions):
            supports = supports[:, : len(index.positions)]
        correlation = inner_products(supports, queries).relu_().unflatten(2, mask.weights.shape[1:])
        volumes.append(_apply_to_patches(conv, norm, correlation, index))
    return _stack_samples(volumes)


def apply_layer(conv: CenterPivotConv, norm: nn.GroupNorm, volume: Tensor) -> Tensor:
    """Return the volume after a centre-pivot convolution, GroupNorm and ReLU."""
    volume, pivots = _Pivots.apply(volume, conv.stride) if conv.stride > 1 else (volume, volume.contiguous())
    output_shape = (*pivots.shape[:5], -1)
    over_query = convolve(_as_tall_image(pivots), conv.conv1.weight, conv.bias, gap=pivots.shape[2] * pivots.shape[3])
    over_support = convolve_outer(volume.flatten(0, 1).movedim(4, 1), conv.conv2.weight, conv.stride)
    over_query.add_(_as_tall_image(over_support.movedim(1, 4).reshape(output_shape)))
    return group_norm(norm, over_query).relu_().movedim(1, 3).reshape(output_shape)


def upsample_query(volume: Tensor, like: Tensor) -> Tensor:
    """Resize the query axes of ``volume`` bilinearly to those of ``like``."""
    planes = volume.movedim(4, 2).flatten(3).movedim(3, 1)
    planes = F.interpolate(planes, (like.shape[1], like.shape[4]), mode="bilinear", align_corners=True)
    return planes.movedim(1, 3).unflatten(3, (*volume.shape[2:4], -1)).movedim(2, 4)


def pool_support(volume: Tensor, channel_count: int) -> Tensor:
    """Average a volume over its support axes, to (batch, query rows, query columns, channels)."""
    return volume.mean((2, 3))


def _apply_to_patches(
    conv: CenterPivotConv, norm: nn.GroupNorm, correlation: Tensor, index: SparseSupportIndex
) -> Tensor:
    """Apply the first layer to one (taps, S, h, w) correlation, and return a full volume without its batch axis.

    Away from the mask the convolution returns just its bias, which enters GroupNorm's moments in closed form.
    """
    height, width = correlation.shape[2:]
    weight = conv.conv2.weight.flatten(1).to(correlation.dtype)
    over_support, pivots = _Windows.apply(correlation.flatten(2).flatten(0, 1), weight, index.patches)
    pivots = pivots.unflatten(2, (height, width)).contiguous(memory_format=torch.channels_last)
    x = convolve(pivots, conv.conv1.weight).add_(over_support.mT.unflatten(2, (height, width)))
    x = sparse_group_norm(norm, x, conv.bias, index.patch_indices.numel()).relu_()
    rows = x.movedim(1, 3).reshape(len(x) * height, -1)
    row_indices = index.patch_indices * height + torch.arange(height, device=x.device)[:, None, None]
    return rows.index_select(0, row_indices.flatten()).view(*row_indices.shape, width, -1)


class _Windows(torch.autograd.Function):
    """``(weight @ rows[patch]).mT`` for each patch, and the rows at its centre.

    A CPU takes a few patches at a time, so that the gathered rows, which outgrow the correlation, stay in its cache.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows, weight, patches)
        ctx.size = max(2, 2**20 // (weight.shape[1] * rows.shape[1])) // 2 * 2 if rows.is_cpu else len(patches)
        products = rows.new_empty(len(patches), rows.shape[1], len(weight))
        for part, out in zip(patches.split(ctx.size), products.split(ctx.size), strict=True):
            torch.bmm(_gather(rows, part).mT, weight.mT.expand(len(part), -1, -1), out=out)
        return products, _gather(rows, patches[..., patches.shape[2] // 2])

    @staticmethod
    def backward(ctx: Any, products: Tensor, centres: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        rows, weight, patches = ctx.saved_tensors
        parts = list(zip(patches.split(ctx.size), products.mT.split(ctx.size), strict=True))
        to_rows = to_weight = None
        if ctx.needs_input_grad[0]:
            to_rows = torch.zeros_like(rows)
            to_rows.index_add_(0, patches[..., patches.shape[2] // 2].flatten(), centres.flatten(0, 1))
            for part, gradient in parts:
                to_rows.index_add_(0, part.flatten(), (weight.mT.expand(len(part), -1, -1) @ gradient).flatten(0, 1))
        if ctx.needs_input_grad[1]:
            to_weight = torch.cat([gradient @ _gather(rows, part).mT for part, gradient in parts]).sum(0)
        return to_rows, to_weight, None


def _gather(rows: Tensor, patches: Tensor) -> Tensor:
    return rows.index_select(0, patches.flatten()).view(len(patches), -1, rows.shape[1])


class _Pivots(torch.autograd.Function):
    """A volume and its every ``stride``-th support cell. Autograd's own slice would fill two more volumes."""

    @staticmethod
    def forward(ctx: Any, volume: Tensor, stride: int) -> tuple[Tensor, Tensor]:
        ctx.where = (slice(None),) * 2 + (slice(None, None, stride),) * 2
        return volume.view_as(volume), volume[ctx.where].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, whole: Tensor, pivots: Tensor) -> tuple[Tensor, None]:
        whole[ctx.where].add_(pivots)
        return whole, None


def _as_tall_image(volume: Tensor) -> Tensor:
    return volume.flatten(1, 3).movedim(3, 1)


def _split_batch(batch: Tensor) -> tuple[Tensor, ...]:
    """Unbind the first axis. A batch of one is squeezed instead, whose gradient needs no copy."""
    return batch.unbind() if len(batch) > 1 else (batch.squeeze(0),)


def _stack_samples(samples: list[Tensor]) -> Tensor:
    return torch.stack(samples) if len(samples) > 1 else samples[0][None]


def _stack_padded(tensors: list[Tensor], value: float) -> Tensor:
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)
