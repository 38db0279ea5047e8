"""HSNet's 4D encoder and 2D decoder, under the published checkpoint's names."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from fsslab.kernels import convolve
from fsslab.segmentation.conv4d import Block, CenterPivotConv
from fsslab.segmentation.layouts import get_layout
from fsslab.segmentation.masking import LevelMask

CODE_WIDTH = 128


class Pairs(NamedTuple):
    """A batch of queries with their supports. Each list has one entry for each level, finest first.

    Attributes:
        query: Adapted, unit-length features, of shape (batch, taps, positions, channels).
        support: The same for the masked supports, at the positions that the layout selects.
        masks: The supports' masks.
    """

    query: list[Tensor]
    support: list[Tensor]
    masks: list[LevelMask]


class Head(nn.Module):
    """``taps`` counts the correlations of stages 2, 3 and 4."""

    def __init__(self, taps: Sequence[int]) -> None:
        super().__init__()
        self.encoder_layer2 = Block((taps[0], 16, 64, CODE_WIDTH), kernels=(5, 5, 3), strides=(4, 4, 2))
        self.encoder_layer3 = Block((taps[1], 16, 64, CODE_WIDTH), kernels=(5, 3, 3), strides=(4, 2, 2))
        self.encoder_layer4 = Block((taps[2], 16, 64, CODE_WIDTH), kernels=(3, 3, 3), strides=(2, 2, 2))
        self.encoder_layer4to3 = Block([CODE_WIDTH] * 4, kernels=(3, 3, 3), strides=(1, 1, 1))
        self.encoder_layer3to2 = Block([CODE_WIDTH] * 4, kernels=(3, 3, 3), strides=(1, 1, 1))
        self.decoder1 = nn.Sequential(_Conv(CODE_WIDTH, 128, 3), nn.ReLU(True), _Conv(128, 64, 3), nn.ReLU(True))
        self.decoder2 = nn.Sequential(_Conv(64, 64, 3), nn.ReLU(True), _Conv(64, 2, 3))

    @property
    def levels(self) -> list[Block]:
        return [self.encoder_layer2, self.encoder_layer3, self.encoder_layer4]

    def encode(self, pairs: Pairs) -> Tensor:
        """Return the encoder's output for a batch of pairs, of shape (batch, H/8, W/8, 128)."""
        layout = get_layout(pairs.masks)

        def apply_layers(layers: Sequence[tuple[CenterPivotConv, nn.GroupNorm]], volume: Tensor) -> Tensor:
            for conv, norm in layers:
                volume = layout.apply_layer(conv, norm, volume)
            return volume

        fine, middle, coarse = (
            apply_layers(block.layers[1:], layout.apply_first_layer(*block.layers[0], query, support, mask))
            for block, query, support, mask in zip(self.levels, pairs.query, pairs.support, pairs.masks, strict=True)
        )
        middle = apply_layers(self.encoder_layer4to3.layers, middle + layout.upsample_query(coarse, like=middle))
        fine = apply_layers(self.encoder_layer3to2.layers, fine + layout.upsample_query(middle, like=fine))
        return layout.pool_support(fine, CODE_WIDTH)

    def decode(self, code: Tensor) -> Tensor:
        """Return float32 logits of shape (batch, 2, H/4, W/4): background, then foreground."""
        x = self.decoder1(code.movedim(3, 1))
        x = self.decoder2(F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True))
        return x.float().contiguous()


class _Conv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return convolve(input, self.weight, self.bias)
