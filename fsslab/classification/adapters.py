"""TSA's adapters, attached to a frozen copy of a network."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsslab.backbones.frozen import FrozenConv, affine, fold_batch_norms, freeze, is_resnet, stages, stem
from fsslab.errors import InputError
from fsslab.kernels import PLAIN, winograd_tiling
from fsslab.products import inner_products, pixel_products
from fsslab.runtime import Runtime


class Adapted(nn.Module):
    """A frozen layer with an adapter.

    The adapter's ``tensors`` are plain attributes, so they stay in float32 whatever the layer's precision. Each
    has a leading task dimension, which those of ``starts`` lack. The input holds equally many images of each task,
    task by task.
    """

    tensors: list[Tensor]

    def starts(self) -> list[Tensor]:
        raise NotImplementedError


class _AdaptedConv(Adapted):
    kernel: Tensor

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d | None, relu: bool, matrix: bool, device: Any) -> None:
        super().__init__()
        self.scale, self.shift = (tensor.to(device) for tensor in affine(conv, norm))
        self.register_buffer("kernel", conv.weight.detach().clone())
        self.geometry: Any = conv.stride, conv.padding, conv.dilation, conv.groups
        self.outputs, self.inputs, self.relu, self.matrix = conv.out_channels, conv.in_channels, relu, matrix


class ResidualConv(_AdaptedConv):
    """BN(conv(x) + Ax), where A is a matrix or, between equal widths, a diagonal.

    A acts where the kernel's centre does, so for one task it is added to that centre and costs no convolution of its
    own. Several tasks share the frozen convolution, and add their Ax by a batched matmul.
    """

    def __init__(self, *layer: Any) -> None:
        super().__init__(*layer)
        self.kernel *= self.scale.cpu()[:, None, None, None]
        self.centre = self.kernel[:, :, 1, 1].to(self.scale.device, copy=True)

    def starts(self) -> list[Tensor]:
        square = self.matrix or self.inputs != self.outputs
        return [1e-4 * (torch.eye(self.outputs, self.inputs) if square else torch.ones(self.outputs))]

    def forward(self, x: Tensor) -> Tensor:
        (adapters,) = self.tensors
        matrices = self.scale[:, None] * (adapters if adapters.ndim == 3 else adapters.diag_embed())
        shift = self.shift.to(x.dtype)
        stride, _, _, groups = self.geometry
        if groups != 1:
            y = F.conv2d(x, self.kernel, shift, *self.geometry)
            y = y + _convolve_pointwise(x[:, :, :: stride[0], :: stride[1]], matrices)
        elif len(matrices) == 1:
            y = _CentreConvolution.apply(x, self.centre + matrices.squeeze(0), self.kernel, shift, self.geometry)
        else:
            y = _SharedConvolution.apply(x, matrices.to(x.dtype), self.kernel, shift, self.geometry)
        return y.relu_() if self.relu else y


class SerialConv(_AdaptedConv):
    """BN(A·conv(x) + b), where A is a matrix or a diagonal."""

    def starts(self) -> list[Tensor]:
        return [
            torch.eye(self.outputs) if self.matrix else torch.ones(self.outputs),
            torch.zeros(self.outputs),
        ]

    def forward(self, x: Tensor) -> Tensor:
        adapters, biases = self.tensors
        shifts = (self.shift + self.scale * biases).to(x.dtype)[:, None]
        y = F.conv2d(x, self.kernel, None, *self.geometry)
        if self.matrix:
            rows = _to_rows(_convolve_pointwise(y, self.scale[:, None] * adapters), len(adapters)) + shifts
        else:
            rows = torch.addcmul(shifts, _to_rows(y, len(adapters)), (self.scale * adapters).to(x.dtype)[:, None])
        return _to_images(rows.relu_() if self.relu else rows, y.shape)


class ResidualLinear(Adapted):
    """(W + A)x + b."""

    def __init__(self, linear: nn.Linear, device: Any) -> None:
        super().__init__()
        self.frozen, self.bias = linear.weight.detach().to(device), linear.bias

    def starts(self) -> list[Tensor]:
        return [1e-4 * torch.eye(*self.frozen.shape)]

    def forward(self, x: Tensor) -> Tensor:
        weights = self.frozen + self.tensors[0]
        rows = x.reshape(len(weights), -1, x.shape[-1]) if len(weights) > 1 else x
        y = inner_products(rows, weights.squeeze(0)).reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


class _CentreConvolution(torch.autograd.Function):
    """A 3×3 convolution of which only the kernel's centre is learned: a ninth of a full weight gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, centre: Tensor, kernel: Tensor, bias: Tensor, geometry: Any) -> Tensor:
        kernel[:, :, 1, 1] = centre
        ctx.save_for_backward(x)
        ctx.geometry, ctx.tiling = geometry, winograd_tiling(x, kernel) if geometry == PLAIN else None
        ctx.kernel = ctx.tiling.kernel(kernel) if ctx.tiling else kernel
        return ctx.tiling.convolve(x, ctx.kernel, bias) if ctx.tiling else F.conv2d(x, kernel, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (stride, *_), to_input = ctx.saved_tensors, ctx.geometry, None
        if ctx.needs_input_grad[0] and ctx.tiling:
            to_input = ctx.tiling.convolve(gradient, ctx.kernel, adjoint=True)
        elif ctx.needs_input_grad[0]:
            to_input = _compute_input_gradient(gradient, x, ctx.kernel, ctx.geometry)
        return to_input, pixel_products(gradient, x[:, :, :: stride[0], :: stride[1]]).float(), None, None, None


class _SharedConvolution(torch.autograd.Function):
    """conv(x) + Ax for a frozen 3×3 kernel and (task_count, outputs, inputs) matrices A.

    The matmuls accumulate into the convolution's result, which saves two passes over memory in each direction.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, kernel: Tensor, bias: Tensor, geometry: Any) -> Tensor:
        row_stride, column_stride = geometry[0]
        rows = _to_rows(x[:, :, ::row_stride, ::column_stride], len(matrices))
        y = F.conv2d(x, kernel, bias, *geometry).contiguous(memory_format=torch.channels_last)
        _to_rows(y, len(matrices)).baddbmm_(rows, matrices.mT)
        ctx.save_for_backward(x, rows, matrices, kernel)
        ctx.geometry = geometry
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, rows, matrices, kernel = ctx.saved_tensors
        row_stride, column_stride = ctx.geometry[0]
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        gradient_rows = _to_rows(gradient, len(matrices))
        input_gradient = None
        if ctx.needs_input_grad[0]:
            input_gradient = _compute_input_gradient(gradient, x, kernel, ctx.geometry)
            input_gradient = input_gradient.contiguous(memory_format=torch.channels_last)
            if row_stride == column_stride == 1:
                _to_rows(input_gradient, len(matrices)).baddbmm_(gradient_rows, matrices)
            else:
                sampled = input_gradient[:, :, ::row_stride, ::column_stride]
                sampled.add_(_to_images(gradient_rows @ matrices, gradient.shape))
        # A batched matmul does not split its inner dimension, so on large maps a few thread blocks would do all work.
        if gradient.shape[2:].numel() >= 2 * gradient.shape[1]:
            products = gradient_rows.reshape(len(x), -1, matrices.shape[1]).mT @ rows.reshape(len(x), -1, x.shape[1])
            matrix_gradient = products.unflatten(0, (len(matrices), -1)).sum(1)
        else:
            matrix_gradient = gradient_rows.mT @ rows
        return input_gradient, matrix_gradient, None, None, None


def _compute_input_gradient(gradient: Tensor, x: Tensor, kernel: Tensor, geometry: Any) -> Tensor:
    options = *geometry[:3], False, (0, 0), 1, (True, False, False)
    return torch.ops.aten.convolution_backward(gradient, x, kernel, None, *options)[0]


def _convolve_pointwise(x: Tensor, matrices: Tensor) -> Tensor:
    """Apply each task's (outputs, inputs) matrix to every pixel of its images."""
    if len(matrices) == 1:
        return F.conv2d(x, matrices.squeeze(0).to(x.dtype)[:, :, None, None])
    return _to_images(inner_products(_to_rows(x, len(matrices)), matrices), x.shape)


def _to_rows(images: Tensor, task_count: int) -> Tensor:
    """Reshape (images, channels, height, width) to (task_count, pixels, channels): a view, if it is channels-last."""
    return images.movedim(1, 3).reshape(task_count, -1, images.shape[1])


def _to_images(rows: Tensor, shape: torch.Size) -> Tensor:
    """Invert ``_to_rows``, with the image count, height and width of ``shape``."""
    return rows.reshape(shape[0], *shape[2:], -1).movedim(3, 1)


def attach(network: nn.Module, form: str, runtime: Runtime) -> tuple[nn.Module, nn.Module]:
    """A frozen copy of a network, as a stem that no adapter changes and a body that has them.

    They go on every 3×3 convolution after the stem or, in a network with none, on every linear layer.
    """
    network = copy.deepcopy(network)
    connection, shape = form.split("-")
    kind = ResidualConv if connection == "residual" else SerialConv
    convs = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    skipped = set(stem(network).modules()) if is_resnet(network) else set(convs[:1])
    chosen = {conv for conv in convs if conv not in skipped and _is_centred_3x3(conv)}

    def fuse(conv: nn.Conv2d, norm: Any, relu: bool) -> nn.Module:
        return (
            kind(conv, norm, relu, shape == "matrix", runtime.device)
            if conv in chosen
            else FrozenConv(conv, norm, relu)
        )

    fold_batch_norms(network, fuse)
    if not chosen and form != "residual-matrix":
        raise InputError(f"This network has no 3×3 convolutions for {form} adapters. Use form='residual-matrix'.")
    for parent in list(network.modules()):
        if hasattr(parent, "qkv_bias_separate"):  # otherwise EVA and BEiT read ``qkv.weight``, and bypass the adapter
            vars(parent)["qkv_bias_separate"] = True
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Conv2d) and layer in chosen:
                setattr(parent, name, fuse(layer, None, False))
            elif isinstance(layer, nn.Linear) and not chosen:
                setattr(parent, name, ResidualLinear(layer, runtime.device))
    if not adapted_layers(network):
        raise InputError("This network has no 3×3 convolution or linear layer to adapt. Use the method 'pa'.")
    frozen = freeze(network, runtime)
    if is_resnet(frozen):
        return stem(frozen), nn.Sequential(*stages(frozen), frozen.global_pool)
    return nn.Identity(), frozen


def adapted_layers(body: nn.Module) -> list[Adapted]:
    return [module for module in body.modules() if isinstance(module, Adapted)]


def _is_centred_3x3(conv: nn.Conv2d) -> bool:
    """False for a subclass with its own ``forward``, such as a weight-standardised convolution."""
    is_plain = type(conv).forward is nn.Conv2d.forward and conv.padding_mode == "zeros"
    return is_plain and conv.kernel_size == (3, 3) and conv.padding == conv.dilation
