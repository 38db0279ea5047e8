"""Autograd functions that launch ``triton_kernels``. Each takes the arguments of its namesake in ``fused_ops``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from fsslab.segmentation import fused_ops, triton_kernels
from fsslab.segmentation.fused_ops import align_count
from fsslab.segmentation.masking import EPSILON

_BLOCK_VALUES = 4096
_CHUNK_COUNT = 128


class NormaliseFeatures(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(features, weights)
        batch_size, tap_count, position_count, channel_count = features.shape
        output = features.new_empty(batch_size, tap_count, align_count(position_count), channel_count)
        return _launch_normalise(features, weights, None, output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, weights = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _compute_differentiable_gradients(fused_ops.normalise_features, [features, weights], [gradient])
        return _launch_normalise(features, weights, gradient.contiguous(), features.new_empty(features.shape)), None


class FoldCorrelation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, correlation: Tensor, height: int, width: int, stride: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(correlation)
        ctx.geometry = height, width, stride
        return _launch_fold(correlation, height, width, 1), _launch_fold(correlation, height, width, stride)

    @staticmethod
    def backward(ctx: Any, volume_gradient: Tensor, pivot_gradient: Tensor) -> tuple[Tensor | None, ...]:
        (correlation,) = ctx.saved_tensors
        height, width, stride = ctx.geometry
        if torch.is_grad_enabled():
            inputs = [correlation, height, width, stride]
            return _compute_differentiable_gradients(
                fused_ops.fold_correlation, inputs, [volume_gradient, pivot_gradient]
            )
        batch_size, tap_count, padded_count, _ = correlation.shape
        output = correlation.new_empty(correlation.shape)
        block_taps = next_power_of_2(tap_count)
        triton_kernels.fold_backward_kernel[padded_count, batch_size](
            correlation.contiguous(),
            volume_gradient.contiguous(),
            pivot_gradient.contiguous(),
            output,
            tap_count,
            height,
            width,
            padded_count,
            stride,
            volume_gradient.shape[-1],
            pivot_gradient.shape[-1],
            block_taps,
            max(_BLOCK_VALUES // 2 // block_taps, 8),
        )
        return output, None, None, None


class ApplyGroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        second: Tensor,
        bias: Tensor,
        scale: Tensor,
        shift: Tensor,
        group_count: int,
        epsilon: float,
    ) -> Tensor:
        moments = bias.new_empty(2, len(first), _CHUNK_COUNT, group_count)
        ctx.save_for_backward(first, second, bias, scale, shift, moments)
        ctx.epsilon = epsilon
        # The forward phases touch no gradient, so any tensors of the right types fill those arguments.
        return _launch_group_norm(
            [first, second, bias, scale, shift, moments, first, moments, moments], epsilon, (0, 1)
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        first, second, bias, scale, shift, moments = ctx.saved_tensors
        if torch.is_grad_enabled():
            inputs = [first, second, bias, scale, shift, moments.shape[-1], ctx.epsilon]
            return _compute_differentiable_gradients(fused_ops.apply_group_norm, inputs, [gradient])
        partial_sums = bias.new_empty(3, len(first) * _CHUNK_COUNT, len(bias))
        tensors = [first, second, bias, scale, shift, moments, gradient, torch.empty_like(moments), partial_sums]
        input_gradient = _launch_group_norm(tensors, ctx.epsilon, (2, 3))
        parameter_gradients = partial_sums.sum(1).unbind() if any(ctx.needs_input_grad[2:5]) else (None,) * 3
        return input_gradient, input_gradient, *parameter_gradients, None, None


def _launch_normalise(features: Tensor, weights: Tensor, gradient: Tensor | None, output: Tensor) -> Tensor:
    batch_size, tap_count, position_count, channel_count = features.shape
    padded_count = align_count(position_count)
    row_count = batch_size * tap_count * padded_count
    block_channels = next_power_of_2(channel_count)
    block_rows = min(max(_BLOCK_VALUES // block_channels, 1), 128)
    triton_kernels.normalise_kernel[(-(-row_count // block_rows),)](
        features.contiguous(),
        weights.contiguous(),
        output if gradient is None else gradient,
        output,
        row_count,
        tap_count,
        position_count,
        padded_count,
        EPSILON,
        channel_count,
        block_rows,
        block_channels,
        gradient is not None,
    )
    return output


def _launch_fold(correlation: Tensor, height: int, width: int, stride: int) -> Tensor:
    batch_size, tap_count, padded_count, _ = correlation.shape
    row_count = -(-height // stride)
    channel_count = align_count(tap_count * -(-width // stride))
    volume = correlation.new_empty(batch_size, row_count, height, width, channel_count)
    block_channels = next_power_of_2(channel_count)
    triton_kernels.fold_kernel[height * width, batch_size](
        correlation.contiguous(),
        volume,
        tap_count,
        height,
        width,
        padded_count,
        stride,
        channel_count,
        min(max(_BLOCK_VALUES // 2 // block_channels, 1), next_power_of_2(row_count)),
        block_channels,
    )
    return volume


def _launch_group_norm(tensors: Sequence[Tensor], epsilon: float, phases: tuple[int, int]) -> Tensor:
    """Run two phases of the kernel on its first nine arguments, and return its output."""
    first, _, bias, _, _, moments, *_ = tensors
    tensors = [tensor.contiguous() for tensor in tensors]
    output = first.new_empty(first.shape)
    channel_count = len(bias)
    for phase in phases:
        triton_kernels.group_norm_kernel[_CHUNK_COUNT, len(first)](
            *tensors,
            output,
            first.numel() // len(first) // channel_count,
            epsilon,
            channel_count,
            moments.shape[-1],
            _CHUNK_COUNT,
            _BLOCK_VALUES // 2 // channel_count,
            phase,
        )
    return output


def _compute_differentiable_gradients(
    function: Callable[..., Any], inputs: Sequence[Any], gradients: list[Tensor]
) -> tuple[Any, ...]:
    """Return the input gradients of ``function`` through autograd, so that they can be differentiated again."""
    needs_grad = [torch.is_tensor(value) and value.requires_grad for value in inputs]
    variables = [value for value, is_needed in zip(inputs, needs_grad, strict=True) if is_needed]
    results = iter(torch.autograd.grad(function(*inputs), variables, gradients, create_graph=True))
    return tuple(next(results) if is_needed else None for is_needed in needs_grad)


KERNELS: dict[Callable[..., Any], Callable[..., Any]] = {
    fused_ops.normalise_features: NormaliseFeatures.apply,
    fused_ops.fold_correlation: FoldCorrelation.apply,
    fused_ops.apply_group_norm: ApplyGroupNorm.apply,
}
"""The kernel that replaces each PyTorch definition."""
