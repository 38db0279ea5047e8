"""SUR (Dvornik, Schmid and Mairal, 2020): each task weighs the whole bank's embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.backbones.bank import Bank
from fsslab.classification.method import Classifier, Predictor, Support
from fsslab.classification.ncc import Centroids, minimise_support_loss, read_losses
from fsslab.errors import require_count, require_positive


def unit_embeddings(bank: Bank, images: Sequence[np.ndarray]) -> list[Tensor]:
    return [F.normalize(member.embed(images)) for member in bank.values()]


def weighted(embeddings: list[Tensor], weights: Tensor) -> Tensor:
    return torch.cat([weight * part for weight, part in zip(weights, embeddings, strict=True)], dim=1)


@dataclass
class WeightedBank:
    bank: Bank
    weights: Tensor

    def __call__(self, images: Sequence[np.ndarray]) -> Tensor:
        return weighted(unit_embeddings(self.bank, images), self.weights)


class SUR(Classifier):
    """Concatenates unit embeddings scaled by sigmoid(λ), with λ learned from 0. ``lr`` is by default 3000/ways."""

    name = "sur"

    def __init__(self, bank: Bank, steps: int = 40, lr: float | None = None) -> None:
        super().__init__(bank)
        require_count("steps", steps, least=0)
        if lr is not None:
            require_positive("lr", lr)
        self.steps, self.lr = steps, lr
        self.settings = {"steps": steps, "lr": lr}

    def _fit(self, support: Support) -> Predictor:
        embeddings, targets = unit_embeddings(self.bank, support.images), support.targets
        lambdas = targets.new_zeros(len(self.bank))
        groups = [{"params": [lambdas], "lr": self.lr or 3000 / targets.shape[1]}]
        losses = read_losses(
            minimise_support_loss(lambda: weighted(embeddings, lambdas.sigmoid()), targets, groups, self.steps)
        )
        weights = lambdas.sigmoid()
        details = {"backbone": list(self.bank)[int(weights.argmax())], "steps": self.steps}
        centroids = Centroids.of(weighted(embeddings, weights), targets)
        return Predictor(WeightedBank(self.bank, weights), centroids, details, losses)
