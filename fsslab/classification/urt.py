"""The universal representation transformer (Liu et al., 2021): learned attention over a bank."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsslab.backbones.bank import Bank
from fsslab.backbones.pretrained import load_weights
from fsslab.classification.method import Classifier, Predictor, Support
from fsslab.classification.ncc import Centroids
from fsslab.classification.sur import unit_embeddings
from fsslab.errors import InputError
from fsslab.runtime import seeded
from fsslab.storage import PathLike, load_tensors
from fsslab.storage.hashing import tensors_digest

_HEADS, _KEY_WIDTH = 2, 1024


class Attention(nn.Module):
    """Each class's mean under each backbone is a key, and all of its means together are its query."""

    def __init__(self, bank: Bank) -> None:
        super().__init__()
        widths = {member.width for member in bank.values()}
        if len(widths) > 1:
            raise InputError(f"URT adds embeddings, and these have the widths {sorted(widths)}. Use one architecture.")
        (width,) = widths
        self.query = nn.Linear(len(bank) * width, _HEADS * _KEY_WIDTH)
        self.key = nn.Linear(width, _HEADS * _KEY_WIDTH)
        self.scale = nn.Parameter(torch.tensor(10.0))
        for layer in (self.query, self.key):
            nn.init.normal_(layer.weight, std=0.001)

    def forward(self, embeddings: Tensor, targets: Tensor) -> Tensor:
        """(images, backbones, width) unit embeddings to a task's (heads, backbones) weights."""
        means = torch.einsum("nc,nbd->cbd", targets / targets.sum(0), embeddings)
        queries = self.query(means.flatten(1)).unflatten(-1, (_HEADS, -1))
        keys = self.key(means).unflatten(-1, (_HEADS, -1))
        return (torch.einsum("chk,cbhk->chb", queries, keys) / means.shape[2] ** 0.5).softmax(2).mean(0)

    def loss(self, support: Tensor, targets: Tensor, queries: Tensor, answers: Tensor) -> Tensor:
        """The queries' cross-entropy + 0.1‖AAᵀ − I‖², which keeps the heads apart."""
        weights = self(support, targets)
        logits = Centroids.of(blend(support, weights), targets, self.scale)(blend(queries, weights))
        overlap = weights @ weights.mT - torch.eye(_HEADS, device=weights.device)
        return F.cross_entropy(logits, answers) + 0.1 * overlap.square().sum()


def stacked_embeddings(bank: Bank, images: Sequence[np.ndarray]) -> Tensor:
    return torch.stack(unit_embeddings(bank, images), dim=1)


def blend(embeddings: Tensor, weights: Tensor) -> Tensor:
    return (weights @ embeddings).flatten(1)


def bank_identity(bank: Bank) -> list[str]:
    return [member.fingerprint for member in bank.values()]


@dataclass
class BlendedBank:
    bank: Bank
    weights: Tensor

    def __call__(self, images: Sequence[np.ndarray]) -> Tensor:
        return blend(stacked_embeddings(self.bank, images), self.weights)


class URT(Classifier):
    """``attention`` is what ``fsslab.training.train_urt`` made for this bank. Nothing is optimised for a task."""

    name = "urt"

    def __init__(self, bank: Bank, attention: PathLike | None = None) -> None:
        super().__init__(bank)
        if attention is None:
            raise InputError("URT needs `attention=`: a file from `fsslab.training.train_urt` or `fsslab urt`.")
        weights, record = load_tensors(attention, "urt")
        if record.get("bank") != bank_identity(bank):
            raise InputError(f"{attention} was trained for another bank. Give that bank, or train it for this one.")
        with seeded(0):
            self.attention = Attention(bank).requires_grad_(False).to(self.runtime.device)
        load_weights(self.attention, weights, attention, "URT")
        self.settings = {"attention": tensors_digest(weights)}

    def _fit(self, support: Support) -> Predictor:
        embeddings = stacked_embeddings(self.bank, support.images)
        weights = self.attention(embeddings, support.targets)
        centroids = Centroids.of(blend(embeddings, weights), support.targets, self.attention.scale)
        details = {"backbone": list(self.bank)[int(weights.sum(0).argmax())]}
        return Predictor(BlendedBank(self.bank, weights), centroids, details)
