"""PATNet's network (Lei et al., 2022): HSNet on features that are first mapped onto learned anchors."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsslab.backbones.pyramid import PyramidBackbone
from fsslab.segmentation.adapters import AdapterSpec
from fsslab.segmentation.head import Pairs
from fsslab.segmentation.masking import LevelMask
from fsslab.segmentation.network import Network, Shots


class AnchoredNetwork(Network):
    """f′ = Rᵀ(C⁺)ᵀf sends the support's two prototypes C to the anchors R.

    That map has rank 2, so features are kept as the two numbers Lᵀ(C⁺)ᵀf, with LLᵀ = RRᵀ. They have the same inner
    products as f′. The anchors bear their names in published checkpoints.
    """

    title = "PATNet"

    def __init__(self, backbone: PyramidBackbone, spec: AdapterSpec | None = None, cache_gb: float = 1.0) -> None:
        super().__init__(backbone, spec, cache_gb)
        for stage, width in enumerate(backbone.widths, 1):
            layer = nn.Linear(width, 2)
            nn.init.normal_(layer.weight, std=width**-0.5)
            self.add_module(f"reference_layer{stage}", layer.to(backbone.runtime.device))

    @property
    def anchors(self) -> list[nn.Parameter]:
        return [getattr(self, f"reference_layer{stage}").weight for stage in (1, 2, 3)]

    def create_pairs(self, query_features: list[Tensor], supports: Shots) -> Pairs:
        return self.create_anchored_pairs(*project_features(query_features, supports), self.anchors)

    def create_anchored_pairs(self, query_features: list[Tensor], supports: Shots, anchors: Sequence[Tensor]) -> Pairs:
        """Return the pairs for the results of ``project_features`` and each level's (2, channels) anchors."""
        factors = [_factor(level_anchors) for level_anchors in anchors]

        def map_features(features: list[Tensor]) -> list[Tensor]:
            dtype = self.backbone.runtime.dtype
            return [(level @ factor).to(dtype) for level, factor in zip(features, factors, strict=True)]

        supports = supports._replace(features=map_features(supports.features))
        return super().create_pairs(map_features(query_features), supports)


def project_features(query_features: list[Tensor], supports: Shots) -> tuple[list[Tensor], Shots]:
    """Return the queries and supports with (C⁺)ᵀf for their features, which the anchors do not change."""
    inverses = []
    for level, mask in zip(supports.features, supports.masks, strict=True):
        prototypes = F.normalize(compute_prototypes(level, mask), dim=-1)
        gram = prototypes @ prototypes.mT + 1e-6 * torch.eye(2, device=level.device)
        inverses.append(prototypes.mT @ torch.linalg.inv_ex(gram).inverse)

    def project(features: list[Tensor]) -> list[Tensor]:
        return [
            (level.flatten(2, 3).float() @ inverse).unflatten(2, level.shape[2:4])
            for level, inverse in zip(features, inverses, strict=True)
        ]

    return project(query_features), supports._replace(features=project(supports.features))


def _factor(anchors: Tensor) -> Tensor:
    """L, the Cholesky factor of RRᵀ for two unit rows."""
    cosine = F.cosine_similarity(anchors[0], anchors[1], dim=0)
    return torch.stack([torch.ones_like(cosine), 0 * cosine, cosine, (1 - cosine**2).sqrt()]).view(2, 2)


def compute_prototypes(level: Tensor, mask: LevelMask) -> Tensor:
    """Return the masked means of the background and of the foreground, of shape (batch, taps, 2, channels)."""
    foreground = mask.weights.flatten(1)
    weights = F.normalize(torch.stack([(1 - foreground).clamp(min=0), foreground], 1), p=1, dim=2, eps=1e-6)
    return weights[:, None] @ level.flatten(2, 3).float()
