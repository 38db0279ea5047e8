"""The parameters of centre-pivot 4D convolutions (Min et al., 2021). A ``VolumeLayout`` computes them."""

from collections.abc import Sequence

from torch import Tensor, nn


class CenterPivotConv(nn.Module):
    """``conv1`` over the query axes, at every ``stride``-th support position, plus ``conv2`` over the support axes."""

    def __init__(self, input_count: int, output_count: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.kernel = kernel
        self.stride = stride
        self.conv1 = nn.Conv2d(input_count, output_count, kernel)
        self.conv2 = nn.Conv2d(input_count, output_count, kernel)

    @property
    def bias(self) -> Tensor:
        assert self.conv1.bias is not None and self.conv2.bias is not None
        return self.conv1.bias + self.conv2.bias


class Block(nn.Module):
    """Three times: centre-pivot convolution, GroupNorm, ReLU. Children are numbered as in published checkpoints."""

    def __init__(self, widths: Sequence[int], kernels: Sequence[int], strides: Sequence[int]) -> None:
        super().__init__()
        self.layers = [
            (CenterPivotConv(input_count, output_count, kernel, stride), nn.GroupNorm(4, output_count))
            for input_count, output_count, kernel, stride in zip(widths[:-1], widths[1:], kernels, strides, strict=True)
        ]
        for index, (conv, norm) in enumerate(self.layers):
            self.add_module(str(3 * index), conv)
            self.add_module(str(3 * index + 1), norm)
