"""Convolutions, sent to the fastest kernel of each device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsslab.products import onednn_is_quicker
from fsslab.winograd import Tiling

PLAIN = (1, 1), (1, 1), (1, 1), 1
"""The stride, padding, dilation and groups of a size-preserving 3×3 convolution."""


def on_onednn(x: Tensor) -> bool:
    native = x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
    return x.is_cpu and native and torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, gap: int = 1) -> Tensor:
    """A size-preserving 2D convolution at the precision of ``x``, over every ``gap``-th row."""
    reach, bias = weight.shape[2] // 2, None if bias is None else bias.to(x.dtype)
    if tiling := winograd_tiling(x, weight, gap):
        return _Winograd.apply(x, weight, bias, tiling)
    return F.conv2d(x, weight.to(x.dtype), bias, padding=(reach * gap, reach), dilation=(gap, 1))


class Conv(nn.Conv2d):
    """``nn.Conv2d``, by Winograd's algorithm where that pays."""

    def forward(self, input: Tensor) -> Tensor:
        plain = (self.stride, self.padding, self.dilation, self.groups) == PLAIN and self.padding_mode == "zeros"
        if plain and (tiling := winograd_tiling(input, self.weight)):
            return _Winograd.apply(input, self.weight, self.bias, tiling)
        return super().forward(input)


def quicken(network: nn.Module) -> None:
    """Make a network's convolutions ours, in place. Its parameters and their names stay."""
    for module in network.modules():
        if type(module) is nn.Conv2d:
            module.__class__ = Conv


def winograd_tiling(x: Tensor, weight: Tensor, gap: int = 1) -> Tiling | None:
    """Only where Winograd's convolution pays: for a wide 3×3 kernel with many tiles to share its transform."""
    float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if weight.shape[2:] != (3, 3) or x.ndim != 4 or not (float32 and on_onednn(x)):
        return None
    tiling, width = Tiling.of(x, gap), min(weight.shape[:2])
    side = tiling.side
    if onednn_is_quicker():  # a product's share of the transforms costs as much as 256 channels
        pays = (side + 2) ** 2 * tiling.count(side) * (1 + 256 / width) < 6.3 * x.numel() / x.shape[1]
    else:  # AVX2's direct weight gradients are slow
        least = 64 if weight.requires_grad and torch.is_grad_enabled() else 128
        pays = torch.backends.cpu.get_cpu_capability() == "AVX2" and width >= least
    return tiling if pays and tiling.count(side) >= 24 else None


def convolve_outer(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """A 2D convolution over the h and w of (B, C, h, w, n), zero-padded by half its kernel."""
    reach = weight.shape[2] // 2
    geometry = (stride, stride, 1), (reach, reach, 0)
    if x.is_cpu and x.dtype == torch.bfloat16 and weight.requires_grad:
        return _Float32WeightGradient.apply(x, weight[..., None], geometry)
    return F.conv3d(x, weight[..., None].to(x.dtype), None, *geometry)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Tensor:
        ctx.tiling, kernel = tiling, tiling.kernel(weight)
        ctx.save_for_backward(x, weight, kernel)
        return tiling.convolve(x, kernel, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, kernel), tiling, wanted = ctx.saved_tensors, ctx.tiling, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # for a second derivative
            geometry = (1, 1), (tiling.gap, 1), (tiling.gap, 1), False, (0, 0), 1
            return *torch.ops.aten.convolution_backward(gradient, x, weight, weight.shape[:1], *geometry, wanted), None
        return (
            tiling.convolve(gradient, kernel, adjoint=True) if wanted[0] else None,
            tiling.weight_gradient(x, gradient) if wanted[1] else None,
            gradient.sum((0, 2, 3)) if wanted[2] else None,
            None,
        )


class _Float32WeightGradient(torch.autograd.Function):
    """oneDNN's bfloat16 weight gradient of a 3D convolution is wrong on grids barely larger than the kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return F.conv3d(x, weight.to(x.dtype), None, *geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        rest = None, *ctx.geometry, (1, 1, 1), False, (0, 0, 0), 1
        backward = torch.ops.aten.convolution_backward
        return (
            backward(gradient, x, weight.to(x.dtype), *rest, (True, False, False))[0],
            backward(gradient.float(), x.float(), weight, *rest, (False, True, False))[1],
            None,
        )
