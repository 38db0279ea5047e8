"""Low-rank adaptation (Hu et al., 2022) of convolutions and linear layers."""

import math
from operator import attrgetter

import torch
from torch import Tensor, nn


class LoRA(nn.Module):
    """Freezes a network, and trains W = W₀ + (α/r)·reshape(BA) in each layer, as microsoft/LoRA does.

    For a k×k kernel, A is rk × C_in·k and uniform, and B is C_out·k × rk and zero.
    BatchNorm's scale and shift stay frozen, and its statistics follow the new data.
    """

    def __init__(self, network: nn.Module, rank: int = 10, alpha: float = 1.0) -> None:
        super().__init__()
        self.network, self.scale = network.requires_grad_(False), alpha / rank
        layers = {name: m for name, m in network.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)}
        self.names = [f"{name}.weight" for name in layers]
        self.down, self.up = nn.ParameterList(), nn.ParameterList()
        for layer in layers.values():
            outputs, inputs, height, width = (*layer.weight.shape, 1, 1)[:4]
            bound = 1 / math.sqrt(inputs * width)
            self.down.append(torch.empty(rank * width, inputs * width).uniform_(-bound, bound))
            self.up.append(torch.zeros(outputs * height, rank * width))

    def merged_weights(self) -> dict[str, Tensor]:
        """The adapted layers' weights, under their names in the network."""
        weights = {name: attrgetter(name)(self.network) for name in self.names}
        return {
            name: weight + self.scale * (up @ down).view(weight.shape)
            for (name, weight), up, down in zip(weights.items(), self.up, self.down, strict=True)
        }

    def forward(self, x: Tensor) -> Tensor:
        return torch.func.functional_call(self.network, self.merged_weights(), x)
