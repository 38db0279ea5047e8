"""Normalisations whose gradients take fewer passes over memory than autograd's. Second derivatives work too."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def unit(x: Tensor, epsilon: float | Tensor) -> Tensor:
    """x/(‖x‖ + ε) along the last axis."""
    return _Unit.apply(x, epsilon)[0]


def group_norm(norm: nn.GroupNorm, x: Tensor) -> Tensor:
    """The CPU kernel takes float32 parameters with bfloat16 values; CUDA's needs them to agree."""
    dtype = norm.weight.dtype if x.is_cpu else x.dtype
    return F.group_norm(x, norm.num_groups, norm.weight.to(dtype), norm.bias.to(dtype), norm.eps)


def sparse_group_norm(norm: nn.GroupNorm, x: Tensor, bias: Tensor, count: int) -> Tensor:
    """GroupNorm of x + bias, where ``count`` planes make one sample: the (P, C, h, w) given, and the rest zero."""
    first, second = (moment * (len(x) / count) for moment in _Moments.apply(x))
    means = (first + bias).view(norm.num_groups, -1)
    centre = means.mean(1, keepdim=True)
    variance = ((second - first**2).view_as(means) + (means - centre) ** 2).mean(1, keepdim=True)
    scale = norm.weight.view_as(means) * (variance + norm.eps).rsqrt()
    shift = norm.bias.view_as(means) + (bias.view_as(means) - centre) * scale
    return _scaled(x, scale.flatten(), shift.flatten())


def _scaled(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Each channel's x·scale + shift. BatchNorm's kernel takes one pass for it, and one for all three gradients."""
    return F.batch_norm(x, torch.zeros_like(scale), torch.full_like(scale, 0.5), scale, shift, eps=0.5)


class _Moments(torch.autograd.Function):
    """Each channel's mean and mean square, in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x)
        if x.is_cpu:  # where var_mean is not vectorised
            unused = x.new_ones(2, x.shape[1], dtype=torch.float32)  # their type is that of the results
            mean, variance = torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0)
        else:
            variance, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
        return mean, variance + mean**2

    @staticmethod
    def backward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return _scaled(x, 2 * second / x[:, 0].numel(), first / x[:, 0].numel())


class _Unit(torch.autograd.Function):
    """The length is an output too, so that the gradient can be differentiated without keeping x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float | Tensor) -> tuple[Tensor, Tensor]:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float().clamp(min=1e-12)
        scaled, ctx.epsilon = x * (length + epsilon).reciprocal().to(x.dtype), epsilon
        ctx.save_for_backward(scaled, length)
        return scaled, length

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, to_length: Tensor) -> tuple[Tensor, None]:
        scaled, length = ctx.saved_tensors
        scale = (length + ctx.epsilon).reciprocal()
        along = (to_length / scale.clamp(min=1e-12) - torch.linalg.vecdot(gradient, scaled)[..., None]) / length
        return (gradient * scale.to(scaled.dtype)).addcmul_(scaled, along.to(scaled.dtype)), None
