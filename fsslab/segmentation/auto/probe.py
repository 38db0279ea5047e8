"""Ridge regression from a patch's features to how much of it each class covers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.products import inner_products

_FULL_SEPARATION = 0.25
"""A query's own split counts fully once its modes are this share as far apart as the supports'."""


@dataclass
class Probe:
    """Scores whose two modes lie near −1 and 1, for each class.

    A new image shifts and shrinks a linear score as a whole, so each one is rescaled by its own Otsu split, as far as
    it can be trusted to have one. An image whose scores hardly split is judged by the supports', and so can be empty.

    Attributes:
        weights: (classes, channels + 1), the last being the bias.
        split: (2, classes): the midpoint of the two modes on held-out supports, and half their distance.
        trust: The most weight that an image's own split gets.
    """

    weights: Tensor
    split: Tensor
    trust: Tensor

    @classmethod
    def fit(cls, features: Sequence[Tensor], coverage: Sequence[Tensor], shots: int) -> tuple[Self, list[Tensor]]:
        """From groups of (patches, channels) and (classes, patches). Also gives each group's scores when left out."""
        columns = [F.pad(group, (0, 1), value=1).mT.contiguous() for group in features]
        moments = [(inner_products(x, x), inner_products(x, 2 * y - 1)) for x, y in zip(columns, coverage, strict=True)]
        gram, cross = (torch.stack(parts).sum(0) for parts in zip(*moments, strict=True))
        patches, few = sum(map(len, features)), max(5 - shots, 0) / 4
        penalty, trust = 5e-4 * (1 + few), 0.66 + 0.19 * few
        held_out = [
            solve_ridge(gram - own_gram, cross - own_cross, penalty * (patches - x.shape[1])) @ x
            for x, (own_gram, own_cross) in zip(columns, moments, strict=True)
        ]
        shown = torch.stack([y.any(1) for y in coverage])[:, None]
        split = (torch.stack([otsu(scores) for scores in held_out]) * shown).sum(0) / shown.sum(0)
        probe = cls(solve_ridge(gram, cross, penalty * patches), split, split.new_tensor(trust))
        return probe, held_out

    def scores(self, features: Tensor) -> Tensor:
        return inner_products(self.weights[:, :-1], features) + self.weights[:, -1:]

    def rescale(self, scores: Tensor) -> Tensor:
        """Rescale (classes, images, ...) scores, each image by its own split."""
        rows = scores.flatten(2)
        image_split = otsu(rows.flatten(0, 1)).unflatten(1, scores.shape[:2])
        support_split = self.split[..., None]
        trust = self.trust * (image_split[1] / (_FULL_SEPARATION * support_split[1])).clamp(max=1)
        midpoint, half_distance = torch.lerp(support_split, image_split, trust)[..., None]
        return ((rows - midpoint) / half_distance).view_as(scores)


def solve_ridge(gram: Tensor, cross: Tensor, penalty: float) -> Tensor:
    """((XᵀX + λI)⁻¹XᵀY)ᵀ."""
    identity = torch.eye(len(gram), device=gram.device)
    return torch.cholesky_solve(cross, torch.linalg.cholesky(gram + penalty * identity)).mT.contiguous()


def otsu(scores: Tensor) -> Tensor:
    """(2, rows): the midpoint of the two means that split each row best, and half their distance."""
    totals = scores.sort(1).values.cumsum(1)
    below = torch.arange(1, scores.shape[1], device=scores.device)
    above = below.flip(0)
    low, high = totals[:, :-1] / below, (totals[:, -1:] - totals[:, :-1]) / above
    best = (below * above * (high - low).square()).argmax(1, keepdim=True)
    low, high = low.gather(1, best)[:, 0], high.gather(1, best)[:, 0]
    return torch.stack([(low + high) / 2, ((high - low) / 2).clamp(min=1e-4)])
