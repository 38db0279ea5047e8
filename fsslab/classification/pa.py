"""Pre-classifier alignment, the adaptation of URL (Li, Liu and Bilen, 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fsslab.backbones.bank import Bank
from fsslab.backbones.embedder import Embedder
from fsslab.classification.method import OneBackbone, Predictor, Support
from fsslab.classification.ncc import Centroids, minimise_support_loss, read_losses
from fsslab.errors import require_count, require_positive


@dataclass
class AlignedCentroids:
    """Nearest centroid after a linear map."""

    matrix: Tensor
    centroids: Centroids

    @classmethod
    def of(cls, matrix: Tensor, embeddings: Tensor, targets: Tensor) -> "AlignedCentroids":
        return cls(matrix, Centroids.of(embeddings @ matrix.mT, targets))

    def select_task(self, index: int) -> "AlignedCentroids":
        """Return one task's classifier, if the tensors have a leading task dimension."""
        return AlignedCentroids(self.matrix[index], Centroids(self.centroids.directions[index], self.centroids.scale))

    def __call__(self, embeddings: Tensor) -> Tensor:
        return self.centroids(embeddings @ self.matrix.mT)


class Alignment(OneBackbone):
    """Learns a square map of the embeddings on the support, starting from the identity.

    Args:
        lr: By default 0.1 on a seen domain and 1 on an unseen one.
        seen: Overrides what the checkpoint's record says.
    """

    name = "pa"

    def __init__(self, bank: Bank, steps: int = 40, lr: float | None = None, seen: bool | None = None) -> None:
        super().__init__(bank)
        require_count("steps", steps, least=0)
        if lr is not None:
            require_positive("lr", lr)
        self.steps, self.lr, self._seen = steps, lr, seen
        self.settings = {"steps": steps, "lr": lr}

    @property
    def seen(self) -> bool:
        return super().seen if self._seen is None else self._seen

    @property
    def alignment_rate(self) -> float:
        return 0.1 if self.seen else 1.0

    def _adapt(self, backbone: Embedder, support: Support) -> Predictor:
        embeddings, rate = backbone.embed(support.images), self.lr or self.alignment_rate
        matrix = torch.eye(embeddings.shape[1], device=embeddings.device)
        groups = [{"params": [matrix], "lr": rate}]
        losses = read_losses(minimise_support_loss(lambda: embeddings @ matrix.mT, support.targets, groups, self.steps))
        return Predictor(backbone.embed, AlignedCentroids.of(matrix, embeddings, support.targets), {"lr": rate}, losses)
