"""Frozen networks, rewritten in place for speed."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from fsslab.kernels import PLAIN, on_onednn, winograd_tiling
from fsslab.products import onednn_is_quicker
from fsslab.runtime import Runtime, uses_batched_paths

_POINTWISE = (0, 0), (1, 1), (1, 1), 1

Fuse = Callable[[nn.Conv2d, nn.BatchNorm2d, bool], nn.Module]
"""Makes one module of a convolution, its BatchNorm, and whether a ReLU follows."""


@torch.no_grad()
def affine(conv: nn.Conv2d, norm: Any) -> tuple[Tensor, Tensor]:
    """What BatchNorm, if any, and the bias do to a convolution's output: a scale and a shift for each channel."""
    bias = conv.weight.new_zeros(conv.out_channels) if conv.bias is None else conv.bias.detach()
    if norm is None:
        return torch.ones_like(bias), bias
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias + (bias - norm.running_mean) * scale


class FrozenConv(nn.Module):
    """A convolution, its BatchNorm and optionally a ReLU as one operation. Gradients reach its input."""

    weight: Tensor
    bias: Tensor

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, relu: bool) -> None:
        super().__init__()
        scale, shift = affine(conv, norm)
        self.register_buffer("weight", conv.weight.detach() * scale[:, None, None, None])
        self.register_buffer("bias", shift)
        self.geometry: Any = conv.padding, conv.stride, conv.dilation, conv.groups
        self.relu = relu
        self._packed: Tensor | None = None
        self._transformed: dict[int, Tensor] = {}

    def forward(self, x: Tensor) -> Tensor:
        if self.geometry == PLAIN and not x.requires_grad and (tiling := winograd_tiling(x, self.weight)):
            kernel = self._transformed[tiling.side] if tiling.side in self._transformed else tiling.kernel(self.weight)
            if len(x) == 1:  # a batch repays transforming anew, which saves five times the weights' memory
                self._transformed = {tiling.side: kernel}
            x = tiling.convolve(x, kernel, self.bias)
            return x.relu_() if self.relu else x
        if on_onednn(x) and not x.requires_grad:
            if self._packed is None:
                self._packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
            after = "relu" if self.relu else "none"
            return torch.ops.mkldnn._convolution_pointwise(x, self._packed, self.bias, *self.geometry, after, [], "")
        padding, stride, dilation, groups = self.geometry
        if _has_fused_epilogues(x):
            if self.weight.shape[2:] == (1, 1) and self.geometry == _POINTWISE:
                multiply = torch._addmm_activation if self.relu else torch.addmm
                rows = multiply(self.bias, x.movedim(1, 3).flatten(0, 2), self.weight.flatten(1).mT)
                return rows.unflatten(0, (len(x), *x.shape[2:])).movedim(3, 1)
            if self.relu and groups == 1 and x.shape[1] % 8 == 0:
                return torch.cudnn_convolution_relu(x, self.weight, self.bias, stride, padding, dilation, groups)
        x = F.conv2d(x, self.weight, self.bias, stride, padding, dilation, groups)
        return x.relu_() if self.relu else x

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_packed": None, "_transformed": {}}


def _has_fused_epilogues(x: Tensor) -> bool:
    """Return whether cuBLAS and cuDNN can add the bias and apply ReLU for this input, which saves two passes."""
    is_nvidia = x.is_cuda and torch.version.hip is None and torch.backends.cudnn.enabled
    if not (is_nvidia and uses_batched_paths(x.device)):
        return False
    return x.dtype == torch.bfloat16 and not x.requires_grad and not is_in_torch_dispatch_mode()


class FrozenLinear(nn.Linear):
    """On oneDNN, its weights are packed once."""

    _packed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad or torch.is_autocast_enabled("cpu") or not on_onednn(input):
            return super().forward(input)
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, input[..., 0].numel())
        return torch.ops.mkldnn._linear_pointwise(input, self._packed, self.bias, "none", [], "")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_packed": None}


def quicken_transformer(network: Any, runtime: Runtime) -> None:
    """For frozen weights. The CPU's fused attention calls MKL, so where that is slow, short ones are not fused."""
    if runtime.device.type != "cpu" or not onednn_is_quicker():
        return
    short = 0 < max(getattr(module, "num_patches", None) or 0 for module in network.modules()) < 1500
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = FrozenLinear
        if short and hasattr(module, "fused_attn"):
            module.fused_attn = False


def is_resnet(network: nn.Module) -> bool:
    from timm.models import ResNet

    return isinstance(network, ResNet)


def stages(network: Any) -> list[nn.Sequential]:
    return [network.layer1, network.layer2, network.layer3, network.layer4]


def stem(network: Any) -> nn.Sequential:
    return nn.Sequential(network.conv1, network.bn1, network.act1, network.maxpool)


def remove_output_activation(block: Any) -> bool:
    """Make a timm ResNet block return its residual sum before the ReLU. Return false if its type is unsupported."""
    match type(block).__name__:
        case "BasicBlock":
            name = "act2"
        case "Bottleneck" | "ResNestBottleneck":
            name = "act3"
        case "SelectiveKernelBasic" | "SelectiveKernelBottleneck":
            name = "act"
        case "Bottle2neck":  # Res2Net also calls this module after each inner normalisation
            name = "relu"
            block.bn1 = nn.Sequential(block.bn1, block.relu)
            block.bns = nn.ModuleList(nn.Sequential(norm, block.relu) for norm in block.bns)
        case _:
            return False
    is_relu = isinstance(getattr(block, name), nn.ReLU)
    setattr(block, name, nn.Identity())
    return is_relu


def freeze(network: Any, runtime: Runtime) -> Any:
    """Put a network on the runtime for inference. A ResNet has its BatchNorms folded into its convolutions."""
    network.eval().requires_grad_(False)
    fold_batch_norms(network)
    quicken_transformer(network, runtime)
    return network.to(runtime.device, runtime.dtype, memory_format=torch.channels_last)


def fold_batch_norms(network: nn.Module, fuse: Fuse = FrozenConv) -> None:
    """In a timm ResNet, replace each convolution, its BatchNorm and the next ReLU by the result of ``fuse``.

    Only modules that are known to call each child once, in the order of registration, are rewritten.
    """
    from timm.models.resnet import BasicBlock, Bottleneck, ResNet

    if not is_resnet(network):
        return
    for parent in list(network.modules()):
        if type(parent) in (ResNet, nn.Sequential):
            _fold_children(parent, fuse)
        elif type(parent) in (BasicBlock, Bottleneck):
            _fold_children(parent, fuse, output_activation="act2" if type(parent) is BasicBlock else "act3")


def _fold_children(parent: nn.Module, fuse: Fuse, output_activation: str | None = None) -> None:
    """``output_activation`` names the child that follows the residual sum, and so cannot be fused."""
    children = [(name, child) for name, child in parent.named_children() if not isinstance(child, nn.Identity)]
    for index, (name, conv) in enumerate(children):
        followers = children[index + 1 : index + 3]
        if type(conv) is nn.Conv2d and followers and type(followers[0][1]) is nn.BatchNorm2d:
            has_relu = isinstance(followers[-1][1], nn.ReLU) and followers[-1][0] != output_activation
            setattr(parent, name, fuse(conv, followers[0][1], has_relu))
            for fused_name, _ in followers[: 1 + has_relu]:
                setattr(parent, fused_name, nn.Identity())
