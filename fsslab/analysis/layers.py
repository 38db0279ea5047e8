"""Layers with the same values as PyTorch's, and quicker second derivatives."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_OUTPUT = 2


def quicken_second_derivatives(model: nn.Module) -> None:
    """In place, for a model in inference mode. Its parameters and their names stay."""
    for module in model.modules():
        if type(module) is nn.Conv2d and module.padding_mode == "zeros" and not isinstance(module.padding, str):
            module.__class__ = _Conv
        if type(module) is nn.BatchNorm2d and module.affine and module.track_running_stats:
            module.__class__ = _Norm


class _Conv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4 or torch.is_autocast_enabled(input.device.type):
            return super().forward(input)
        y = _Partial.apply(input, self.weight, None, _OUTPUT, (self.stride, self.padding, self.dilation, self.groups))
        return y if self.bias is None else y + self.bias[:, None, None]


class _Norm(nn.BatchNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        if self.training or input.dtype != self.weight.dtype:
            return super().forward(input)
        assert self.running_mean is not None and self.running_var is not None
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return torch.addcmul((self.bias - self.running_mean * scale)[:, None, None], input, scale[:, None, None])


class _Partial(torch.autograd.Function):
    """The derivative of ⟨g, conv(x, w)⟩ by one of x, w and g, of which only the shape is read.

    That form is linear in each, so derivatives of every order are the same three kernels. Autograd's own second
    derivative takes a convolution with whole images as its kernels.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, g: Tensor | None, by: int, geometry: Any) -> Tensor:
        ctx.save_for_backward(x, w, g)
        ctx.by, ctx.geometry = by, geometry
        if by == _OUTPUT:
            return F.conv2d(x, w, None, *geometry)
        rest = *geometry[:3], False, (0, 0), geometry[3], (by == 0, by == 1, False)
        return torch.ops.aten.convolution_backward(g, x, w, None, *rest)[by]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands = [gradient if i == ctx.by else saved for i, saved in enumerate(ctx.saved_tensors)]

        def partial(by: int) -> Tensor:
            given = (part.detach() if i == by else part for i, part in enumerate(operands))
            return _Partial.apply(*given, by, ctx.geometry)

        return *(partial(i) if ctx.needs_input_grad[i] and i != ctx.by else None for i in range(3)), None, None
