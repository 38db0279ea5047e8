"""The nearest-centroid classifier, on which most of the other methods rest."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.backbones.embedder import Embedder
from fsslab.classification.method import OneBackbone, Predictor, Support
from fsslab.errors import InputError
from fsslab.optim.descent import descend

_ABSENT_CLASS_LOGIT = -1e4
"""Its softmax is exactly 0, and unlike -inf its product with a target of 0 is not NaN."""


@dataclass
class Centroids:
    """Logits are ``scale``·cos(x, centroid). A centroid is the mean of its class's unnormalised embeddings."""

    directions: Tensor
    scale: float | Tensor = 10.0

    @classmethod
    def of(cls, embeddings: Tensor, targets: Tensor, scale: float | Tensor = 10.0) -> "Centroids":
        return cls(F.normalize(targets.mT @ embeddings, dim=-1), scale)

    def __call__(self, embeddings: Tensor) -> Tensor:
        return self.scale * F.normalize(embeddings, dim=-1) @ self.directions.mT


class NearestCentroid(OneBackbone):
    name = "ncc"

    def _adapt(self, backbone: Embedder, support: Support) -> Predictor:
        return Predictor(backbone.embed, Centroids.of(backbone.embed(support.images), support.targets))


def minimise_support_loss(
    embed: Callable[[], Tensor], targets: Tensor, groups: Sequence[dict[str, Any]], steps: int, replayable: bool = True
) -> Tensor:
    """Run Adadelta on the support's cross-entropy against its own centroids. The host does not wait for the device.

    Args:
        embed: Returns the support's embeddings, of shape ([task_count,] image_count, width).
        targets: One-hot labels of shape ([task_count,] image_count, class_count). Zero rows and columns are padding.
        groups: Adadelta's parameter groups.
        steps: The number of updates.
        replayable: Whether ``embed`` can be recorded in a CUDA graph.

    Returns:
        Each task's loss before each step, of shape (steps, task_count). Read them with ``read_losses``.
    """
    is_absent_class = targets.sum(-2, keepdim=True) == 0
    weights = -targets / targets.sum((-2, -1), keepdim=True)

    def compute_losses() -> Iterator[Tensor]:
        embeddings = embed()
        logits = Centroids.of(embeddings, targets)(embeddings).masked_fill(is_absent_class, _ABSENT_CLASS_LOGIT)
        yield (weights * logits.log_softmax(-1)).sum((-2, -1))

    losses = descend(torch.optim.Adadelta(groups, foreach=True), compute_losses, steps, replayable=replayable)
    return losses.reshape(steps, targets.shape[:-2].numel())


def read_losses(losses: Tensor) -> list[float]:
    """Return the values of ``losses`` as a flat list, or raise ``InputError`` if one is not finite."""
    values = losses.flatten().tolist()
    if not all(map(math.isfinite, values)):
        raise InputError("Adaptation diverged: the support loss is no longer finite. Lower `lr`.")
    return values
