"""The classifiers that train a backbone, under the published checkpoints' names and shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class CosineHead(nn.Module):
    """s·cos(x, column of W), with s learned from 10."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, classes) * (2 / classes) ** 0.5)
        self.scale = nn.Parameter(torch.tensor(10.0))

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * F.normalize(x, dim=1) @ F.normalize(self.weight, dim=0)


HEADS = {"linear": nn.Linear, "cosine": CosineHead}


def stored_head(weights: dict[str, Tensor]) -> nn.Module:
    head = CosineHead(*weights["weight"].shape) if "scale" in weights else nn.Linear(*weights["weight"].mT.shape)
    head.load_state_dict(weights)
    return head
